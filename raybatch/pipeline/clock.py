"""The report's `timing`."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Clock:
    """Wall time by stage. What is charged to none of them is start-up."""

    def __init__(self) -> None:
        self._started = time.monotonic()
        self._spent = {"fit_s": 0.0, "score_s": 0.0, "report_s": 0.0}

    @contextmanager
    def charge(self, **shares: float) -> Iterator[None]:
        """The time inside, to the stages in proportion to their shares."""
        started = time.monotonic()
        yield
        seconds = time.monotonic() - started
        for stage, share in shares.items():
            self._spent[stage] += seconds * share / (sum(shares.values()) or 1)

    def read(self) -> dict[str, float]:
        total = time.monotonic() - self._started
        times = {"startup_s": total - sum(self._spent.values()), **self._spent, "total_s": total}
        return {name: round(seconds, 3) for name, seconds in times.items()}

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
    def charge(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self._spent[stage] += time.monotonic() - started

    def read(self) -> dict[str, float]:
        total = time.monotonic() - self._started
        times = {"startup_s": total - sum(self._spent.values()), **self._spent, "total_s": total}
        return {name: round(seconds, 3) for name, seconds in times.items()}

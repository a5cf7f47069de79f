"""Progress on standard error: a bar on a terminal and in a notebook, and log lines elsewhere.

A terminal's bar vanishes when it is done.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from tqdm import tqdm

log = logging.getLogger("raybatch")

LOG_EVERY_S = 10  # or after a tenth of the time so far, so that a long run's log stays short
BAR_AFTER_S = 0.5  # what ends sooner shows no bar


def describe(done: int, total: int, elapsed_s: float, unit: str = "rows") -> str:
    """The count, the rate and the time left, as far as they are known."""
    text = f"{done:,}/{total:,} {unit}"
    if not done or elapsed_s <= 0:
        return text
    rate = done / elapsed_s
    return f"{text}, {rate:,.1f} {unit}/s, {timedelta(seconds=round((total - done) / rate))} left"


@contextmanager
def progress(title: str, total: int, unit: str = "rows") -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the count that is done so far."""
    if (is_terminal := sys.stderr.isatty()) or "ipykernel" in sys.modules:
        # The plain bar, since a notebook's own would need a widget library.
        with tqdm(
            desc=title,
            total=total,
            unit=f" {unit}",
            delay=BAR_AFTER_S,
            leave=not is_terminal,
            dynamic_ncols=is_terminal,
        ) as bar:
            yield lambda done: bar.update(done - bar.n)
        return
    started = logged = time.monotonic()
    latest = 0

    def advance(done: int) -> None:
        nonlocal logged, latest
        now = time.monotonic()
        if done == total != latest:
            took = timedelta(seconds=round(now - started))
            log.info("%s: %s in %s", title, describe(done, total, 0, unit), took)
        elif done < total and now - logged >= max(LOG_EVERY_S, (now - started) / 10):
            log.info("%s: %s", title, describe(done, total, now - started, unit))
            logged = now
        latest = done

    yield advance

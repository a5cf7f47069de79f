"""Progress on standard error: a bar on a terminal, and plain log lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger("raybatch")

LOG_EVERY_S = 10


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
    started = logged = time.monotonic()
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[figures]}"),
        console=Console(stderr=True),
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task(title, total=total, figures=describe(0, total, 0, unit))
    latest = 0

    def advance(done: int) -> None:
        nonlocal logged, latest
        now = time.monotonic()
        figures = describe(done, total, now - started, unit)
        bar.update(task, completed=done, figures=figures)
        if bar.disable and (now - logged >= LOG_EVERY_S or done == total != latest):
            log.info("%s: %s", title, figures)
            logged = now
        latest = done

    if bar.disable:
        log.info("%s: %s", title, describe(0, total, 0, unit))
        yield advance
    else:
        with bar:
            yield advance

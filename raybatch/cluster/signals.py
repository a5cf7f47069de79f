"""SIGTERM during a run. The default handler skips every `finally`, and Ray's dumps the stack."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def exit_on_sigterm() -> Iterator[Callable[[], None]]:
    """The caller's own handler stays, if it has one. Gives a function that installs it again."""
    own = signal.getsignal(signal.SIGTERM)
    handler = own or (lambda number, _: sys.exit(128 + number))
    _install(handler)
    try:
        yield lambda: _install(handler)
    finally:
        _install(own)


def _install(handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)

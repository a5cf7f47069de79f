"""The time for which this process is connected to Ray."""

import logging
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import ray

from raybatch.cluster.join import joined
from raybatch.cluster.private import private_ray

log = logging.getLogger("raybatch")


@contextmanager
def session(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address`, or with none start a private Ray and stop it again.

    A connection that the caller has made already is used as it is, and left open.
    """
    if ray.is_initialized():
        yield
        return
    own_handler = signal.getsignal(signal.SIGTERM)
    try:
        with _notices_logged(), joined(address) if address else private_ray():
            # Ray's handler dumps the stack, and the default one would skip every `finally`.
            _on_sigterm(own_handler or (lambda number, _: sys.exit(128 + number)))
            yield
    finally:
        _on_sigterm(own_handler)


def _on_sigterm(handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _notices_logged() -> AbstractContextManager[object]:
    """Ray prints pages to standard output when a worker dies; we get the cause as an exception."""

    def note(data: dict[str, Any], *_: Any, **__: Any) -> None:
        log.debug("Ray: %s", "\n".join(data["lines"]))

    return patch.object(ray._private.worker, "print_to_stdstream", note, create=True)

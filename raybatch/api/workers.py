"""The loaded models of this process. All copies of a `Detector` that reach it share one worker."""

import os
import sys
import threading
from collections import deque
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

from raybatch.cluster.worker import Worker
from raybatch.config.resolved import ResolvedConfig

MOST_KEPT = 4  # workers of detectors that were sent here, and of which no copy is left


@dataclass(eq=False)
class SharedWorker:
    """Hold the lock to use it: a model and its tokenizer take one batch at a time."""

    worker: Worker
    lock: threading.RLock = field(default_factory=threading.RLock)
    pid: int = field(default_factory=os.getpid)


_by_detector = WeakValueDictionary[str, SharedWorker]()
_kept = deque[SharedWorker](maxlen=MOST_KEPT)
_lock = threading.Lock()
_inherited_torch = False


def shared_worker(
    detector: str, config: ResolvedConfig, device: str | None, *, is_a_copy: bool
) -> SharedWorker:
    """A pool unpickles a copy for each task and then drops it, so a copy's worker is kept."""
    with _lock:
        shared = _by_detector.get(detector)
        if shared is None or shared.pid != os.getpid():
            shared = _by_detector[detector] = SharedWorker(_new_worker(config, device))
        if is_a_copy and shared not in _kept:
            _kept.append(shared)
        return shared


def _new_worker(config: ResolvedConfig, device: str | None) -> Worker:
    """It loads each model when a row first needs it."""
    if not config.runs_locally(config.passes):
        return Worker(config, device or "cpu", lambda rows: None, cores=None)
    from raybatch.models.device import default_device, use_threads  # imports torch

    if _inherited_torch:  # OpenMP would wait for ever for the parent's threads
        use_threads(1)
    if not device:
        device = "cpu" if config.settings.precision == "int8" else default_device()
    return Worker(config, device, lambda rows: None)


def _after_fork() -> None:
    global _inherited_torch, _lock
    _inherited_torch, _lock = "torch" in sys.modules, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)

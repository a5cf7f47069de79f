"""The executor that does all of a job's work in the calling process. It imports no Ray."""

import os
import socket
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from itertools import zip_longest
from typing import Any, TypeVar

from raybatch import files
from raybatch.cluster.worker import Work, Worker, WorkerInfo, kernels_on
from raybatch.config.resolved import ResolvedConfig
from raybatch.config.schema import Resources
from raybatch.errors import RaybatchError, RunError
from raybatch.models.spec import Precision
from raybatch.passes import Pass
from raybatch.report.schema import Cluster

T = TypeVar("T")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class LocalExecutor:
    """One worker, which holds all of an ensemble's members."""

    workers_a_gang = 1

    def __init__(self, members: int, resources: Resources) -> None:
        self._members, self._resources = members, resources
        self._worker: Worker | None = None
        self._gangs: list[Any] = []
        self._threads = ExitStack()
        self._on_rows: Callable[[int], None] = lambda rows: None

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
        return map(files.retry_in_outage(function), items)

    def check_visible(self, paths: Sequence[str]) -> None:
        """The one worker sees what the driver sees."""

    def start(self, module: str) -> None:
        """There is no process to start."""

    def native_precision(self) -> Precision:
        from raybatch.models.device import native_precision

        return native_precision(self._device())

    def load(self, config: ResolvedConfig, passes: Collection[Pass], tasks: int) -> None:
        from raybatch.models.device import threads

        self.close()
        device, cores = (
            self._device(),
            self._threads.enter_context(threads(self._resources.cpus_per_actor)),
        )
        self._worker = Worker(config, device, self._beat, cores=cores)
        self._worker.load(passes)
        gpu = None if device == "cpu" else "0"
        place = socket.gethostname(), "local", os.getpid(), gpu, device
        info = WorkerInfo(*place, self.native_precision(), cores, **kernels_on(device))
        actor = {"members": list(range(self._members)), **asdict(info)}
        self._gangs = [{"backend": None, "actors": [actor]}]

    def infer(
        self,
        work: Work,
        tasks: Sequence[T],
        on_progress: Callable[[list[tuple[T, int]]], None],
        queues: Sequence[int] = (),
    ) -> Iterator[tuple[T, Any]]:
        for task, upcoming in zip_longest(tasks, tasks[1:]):
            yield task, self._process(work, task, upcoming, on_progress)

    def close(self) -> None:
        worker, self._worker = self._worker, None
        with self._threads:  # a second Ctrl-C may end the wait
            if worker:
                worker.close()

    def summary(self) -> Cluster:
        return {"executor": "local", "gangs": self._gangs, "rebuilt": 0, "agreement": None}

    def _process(self, work: Work, task: T, upcoming: T | None, on_progress: Any) -> Any:
        done = 0

        def count(rows: int) -> None:
            nonlocal done
            if rows:
                done += rows
                on_progress([(task, done)])

        assert self._worker
        self._on_rows = count
        try:
            return self._worker.process(work, task, upcoming)
        except (RaybatchError, OSError):
            raise
        except Exception as error:
            raise RunError(f"The model failed: {type(error).__name__}: {error}") from error
        finally:
            self._on_rows = lambda rows: None  # those of the next task, which has begun

    def _beat(self, rows: int) -> None:
        if self._worker is None:  # Ctrl-C reaches only the main thread, and this may be another
            raise RunError("The run has ended.")
        self._on_rows(rows)

    def _device(self) -> str:
        from raybatch.models.device import choose_device

        return choose_device(self._resources.device)


class ServedExecutor(LocalExecutor):
    """For the passes of served models, which need neither torch nor a device."""

    def __init__(self) -> None:
        super().__init__(1, Resources())

    def load(self, config: ResolvedConfig, passes: Collection[Pass], tasks: int) -> None:
        self._worker = Worker(config, "cpu", self._beat, cores=None)

"""One process's models at work. An actor has a worker, and so do a local run and a `Detector`."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from raybatch.checkpoints import Checkpoint
from raybatch.cluster.versions import installed_versions
from raybatch.config.resolved import ResolvedConfig
from raybatch.detector.placement import Placement
from raybatch.models.spec import Precision, Spread
from raybatch.passes import Pass, PassRunner
from raybatch.runners import runner_class


class Work(Protocol):
    """What a gang does with each task. Every worker does it all, and the leader's result counts."""

    def read(self, task: Any, worker: "Worker") -> Any:
        """All that can be done while the models are at the task before."""

    def run(self, loaded: Any, worker: "Worker") -> Any:
        """The models' part."""

    def complete(self, computed: Any, worker: "Worker") -> Any:
        """All that can be done while they are at the task after."""


@dataclass(frozen=True)
class WorkerInfo:
    """Where a worker runs."""

    host: str
    node: str
    pid: int
    gpu: str | None  # the one that it was assigned
    device: str  # the one that torch uses
    precision: Precision  # what `auto` means on it
    cores: int = 1  # that it computes on
    kernels: bool = False  # whether it runs our C kernels
    compiler_fault: str | None = None  # why some that it was meant to run could not be compiled
    versions: dict[str, str] = field(default_factory=installed_versions)


def kernels_on(device: str) -> dict[str, Any]:
    """Compile the C kernels if the device uses them. Returns what `WorkerInfo` says of them."""
    from raybatch.models import kernels, products

    if device != "cpu":
        return {}
    fault = kernels.compiler_fault() or products.compiler_fault()
    return {"kernels": kernels.available(), "compiler_fault": fault}


class Worker:
    """Holds one runner at most for each of the job's model keys."""

    def __init__(
        self,
        config: ResolvedConfig,
        device: str,
        on_progress: Callable[[int], None],
        *,
        cores: int | None = 1,  # None if it is never to import torch
        spread: Spread | None = None,
    ) -> None:
        self.config, self.device, self._spread = config, device, spread or Spread()
        self.placement = Placement(device)
        self._options = {"spread": spread, "cores": cores, "on_progress": on_progress}
        self._held: dict[str, tuple[Checkpoint, PassRunner, set[Pass]]] = {}  # with what it loaded
        self._reader = ThreadPoolExecutor(1)
        self._models = ThreadPoolExecutor(1, initializer=_use_threads, initargs=(cores,))
        self._begun: tuple[Any, Future[Any]] | None = None  # the next task, and its run

    @property
    def is_leader(self) -> bool:
        return self._spread.rank == 0

    @property
    def in_gang(self) -> bool:
        return self._spread.size > 1

    def report_to(self, on_progress: Callable[[int], None]) -> None:
        self._options["on_progress"] = on_progress
        for _, runner, _ in self._held.values():
            runner.on_progress = on_progress

    def share_of(self, passes: Collection[Pass]) -> frozenset[Pass]:
        """The other workers of a gang take part only in the ensemble's passes."""
        return frozenset(name for name in passes if self.is_leader or name.ensemble)

    def runner(self, passes: Collection[Pass]) -> PassRunner:
        """The runner of these passes, which are of one checkpoint, with its weights loaded."""
        first, config = next(iter(passes)), self.config
        key, checkpoint = first.model, config.models.checkpoint(first)
        if key not in self._held or self._held[key][0] != checkpoint:
            self._held.pop(key, None)  # first, as its memory is needed for the next one
            weights = any(p.weights for p in (*config.passes, *passes) if p.model == key)
            is_served = checkpoint.is_served
            spec = config.served_spec(key) if is_served else config.spec(first, weights=weights)
            runner = runner_class(key, is_served=is_served)(spec, self.device, **self._options)
            self._held[key] = checkpoint, runner, set()
        _, runner, loaded = self._held[key]
        if new := set(passes) - loaded:
            runner.load(new)
            members = config.models.members if any(name.ensemble for name in new) else ()
            for used in {checkpoint, *(members[n] for n in self._spread.own(len(members)))}:
                used.confirm()
            loaded |= new
        return runner

    def load(self, passes: Collection[Pass]) -> None:
        for group in self.config.by_model(self.share_of(passes)):
            self.runner(group)

    def prepare(self, rows: pa.Table, name: Pass, *, permute: bool) -> None:
        """Tokenise the rows of a later pass, if its runner is here. Any thread may call this."""
        held = self._held.get(name.model)
        if held and held[0] == self.config.models.checkpoint(name):
            held[1].prepare(rows, permute=permute)

    def process(self, work: Work, task: Any, upcoming: Any | None) -> Any:
        """Do `task`, and begin `upcoming`, so that the models never wait for reading or writing."""
        begun, self._begun = self._begun, None
        running = begun[1] if begun and begun[0] == task else self._begin(work, task, None)
        if upcoming is not None:
            self._begun = upcoming, self._begin(work, upcoming, running)
        return work.complete(running.result(), self)

    def close(self) -> None:
        """Returns once the models have stopped, which an error from `on_progress` makes them do."""
        self._models.shutdown(cancel_futures=True)

    def _begin(self, work: Work, task: Any, before: Future[Any] | None) -> Future[Any]:
        loaded = self._reader.submit(work.read, task, self)

        def run() -> Any:
            if before:  # if that failed, the run is ending
                before.result()
            return work.run(loaded.result(), self)

        return self._models.submit(run)


def _use_threads(count: int | None) -> None:
    if count:
        from raybatch.models.device import use_threads

        use_threads(count)

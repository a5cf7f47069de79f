"""The actor: one process of a gang, with its models."""

import errno
import os
import socket
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
from threadpoolctl import threadpool_limits

from raybatch import files
from raybatch.cluster import before_torch
from raybatch.cluster.worker import Work, Worker, WorkerInfo, kernels_on
from raybatch.config.resolved import ResolvedConfig
from raybatch.errors import RunError
from raybatch.models.spec import Spread
from raybatch.passes import Pass


@dataclass(frozen=True)
class Heartbeat:
    beats: int  # moves with every batch and every decoding step
    rows: int  # that the engine has finished of the current task


@ray.remote(concurrency_groups={"watch": 1})  # type: ignore[call-overload]
class Actor:
    def __init__(self) -> None:
        before_torch()
        files.assume_s3_answers()
        self._heartbeat = Heartbeat(0, 0)
        self._spread: Spread | None = None
        self._values: dict[str, bytes] = {}
        self._worker: Worker | None = None

    def start(self, threads: int, wanted: str) -> WorkerInfo:
        import raybatch.engine.engine  # noqa: F401  (it takes seconds, while the driver is busy too)
        from raybatch.models.device import choose_device, native_precision, use_threads

        use_threads(threads)
        # Ray has sized numpy's and Arrow's threads by the cores that the actor reserves.
        threadpool_limits(threads, "blas")
        pa.set_cpu_count(threads)
        self._cores = threads
        gpus = ray.get_gpu_ids()
        self._device = choose_device(wanted) if gpus else "cpu"
        return WorkerInfo(
            host=socket.gethostname(),
            node=ray.get_runtime_context().get_node_id()[:8],
            pid=os.getpid(),
            gpu=str(gpus[0]) if gpus else None,
            device=self._device,
            cores=threads,
            precision=native_precision(self._device),
            **kernels_on(self._device),
        )

    def join(self, leader: Any, rank: int, size: int, backend: str) -> None:
        from raybatch.cluster.group import join_group

        self._spread = Spread(rank, size)
        self._store = join_group(leader, rank, size, backend)

    def load(self, config: ResolvedConfig, passes: frozenset[Pass]) -> None:
        self._worker = Worker(
            config, self._device, self._beat, cores=self._cores, spread=self._spread
        )
        self._worker.load(passes)

    def require_spare_memory(self) -> None:
        """With little room beside the weights, a row could fail here and not in other gangs."""
        from raybatch.models.memory import share_allocated

        if (share := share_allocated(self._device)) > 0.5:
            raise RunError(f"The weights would take {share:.0%} of a GPU's memory.")

    def run(self, work: Work, task: Any, upcoming: Any | None) -> Any:
        assert self._worker
        self._heartbeat = Heartbeat(self._heartbeat.beats + 1, 0)
        try:
            return self._worker.process(work, task, upcoming)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a new gang would fare no better
                raise RunError(f"{error}. Make room, and the same command resumes.") from error
            raise

    def _beat(self, rows: int) -> None:
        self._heartbeat = Heartbeat(self._heartbeat.beats + 1, self._heartbeat.rows + rows)

    # These answer from a second thread, while the first one computes.

    @ray.method(concurrency_group="watch")
    def heartbeat(self) -> Heartbeat:
        return self._heartbeat

    # The leader's key-value store, through which the gang's actors find each other (see `group`).

    @ray.method(concurrency_group="watch")
    def set_value(self, key: str, value: bytes) -> None:
        self._values[key] = value

    @ray.method(concurrency_group="watch")
    def get_values(self, keys: list[str]) -> list[bytes | None]:
        return [self._values.get(key) for key in keys]

    @ray.method(concurrency_group="watch")
    def add_to_value(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, b"0")) + amount
        self._values[key] = str(total).encode()
        return total

"""The actor: one process of a gang, with its models."""

import errno
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import ray

from raybatch.errors import RunError
from raybatch.models.spec import Precision
from raybatch.passes import Pass

Loader = Callable[..., Any]  # what runs the models, from the passes, the device and options


class Work(Protocol):
    """What a gang does with each item. Every actor does it all, and the leader's result counts."""

    def read(self, item: Any) -> Any: ...

    def prepare(self, loaded: Any, runner: Any) -> None:
        """What of `run` can be done while the item before is still running."""

    def run(self, loaded: Any, runner: Any, leader: bool) -> Any: ...


@dataclass(frozen=True)
class Seat:
    """Where an actor runs."""

    host: str
    node: str
    pid: int
    gpu: str | None  # the one that Ray assigned
    device: str  # the one that torch uses
    precision: Precision  # what `auto` means on it


@dataclass(frozen=True)
class Pulse:
    beats: int  # moves with every batch and every decoding step
    rows: int  # that the engine has finished of the current item


@ray.remote(concurrency_groups={"watch": 1})  # type: ignore[call-overload]
class Member:
    def __init__(self) -> None:
        # By default torch's idle threads spin for so long that, on a machine with other work to
        # do, they starve the thread that they wait for.
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        self._pulse = Pulse(0, 0)
        self._rank, self._size = 0, 1
        self._board: dict[str, bytes] = {}
        self._runner: Any = None
        self._reader = ThreadPoolExecutor(1)
        self._ahead: tuple[Any, Future[Any]] | None = None

    def seat(self, threads: int) -> Seat:
        import raybatch.engine.engine  # noqa: F401  (it takes seconds, while the driver is busy too)
        from raybatch.models.device import default_device, native_precision, use_threads

        use_threads(threads)
        self._cores = threads
        gpus = ray.get_gpu_ids()
        self._device = default_device() if gpus else "cpu"
        return Seat(
            host=socket.gethostname(),
            node=ray.get_runtime_context().get_node_id()[:8],
            pid=os.getpid(),
            gpu=str(gpus[0]) if gpus else None,
            device=self._device,
            precision=native_precision(self._device),
        )

    def join(self, leader: Any, rank: int, size: int, backend: str, timeout_s: float) -> None:
        from raybatch.cluster.group import join_group

        self._rank, self._size = rank, size
        self._store = join_group(leader, rank, size, backend, timeout_s)

    def load(self, load: Loader, passes: frozenset[Pass]) -> None:
        from raybatch.decoding.lock_step import Spread

        self._runner = None  # its memory is needed for the next one
        self._runner = load(
            passes if self._rank == 0 else passes & {Pass.ENSEMBLE},
            self._device,
            spread=Spread(self._rank, self._size) if self._size > 1 else None,
            cores=self._cores,
            on_progress=self._beat,
        )

    def run(self, work: Work, item: Any, upcoming: Any | None) -> Any:
        """Do `item`, and meanwhile read and tokenise `upcoming`."""
        assert self._runner
        self._pulse = Pulse(self._pulse.beats + 1, 0)
        ahead, self._ahead = self._ahead, None
        loaded = ahead[1].result() if ahead and ahead[0] == item else work.read(item)
        if upcoming is not None:
            self._ahead = upcoming, self._reader.submit(self._read_ahead, work, upcoming)
        try:
            return work.run(loaded, self._runner, leader=self._rank == 0)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):  # a new gang would fare no better
                raise RunError(f"{error}. Make room, and the same command resumes.") from error
            raise

    def _read_ahead(self, work: Work, item: Any) -> Any:
        loaded = work.read(item)
        work.prepare(loaded, self._runner)
        return loaded

    def _beat(self, rows: int) -> None:
        self._pulse = Pulse(self._pulse.beats + 1, self._pulse.rows + rows)

    # These answer from a second thread, while the first one computes.

    @ray.method(concurrency_group="watch")
    def pulse(self) -> Pulse:
        return self._pulse

    # The leader's notice board, on which the gang's actors find each other (see `group`).

    @ray.method(concurrency_group="watch")
    def pin(self, key: str, value: bytes) -> None:
        self._board[key] = value

    @ray.method(concurrency_group="watch")
    def look(self, keys: list[str]) -> list[bytes | None]:
        return [self._board.get(key) for key in keys]

    @ray.method(concurrency_group="watch")
    def count(self, key: str, amount: int) -> int:
        total = int(self._board.get(key, b"0")) + amount
        self._board[key] = str(total).encode()
        return total

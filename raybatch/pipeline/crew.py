"""Getting a list of shards done: by gangs where a model is needed, and else by plain tasks."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from raybatch.cluster.pool import Pool
from raybatch.detector.method import Method
from raybatch.passes import Pass
from raybatch.pipeline.backlog import Item
from raybatch.pipeline.work import Answered, ShardWork
from raybatch.progress import describe, progress
from raybatch.store.lease import Lease
from raybatch.store.lookup import Mapper

T = TypeVar("T")


class Crew:
    def __init__(self, pool: Pool, run: Mapper, folders: dict[Pass, str], lease: Lease) -> None:
        self._pool, self._run, self._folders, self._lease = pool, run, folders, lease

    def get_ready(self, method: Method, items: Sequence[Item]) -> None:
        """Start the gangs and load the weights, if any of the items needs them."""
        if costly := [item for item in items if item.to_compute]:
            self._lease.activity = "starting the actors"
            passes = frozenset().union(*(item.passes for item in costly))
            self._pool.get_ready(method.load_engine, passes, len(costly))

    def do(
        self, title: str, items: Sequence[Item], finish: Callable[[Answered], T]
    ) -> Iterator[tuple[Item, T]]:
        """Each item with what `finish` made of it, in the order that they end."""
        if not items:
            return
        work = ShardWork(self._folders, finish)
        costly = [item for item in items if item.to_compute]
        stored = [item for item in items if not item.to_compute]
        total, done, started = sum(item.rows for item in items), 0, time.monotonic()
        with progress(title, total) as advance:

            def show(in_flight: int = 0) -> None:
                self._lease.check()
                advance(done + in_flight)
                figures = describe(done + in_flight, total, time.monotonic() - started)
                self._lease.activity = f"{title.lower()}, {figures}"

            def show_shares(shares: Sequence[tuple[Item, int]]) -> None:
                show(sum(min(item.rows - 1, _share(item, rows)) for item, rows in shares))

            for results in (
                zip(stored, self._run(work.from_store, stored), strict=True),
                self._pool.map(work, costly, show_shares),
            ):
                for item, result in results:
                    done += item.rows
                    show()
                    yield item, result


def _share(item: Item, engine_rows: int) -> int:
    """The engine's progress, as rows of the shard. It sees each row twice in a mixed job."""
    visits = 2 if Pass.ENSEMBLE in item.passes and len(item.passes) > 1 else 1
    return item.rows * engine_rows // (item.to_compute * visits)

"""Getting a list of shards done: by gangs where a model is needed, and else by plain tasks."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

from raybatch.cluster.member import Work
from raybatch.cluster.pool import Pool
from raybatch.detector.method import Method
from raybatch.detector.runner import Runner
from raybatch.detector.specs import engine_passes
from raybatch.passes import Pass, Step
from raybatch.pipeline.costs import Costs
from raybatch.pipeline.item import Item, Trail
from raybatch.pipeline.work import Answered, Computing, Finishing
from raybatch.progress import describe, progress
from raybatch.store.lease import Lease
from raybatch.store.lookup import Mapper

T = TypeVar("T")


class Crew:
    def __init__(
        self, method: Method, pool: Pool, run: Mapper, folders: dict[Step, str], lease: Lease
    ) -> None:
        self._method, self._pool, self._run, self._lease = method, pool, run, lease
        self._computing = Computing(folders)
        self.costs = Costs()

    def get_ready(self, items: Sequence[Item]) -> None:
        """Start the gangs and load the weights of `model`, if any of the items needs them."""
        if costly := [item for item in items if item.needs_an_actor]:
            self._lease.activity = "starting the actors"
            passes = engine_passes(frozenset().union(*(item.steps for item in costly)))
            self._pool.get_ready(partial(Runner, self._method), passes, len(costly))

    def sweep(self, items: Sequence[Item]) -> list[Item]:
        """The items, once the classifier's checkpoints and the other companions have seen them.

        These go model by model, not shard by shard: an actor loads one, takes it through every
        shard, and drops it for the next.
        """
        costly = [item for item in items if item.needs_an_actor]
        models = self._method.companions(frozenset().union(*(item.steps for item in costly)))
        errands = [
            (lane, _narrowed(item, steps))
            for lane, steps in enumerate(models)
            for item in costly
            if item.steps & steps
        ]
        if not errands:
            return list(items)
        lanes, narrowed = zip(*errands, strict=True)
        title = f"Running {len(models)} model{'s' * (len(models) > 1)} over the rows"
        trails: dict[str, Trail] = {}
        for item, trail in self._watched(title, iter(()), [], self._computing, narrowed, lanes):
            trails[item.path] = trails.get(item.path, item.trail) + trail
        return [replace(item, trail=trails.get(item.path, item.trail)) for item in items]

    def do(
        self, title: str, items: Sequence[Item], finish: Callable[[Answered], T]
    ) -> Iterator[tuple[Item, T]]:
        """Each item with what `finish` made of it, in the order that they end."""
        if items:
            work = Finishing(self._method, self._computing, finish)
            stored = [item for item in items if not item.needs_an_actor]
            costly = [item for item in items if item.needs_an_actor]
            yield from self._watched(
                title, self._run(work.from_store, stored), stored, work, costly
            )

    def _watched(
        self,
        title: str,
        results: Iterator[Any],  # of `stored`
        stored: Sequence[Item],
        work: Work,
        costly: Sequence[Item],
        lanes: Sequence[int] = (),
    ) -> Iterator[tuple[Item, Any]]:
        total, done = sum(item.rows for item in (*stored, *costly)), 0
        started = time.monotonic()
        with progress(title, total) as advance:

            def show(in_flight: int = 0) -> None:
                self._lease.check()
                advance(done + in_flight)
                figures = describe(done + in_flight, total, time.monotonic() - started)
                self._lease.activity = f"{title.lower()}, {figures}"

            def show_shares(shares: Sequence[tuple[Item, int]]) -> None:
                show(sum(min(item.rows - 1, _share(item, rows)) for item, rows in shares))

            by_gangs = self._pool.map(work, costly, show_shares, lanes)
            for item, (result, costs) in chain(zip(stored, results, strict=True), by_gangs):
                self.costs.add(costs)
                done += item.rows
                show()
                yield item, result


def _narrowed(item: Item, steps: frozenset[Step]) -> Item:
    partitions = {step: parcel for step, parcel in (item.partitions or {}).items() if step in steps}
    return replace(item, steps=item.steps & steps, partitions=partitions)


def _share(item: Item, engine_rows: int) -> int:
    """The engine's progress, as rows of the shard. It sees each row twice in a mixed job."""
    visits = 2 if Pass.ENSEMBLE in item.steps and len(engine_passes(item.steps)) > 1 else 1
    return item.rows * engine_rows // (item.to_compute * visits)

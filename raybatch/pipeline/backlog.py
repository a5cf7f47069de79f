"""What is left to do: the shards that have no current output, and what is stored for them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from raybatch import files
from raybatch.detector.scorer import Scorer
from raybatch.detector.storage import SavedDetector
from raybatch.passes import Pass
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.sources import Shard, Source, cut
from raybatch.store.lookup import Lookup, Mapper, Parcel, Request
from raybatch.store.output import Output
from raybatch.store.parts import Parts, part_name


@dataclass(frozen=True, slots=True)
class Item:
    """One shard to work on."""

    role: str
    path: str
    rows: int
    permute: bool
    passes: frozenset[Pass]
    part: str | None  # where a dataset's scores go
    unreadable: int  # rows that have an error already
    stored: int = 0  # rows that need no model
    parcels: dict[Pass, Parcel] | None = None

    @property
    def to_compute(self) -> int:
        return self.rows - self.unreadable - self.stored


def saved_detector(plan: Plan, output: Output) -> Scorer | None:
    """The output folder's detector, if a new fit would only give the same."""
    saved = SavedDetector.find(output.path("detector"))
    return saved.scorer(plan.method) if saved and saved.index["identity"] == plan.identity else None


class Backlog:
    """Creating it reads the sources that have changed, and matches their rows with the store."""

    def __init__(
        self,
        plan: Plan,
        output: Output,
        scratch: str,
        run: Mapper,
        *,
        refit: bool,
        redo: bool = False,
    ) -> None:
        """Without `refit`, the saved detector is current. With `redo`, no score file counts."""
        self._plan, self._scratch, self._redo = plan, scratch, redo
        method = plan.method
        self._shape = files.digest(
            plan.identity,
            method.recipe.scores,
            method.flag_score,
            method.flag_rate,
            plan.job.embeddings,
        )
        self.parts = {name: Parts(output.path("scores", name)) for name in plan.datasets}
        self.counts = output.known_counts()
        self._cut_sources((plan.fit + plan.calibration) if refit else [], run)
        self.items = list(self._fit_items() if refit else ()) + list(self._dataset_items())
        folders = plan.result_folders(output)
        requests = [Request(item.path, item.rows, item.passes) for item in self.items]
        self.lookup = Lookup(requests, folders, files.join(scratch, "lookup"), run)
        complete = self.lookup.complete.tolist()
        self.items = [replace(i, stored=n) for i, n in zip(self.items, complete, strict=True)]

    def deliver(self) -> None:
        """Hand each item its stored results."""
        parcels = self.lookup.deliver()
        self.items = [replace(i, parcels=p) for i, p in zip(self.items, parcels, strict=True)]

    def of(self, role: str) -> list[Item]:
        """The items of "fit", of "calibration", or of all "datasets"."""
        return [item for item in self.items if item.role.partition(".")[0] == role]

    def readable(self, role: str) -> int:
        return sum(item.rows - item.unreadable for item in self.of(role))

    def shards(self, source: Source) -> list[Shard]:
        return [Shard(n, *counts) for n, counts in enumerate(self.counts[source.digest])]

    def rows(self, dataset: str) -> int:
        return sum(shard.rows for _, shard, _ in self._parts_of(dataset))

    def part_names(self, dataset: str) -> list[str]:
        return [name for _, _, name in self._parts_of(dataset)]

    def _cut_sources(self, fitting: list[Source], run: Mapper) -> None:
        jobs: list[tuple[Source, set[int]]] = [(source, set()) for source in fitting]
        for dataset, sources in self._plan.datasets.items():
            for position, source in enumerate(sources):
                known = self.shards(source) if source.digest in self.counts else []
                names = {s.number: self._part_name(position, source, s) for s in known}
                finished = {n for n, name in names.items() if self._is_finished(dataset, name)}
                if not known or len(finished) < len(known):
                    jobs.append((source, finished))
        for (source, _), counts in zip(jobs, run(partial(cut, self._scratch), jobs), strict=True):
            self.counts[source.digest] = counts
        current = fitting + [s for sources in self._plan.datasets.values() for s in sources]
        self.counts = {source.digest: self.counts[source.digest] for source in current}

    def _fit_items(self) -> Iterator[Item]:
        plan = self._plan
        for sources, passes in (
            (plan.fit, plan.fit_passes),
            (plan.calibration, plan.method.passes),
        ):
            for source in sources:
                yield from (self._item(source, s, passes, None) for s in self.shards(source))

    def _dataset_items(self) -> Iterator[Item]:
        passes = self._plan.passes
        for dataset, parts in self.parts.items():
            for source, shard, name in self._parts_of(dataset):
                if not self._is_finished(dataset, name):
                    yield self._item(source, shard, passes, files.join(parts.folder, name))

    def _parts_of(self, dataset: str) -> Iterator[tuple[Source, Shard, str]]:
        for position, source in enumerate(self._plan.datasets[dataset]):
            for shard in self.shards(source):
                yield source, shard, self._part_name(position, source, shard)

    def _part_name(self, position: int, source: Source, shard: Shard) -> str:
        return part_name(position, shard.number, files.digest(source.digest, self._shape))

    def _is_finished(self, dataset: str, name: str) -> bool:
        return not self._redo and self.parts[dataset].has(name)

    def _item(
        self, source: Source, shard: Shard, passes: frozenset[Pass], part: str | None
    ) -> Item:
        path = source.shard_path(self._scratch, shard.number)
        return Item(source.role, path, shard.rows, source.permute, passes, part, shard.unreadable)

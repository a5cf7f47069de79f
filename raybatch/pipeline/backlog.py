"""What is left to do: the shards that have no current output, and what is stored for them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from raybatch import __version__, files
from raybatch.detector.scorer import Scorer
from raybatch.detector.storage import SavedDetector
from raybatch.passes import Step
from raybatch.pipeline.item import Item
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.sources import Shard, Source, cut
from raybatch.store.lookup import Lookup, Mapper, Request
from raybatch.store.output import Output
from raybatch.store.parts import Parts, part_name


class Backlog:
    """Creating it reads the sources that have changed, and matches their rows with the store.

    A preview and a reclaim need only the rows' keys; for a reclaim nothing counts as finished.
    """

    def __init__(
        self,
        plan: Plan,
        output: Output,
        scratch: str,
        run: Mapper,
        purpose: Literal["run", "preview", "reclaim"] = "run",
    ) -> None:
        self._plan, self._scratch, self._run, self._purpose = plan, scratch, run, purpose
        self._remembered = output.known_shards()
        self.known: dict[str, list[list[int]]] = {}  # the shards of this job's sources
        self.parts = {name: Parts(output.path("scores", name)) for name in plan.datasets}

        fitting = plan.fit + plan.calibration
        seen = [source for source in fitting if self._recall(source)]
        self._cut([(source, set()) for source in fitting if source.digest not in self.known])
        self.identity = plan.detector.identity if plan.detector else self._detector_identity()
        self.detector = plan.detector or self._saved_detector(output)  # None: one must be fitted
        if self.detector is None:
            self._cut([(source, set()) for source in seen])

        self._shape = self._parts_shape()
        self._cut(list(self._unfinished_sources()))
        self.items = [*(() if self.detector else self._fit_items()), *self._dataset_items()]
        requests = [Request(item.path, item.rows, item.steps) for item in self.items]
        folders = plan.result_folders(output)
        self.lookup = Lookup(requests, folders, files.join(scratch, "lookup"), run)
        complete = self.lookup.complete.tolist()
        self.items = [replace(i, stored=n) for i, n in zip(self.items, complete, strict=True)]

    def deliver(self) -> None:
        """Hand each item its stored results."""
        partitions = self.lookup.deliver()
        self.items = [replace(i, partitions=p) for i, p in zip(self.items, partitions, strict=True)]

    def of(self, role: str) -> list[Item]:
        """The items of "fit", of "calibration", or of all "datasets"."""
        return [item for item in self.items if item.role.partition(".")[0] == role]

    def shards(self, *sources: Source) -> list[Shard]:
        return [Shard(n, *facts) for s in sources for n, facts in enumerate(self.known[s.digest])]

    def calibration_rows(self) -> int:
        if self.detector:
            return self.detector.calibration_rows
        return sum(shard.rows - shard.unreadable for shard in self.shards(*self._plan.calibration))

    def part_names(self, dataset: str) -> list[str]:
        return [name for _, _, name in self._parts_of(dataset)]

    def _detector_identity(self) -> str:
        """By the rows' content, so that a fit file that is copied or touched changes nothing."""
        method, contents = self._plan.method, []
        for sources in (self._plan.fit, self._plan.calibration):
            shards = self.shards(*sources)
            contents.append((sum(s.rows for s in shards), sum(s.checksum for s in shards) % 2**64))
        passes = {str(step): method.fingerprint(step) for step in method.steps(method.passes)}
        options = sorted(method.recipe.scores), method.recipe.rde.components, method.recipe.seed
        return files.digest(__version__, passes, options, method.versions, contents)

    def _saved_detector(self, output: Output) -> Scorer | None:
        saved = SavedDetector.find(output.path("detector"))
        current = saved and saved.index["identity"] == self.identity and self._purpose != "reclaim"
        return saved.scorer(self._plan.method) if saved and current else None

    def _parts_shape(self) -> str:
        """All that shapes a score file, besides its rows."""
        plan, method = self._plan, self._plan.method
        passes = method.ingredients(plan.passes)
        columns = (
            method.recipe.scores,
            plan.job.embeddings,
            plan.job.metric,
            plan.job.report.examples,
        )
        return files.digest(self.identity, passes, columns, method.flag_score, method.flag_rate)

    def _recall(self, source: Source) -> bool:
        if source.digest in self._remembered:
            self.known[source.digest] = self._remembered[source.digest]
        return source.digest in self.known

    def _cut(self, jobs: list[tuple[Source, set[int]]]) -> None:
        task = partial(cut, self._scratch, self._purpose != "run")
        for (source, _), shards in zip(jobs, self._run(task, jobs), strict=True):
            self.known[source.digest] = shards

    def _unfinished_sources(self) -> Iterator[tuple[Source, set[int]]]:
        """Each with the numbers of the shards that are finished."""
        for dataset, sources in self._plan.datasets.items():
            for position, source in enumerate(sources):
                shards = self.shards(source) if self._recall(source) else []
                names = {s.number: self._part_name(position, source, s) for s in shards}
                finished = {n for n, name in names.items() if self._is_finished(dataset, name)}
                if not shards or len(finished) < len(shards):
                    yield source, finished

    def _fit_items(self) -> Iterator[Item]:
        plan = self._plan
        for source in plan.fit + plan.calibration:
            steps = plan.method.steps(
                plan.fit_passes if source.role == "fit" else plan.method.passes
            )
            yield from (self._item(source, shard, steps, None) for shard in self.shards(source))

    def _dataset_items(self) -> Iterator[Item]:
        steps = self._plan.method.steps(self._plan.passes)
        for dataset, parts in self.parts.items():
            for source, shard, name in self._parts_of(dataset):
                if not self._is_finished(dataset, name):
                    yield self._item(source, shard, steps, files.join(parts.folder, name))

    def _parts_of(self, dataset: str) -> Iterator[tuple[Source, Shard, str]]:
        for position, source in enumerate(self._plan.datasets[dataset]):
            for shard in self.shards(source):
                yield source, shard, self._part_name(position, source, shard)

    def _part_name(self, position: int, source: Source, shard: Shard) -> str:
        return part_name(position, shard.number, files.digest(source.digest, self._shape))

    def _is_finished(self, dataset: str, name: str) -> bool:
        return self._purpose != "reclaim" and self.parts[dataset].has(name)

    def _item(self, source: Source, shard: Shard, steps: frozenset[Step], part: str | None) -> Item:
        path = source.shard_path(self._scratch, shard.number)
        return Item(source.role, path, shard.rows, source.permute, steps, part, shard.unreadable)

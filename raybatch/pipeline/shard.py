"""What is left to do: the shards that have no current output, and what is stored for them."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Literal

from raybatch import __version__, files
from raybatch.detector.fitted import FittedDetector
from raybatch.detector.storage import SavedDetector
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.pooling import Pooler
from raybatch.pipeline.shard_work import ShardTask
from raybatch.pipeline.sources import Shard, Source, cut
from raybatch.scores import conformal
from raybatch.store.lookup import Lookup, Mapper, Request
from raybatch.store.output import Output
from raybatch.store.parts import Parts, part_name


class WorkPlan:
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
        self._remembered, self._folders = output.known_shards(), plan.result_folders(output)
        self._written: set[str] = set()
        self.known: dict[str, list[list[int]]] = {}  # the shards of this job's sources
        self.parts = {name: Parts(output.path("scores", name)) for name in plan.datasets}

        fitting = plan.fit + plan.calibration
        self._cut([(source, set()) for source in fitting if not self._recall(source)])
        self.identity = plan.detector.identity if plan.detector else self._detector_identity()
        self.detector = plan.detector or self._saved_detector(output)  # None: one must be fitted
        if self.detector is None:
            self._cut([(source, set()) for source in fitting])

        self._shape = self._parts_shape()
        self._cut(list(self._unfinished_sources()))
        planned = [*(() if self.detector else self._fit_tasks()), *self._dataset_tasks()]
        self.tasks = [task for task, _ in planned]
        self.lookup = self._look_up("lookup", ())
        self.to_compute: Counter[str] = Counter()  # rows, by role
        for (task, shard), complete in zip(planned, self.lookup.complete.tolist(), strict=True):
            self.to_compute[task.role] += shard.rows - shard.unreadable - complete

    def pool(self) -> list[ShardTask]:
        """Shards of the rows to compute, but for those that `tasks` are now left to compute."""
        models = self._plan.config.by_model(self._folders)
        pooler = Pooler(files.join(self._scratch, "pooled"), self._plan.job.shard_rows, models)
        runs = [range(*span) for span in pairwise(self.lookup.request_starts.tolist())]
        jobs = (
            ({n: self.tasks[n] for n in runs[run]}, keys) for run, keys in self.lookup.missing()
        )
        pooled = []
        for shards, kept in self._run(pooler, jobs):
            pooled += shards
            for number, rows in kept.items():
                self.tasks[number] = replace(self.tasks[number], to_compute=rows)
        return pooled

    def deliver(self, fresh: Collection[str]) -> None:
        """Hand each task its stored results. `fresh` are the segments written since the match."""
        found = (self._look_up("fresh", fresh) if fresh else self.lookup).deliver()
        self.tasks = [
            replace(task, stored=own) for task, own in zip(self.tasks, found, strict=True)
        ]

    def of(self, role: str) -> list[ShardTask]:
        """The tasks of "fit", of "calibration", or of all "datasets"."""
        return [task for task in self.tasks if task.role.partition(".")[0] == role]

    def shards(self, *sources: Source) -> list[Shard]:
        return [Shard(n, *facts) for s in sources for n, facts in enumerate(self.known[s.digest])]

    def calibration_rows(self) -> int:
        if self.detector:
            return self.detector.calibration_rows
        return sum(shard.rows - shard.unreadable for shard in self.shards(*self._plan.calibration))

    def unreadable_fit_rows(self) -> int:
        return sum(s.unreadable for s in self.shards(*self._plan.fit, *self._plan.calibration))

    def part_names(self, dataset: str) -> list[str]:
        return [name for _, _, name in self._parts_of(dataset)]

    def _look_up(self, label: str, fresh: Collection[str]) -> Lookup:
        requests = [Request(task.path, task.rows, task.passes) for task in self.tasks]
        return Lookup(requests, self._folders, files.join(self._scratch, label), self._run, fresh)

    def _detector_identity(self) -> str:
        """By the rows' content, so that a fit file that is copied or touched changes nothing."""
        config, contents = self._plan.config, []
        for sources in (self._plan.fit, self._plan.calibration):
            shards = self.shards(*sources)
            contents.append((sum(s.rows for s in shards), sum(s.checksum for s in shards) % 2**64))
        passes = {name.name: config.fingerprint(name) for name in config.stored(config.passes)}
        settings = config.settings
        options = sorted(settings.scores), settings.rde.components, settings.seed
        return files.digest(__version__, passes, options, config.versions, contents)

    def _saved_detector(self, output: Output) -> FittedDetector | None:
        saved = SavedDetector.find(output.path("detector"))
        current = saved and saved.index["identity"] == self.identity and self._purpose != "reclaim"
        return saved.fitted(self._plan.config) if saved and current else None

    def _parts_shape(self) -> str:
        """All that shapes a score file, besides its rows."""
        job, config = self._plan.job, self._plan.config
        passes = config.fingerprint_fields(self._plan.passes)
        columns = config.settings.scores, job.embeddings, job.metric, job.report.examples
        flags = config.flag_score, config.flag_rate, conformal.VERSION
        return files.digest(self.identity, passes, columns, config.versions, flags)

    def _recall(self, source: Source) -> bool:
        if source.digest in self._remembered:
            self.known.setdefault(source.digest, self._remembered[source.digest])
        return source.digest in self.known

    def _cut(self, jobs: list[tuple[Source, set[int]]]) -> None:
        """Each source once, and after those from whose shards it picks its rows."""
        task = partial(cut, self._scratch, self._purpose != "run")
        bases = [(base, set[int]()) for source, _ in jobs for base in source.bases]
        for stage in (bases, jobs):
            new = {job[0].digest: job for job in stage if job[0].digest not in self._written}
            self.known.update(zip(new, self._run(task, new.values()), strict=True))
            self._written.update(new)

    def _unfinished_sources(self) -> Iterator[tuple[Source, set[int]]]:
        """Each with the numbers of the shards that are finished."""
        for dataset, sources in self._plan.datasets.items():
            for position, source in enumerate(sources):
                shards = self.shards(source) if self._recall(source) else []
                names = {s.number: self._part_name(position, source, s) for s in shards}
                finished = {n for n, name in names.items() if self._is_finished(dataset, name)}
                if not shards or len(finished) < len(shards):
                    yield source, finished

    def _fit_tasks(self) -> Iterator[tuple[ShardTask, Shard]]:
        for source in self._plan.fit + self._plan.calibration:
            yield from ((self._task(source, shard, None), shard) for shard in self.shards(source))

    def _dataset_tasks(self) -> Iterator[tuple[ShardTask, Shard]]:
        for dataset, parts in self.parts.items():
            for source, shard, name in self._parts_of(dataset):
                if not self._is_finished(dataset, name):
                    yield self._task(source, shard, files.join(parts.folder, name)), shard

    def _parts_of(self, dataset: str) -> Iterator[tuple[Source, Shard, str]]:
        for position, source in enumerate(self._plan.datasets[dataset]):
            for shard in self.shards(source):
                yield source, shard, self._part_name(position, source, shard)

    def _part_name(self, position: int, source: Source, shard: Shard) -> str:
        return part_name(position, shard.number, files.digest(source.digest, self._shape))

    def _is_finished(self, dataset: str, name: str) -> bool:
        return self._purpose != "reclaim" and self.parts[dataset].has(name)

    def _task(self, source: Source, shard: Shard, part: str | None) -> ShardTask:
        path = source.shard_path(self._scratch, shard.number)
        passes = self._plan.stored_passes[source.role.partition(".")[0]]
        return ShardTask(source.role, path, shard.rows, source.permute, passes, part=part)

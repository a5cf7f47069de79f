"""A finished run's corpus, read again, with identities that match its rows to their scores."""

import logging
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from raybatch import corpus
from raybatch.config import ScoringConfig
from raybatch.config.models import ResolvedModels
from raybatch.config.resolved import ResolvedConfig
from raybatch.errors import JobError
from raybatch.pipeline.corpora import dataset_sources
from raybatch.pipeline.report import FinishedRun
from raybatch.pipeline.sources import Shard, Source, whole
from raybatch.store.arrivals import FOLDER, identities, read_identities
from raybatch.store.output import Output

log = logging.getLogger("raybatch")

Identities = NDArray[np.uint64]
_ROW_BITS = 32


class Reread:
    """One dataset. Its files are opened only once rows are asked for.

    A folder of an earlier release has no identities. There a row's position stands in for one,
    which holds only while every file is as it was.
    """

    def __init__(self, output: Output, run: FinishedRun, name: str) -> None:
        self._output, self._run, self._name = output, run, name
        self.given = run.job.datasets[run.job.datasets[name].permute or name]
        self._settings = ScoringConfig.model_validate(run.detector.index["recipe"])
        self._known = output.known_sources().shards
        self._parts, self.arrivals = run.scored[name].parts, run.scored[name].arrivals
        if self.arrivals and len(self.arrivals.shards) != len(self._parts):
            self.arrivals = None  # an earlier release has run here since

    def scored(self, part: int, rows: int) -> Identities:
        """Those of the rows of a score file."""
        if not self.arrivals:
            return _positions(part, np.arange(rows))
        found = read_identities(self._output.path(FOLDER), self.arrivals.shards[part])
        if found is None or len(found) != rows:
            raise JobError(
                f"A file of {self._output.path(FOLDER)} is missing or damaged. Delete that folder "
                "and run the job again. For that one run, every row counts as new."
            )
        return found

    def has_changed(self) -> bool:
        shards = [self._shards(source) for source in self._sources]
        if self.arrivals:
            numbers = [shard.identities for shard in chain(*shards)]
            return not all(shards) or numbers != self.arrivals.shards
        return not all(shards) or sum(map(len, shards)) != len(self._parts)

    def holding(self, parts: Collection[int]) -> Iterator[tuple[Identities, pa.RecordBatch]]:
        """At least such rows of these score files as the corpus still has."""
        unchanged = [source for source in self._sources if self._shards(source)]
        if not self.arrivals:
            yield from self._by_position(unchanged, parts)
            return
        left, read = {self.arrivals.shards[part] for part in parts}, []
        for source in unchanged:
            if own := left.intersection(shard.identities for shard in self._shards(source)):
                left -= own
                read.append(source)
        if left:  # their rows may now lie in any file that has changed, and outside its sample
            changed = (source for source in self._sources if not self._shards(source))
            read += (replace(source, rows=None, sample=None, tops_up=()) for source in changed)
        for batch in _batches(read):
            yield identities(batch, self.arrivals.told_by), batch

    def rows(self) -> Iterator[pa.RecordBatch]:
        """All that the corpus has now."""
        return _batches(self._sources)

    def _by_position(
        self, sources: list[Source], parts: Collection[int]
    ) -> Iterator[tuple[Identities, pa.RecordBatch]]:
        counts, first = [len(self._shards(source)) for source in sources], 0
        for source, count in zip(sources, counts, strict=True):
            if sum(counts) == len(self._parts) and any(first + n in parts for n in range(count)):
                done = 0
                for batch in _batches([source]):
                    shard, row = np.divmod(done + np.arange(len(batch)), source.shard_rows)
                    yield _positions(first + shard, row), batch
                    done += len(batch)
            first += count

    def _shards(self, source: Source) -> list[Shard]:
        """Empty unless the run read this very source."""
        return [Shard(n, *facts) for n, facts in enumerate(self._known.get(source.digest, ()))]

    @cached_property
    def _sources(self) -> list[Source]:
        job, own = self._run.job, self._run.job.datasets[self._name]
        if self.given.table:
            return []
        needed = {self._name, own.permute, *(job.topped_up_to if self.given.top_up else ())}
        datasets = {name: dataset for name, dataset in job.datasets.items() if name in needed}
        config = ResolvedConfig(self._settings, ResolvedModels({}, (), [], None))
        with suppress(JobError):
            if not any(dataset.table for dataset in datasets.values()):
                alone = job.model_copy(update={"datasets": datasets})
                return dataset_sources(alone, config)[self._name]
        return [replace(source, permute=own.permute is not None) for source in self._files_left()]

    def _files_left(self) -> Iterator[Source]:
        """One by one, so that a file that is gone or broken costs only its own rows."""
        job, role, found = self._run.job, f"datasets.{self._name}", []
        for path in (*self.given.path, *self.given.top_up):
            with suppress(JobError):
                found += corpus.find_files([path], outside=job.output, format=self.given.format)
        for file in found:
            alone = self.given.model_copy(update={"path": [file.path], "sample": None})
            with suppress(JobError):
                yield whole(role, alone, job, self._settings)


def _positions(part: int | np.ndarray, row: np.ndarray) -> Identities:
    return np.asarray((part << _ROW_BITS) + row, np.uint64)


def _batches(sources: Iterable[Source]) -> Iterator[pa.RecordBatch]:
    for source in sources:
        try:
            yield from source.read(scratch="")  # only a fit's sources use it
        except JobError as error:
            log.warning("%s", error)

"""Cutting corpora into shards.

A source is what one task reads from start to end: usually one file. The task writes the source's
rows, with their keys, as Arrow shards in the run's scratch folder. Nothing later needs to know
what format they came in.
"""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cached_property

import pyarrow as pa

from raybatch import __version__, corpus, files
from raybatch.config import Corpus, Job, ScoringConfig
from raybatch.errors import JobError
from raybatch.pipeline.holdout import held_out_keys, rows_among, sampled_keys, shared_keys
from raybatch.store.keys import KEY, as_numbers, row_keys
from raybatch.store.tables import write_table


@dataclass(frozen=True)
class Source:
    role: str  # "fit", "calibration" or "datasets.<name>"
    files: tuple[corpus.CorpusFile, ...]
    stamps: tuple[str, ...]
    layout: corpus.Layout
    schema: pa.Schema
    rows: int | None
    sample: int | None
    seed: int
    shard_rows: int
    permute: bool = False
    held_out: bool | None = None  # only the held-out rows, only the others, or (None) all
    apart_from: tuple["Source", ...] = ()  # leave out the texts that these hold
    most: int | None = None  # only the texts in a fit's sample of this size
    # Draw the rows that the first of these lacks to be as large as the largest of the others.
    tops_up: tuple["Source", ...] = ()

    @cached_property
    def digest(self) -> str:
        """Changes whenever the source's shards might."""
        facts = {f.name: getattr(self, f.name) for f in fields(self)}
        facts["layout"] = vars(self.layout) | {"optional": sorted(self.layout.optional)}
        for name in ("apart_from", "tops_up"):
            facts[name] = [source.digest for source in facts[name]]
        return files.digest(__version__, facts)

    def shard_path(self, scratch: str, number: int) -> str:
        return files.join(scratch, "shards", f"{self.digest}-{number}.arrow")

    def read(self) -> Iterator[pa.RecordBatch]:
        """The rows, with their keys as the first column."""
        if self.tops_up:
            own, *others = (sum(map(len, source.read())) for source in self.tops_up)
            lacking = max(others) - own
            return replace(self, tops_up=(), sample=lacking).read() if lacking > 0 else iter(())
        if self.most:
            every = replace(self, most=None)
            keys = sampled_keys(every.read(), self.most, self.seed)
            return rows_among(every.read(), keys, True) if len(keys) == self.most else every.read()
        batches = self._keyed()
        if self.held_out is not None:
            batches = rows_among(batches, held_out_keys(self._keyed()), self.held_out)
        if self.apart_from:
            fitted = (batch for source in self.apart_from for batch in source.read())
            batches = rows_among(batches, shared_keys(self._keyed(), fitted), False)
        return batches

    def _keyed(self) -> Iterator[pa.RecordBatch]:
        for batch in corpus.read(
            self.files, self.layout, self.schema, rows=self.rows, sample=self.sample, seed=self.seed
        ):
            pairs = batch["text_pair"].to_pylist() if self.layout.text_pair else None
            keys = row_keys(batch["text"].to_pylist(), self.seed if self.permute else None, pairs)
            yield batch.add_column(0, "key", keys)


@dataclass(frozen=True, slots=True)
class Shard:
    number: int  # within its source
    rows: int
    unreadable: int  # rows with an error, such as a blank text
    checksum: int  # of the keys and any labels; no order of the rows changes it


def whole(
    role: str, given: Corpus, job: Job, recipe: ScoringConfig, *, labels: bool = False
) -> Source:
    """A corpus as one source. Checks that its files and columns are there."""
    # `train` takes a corpus's pairs unasked, so the models that it made must be given them too.
    has_pairs = given.text_pair or recipe.classifier or not recipe.model
    wanted = {"text_pair": bool(has_pairs), "label": labels}
    names = {key: (getattr(given, key) or key) if wanted[key] else None for key in wanted}
    layout = corpus.Layout(
        text=given.text,
        text_pair=names["text_pair"],
        label=names["label"],
        optional=frozenset(key for key in wanted if wanted[key] and not getattr(given, key)),
        id=given.id,
        reference=given.reference,
        keep=tuple(given.keep),
        delimiter=given.delimiter,
        quotes=given.quotes,
        encoding=given.encoding,
        skip_rows=given.skip_rows,
    )
    found = tuple(corpus.find_files(given.path, outside=job.output))
    # Stamped before anything is read: a file that changes meanwhile is read again next time.
    try:
        with ThreadPoolExecutor(16) as pool:
            stamps = tuple(pool.map(files.stamp, (file.path for file in found)))
    except OSError as error:
        raise JobError(f"Cannot read a file of {role}: {error}") from error
    schema = corpus.inspect(found, layout)
    return Source(
        role, found, stamps, layout, schema, given.rows, given.sample, recipe.seed, job.shard_rows
    )


def by_file(source: Source) -> list[Source]:
    """A source for each file, unless the rows are chosen across files."""
    if source.rows or source.sample or source.most or source.held_out is not None:
        return [source]
    pairs = zip(source.files, source.stamps, strict=True)
    return [replace(source, files=(file,), stamps=(stamp,)) for file, stamp in pairs]


def cut(scratch: str, keys_only: bool, job: tuple[Source, Collection[int]]) -> list[list[int]]:
    """Write a source's shards, except those numbered as finished.

    Returns each shard's rows, unreadable rows and checksum.
    """
    source, finished = job
    counts = []
    for number, table in enumerate(_in_tables_of(source.shard_rows, source.read(), source.schema)):
        counts.append([len(table), table["key"].null_count, _checksum(table)])
        if number not in finished:
            write_table(
                source.shard_path(scratch, number), table.select(["key"]) if keys_only else table
            )
    return counts


def _checksum(table: pa.Table) -> int:
    readable = table.filter(table["key"].is_valid())
    numbers = as_numbers(readable["key"])
    if "label" in table.column_names:
        labels = row_keys(readable["label"].fill_null("").to_pylist())
        numbers = numbers * (as_numbers(labels) | 1)
    return int(numbers.sum())


def _in_tables_of(
    size: int, batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pa.Table]:
    """An empty source gives one empty table, so that its dataset's output still has a schema."""
    rest, any_yet = schema.insert(0, pa.field("key", KEY)).empty_table(), False
    for batch in batches:
        rest = pa.concat_tables([rest, pa.Table.from_batches([batch])])
        while len(rest) >= size:
            yield rest[:size]
            rest, any_yet = rest[size:], True
    if len(rest) or not any_yet:
        yield rest

"""Cutting corpora into shards.

A source is what one task reads from start to end: usually one file, or some small ones. The task
writes the source's rows, with their keys, as Arrow shards in the run's scratch folder. Nothing
later needs to know what format they came in.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import count, islice, pairwise, takewhile
from typing import Any

import pyarrow as pa

from raybatch import corpus, files
from raybatch.config import Corpus, Dataset, Job, ScoringConfig
from raybatch.config.schema import OTHER_MODELS
from raybatch.corpus import delta, ratings, snapshot
from raybatch.corpus.heads import HEAD_ROWS
from raybatch.corpus.layout import KEEP, KEPT_BY, KEPT_TIME
from raybatch.corpus.logs.batches import JOIN_KEY
from raybatch.corpus.logs.detection import with_logged_columns
from raybatch.corpus.tables import content_hash, first_rows
from raybatch.errors import access_error
from raybatch.pipeline.conversations import shared_openings, with_conversations
from raybatch.pipeline.forgotten import ForgottenRows, read_forgotten
from raybatch.pipeline.holdout import held_out_keys, rows_among, sampled_keys, shared_keys
from raybatch.pipeline.requests import BatchRequests
from raybatch.store.arrow import read_table, write_scratch
from raybatch.store.data_files import DataFile
from raybatch.store.keys import KEY, as_numbers, folded, keyed, row_keys
from raybatch.version import __version__

MANY_FILES = 100  # a corpus with more has its small files read in groups
GROUP_BYTES = 1 << 20  # on average
FILE_BYTES = 1 << 10  # that opening a file costs as much as
Scans = Mapping[str, dict[str, dict[str, int]]]  # of corpus files, by their path and stamp
_INPUT = ("key", "messages", "text_pair")  # the columns that tell a row's conversation
_OF_REQUESTS = {"text", "verbatim", "format", "encoding", "delimiter", "quotes", "escape"}
_OF_RATINGS = (ratings.KEPT_RATING, ratings.KEPT_WEIGHT, ratings.KEPT_ANSWER)
_JUDGED = ("logprobs", "correct", "quality", KEEP + ratings.KEPT_WEIGHT, KEEP + ratings.KEPT_ANSWER)


@dataclass(frozen=True)
class Source:
    role: str  # "fit", "accepted", "calibration", "rated" or "datasets.<name>"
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
    notes: tuple[str, ...] = ()  # for the report, on the files of its corpus that were passed over

    @cached_property
    def digest(self) -> str:
        """Changes whenever the source's shards might."""
        facts = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "notes"}
        facts["layout"] = vars(self.layout) | {"optional": sorted(self.layout.optional)}
        for name in ("apart_from", "tops_up"):
            facts[name] = [source.digest for source in facts[name]]
        return files.digest(__version__, facts)

    def stamped_files(self) -> Iterator[tuple[corpus.CorpusFile, str, str]]:
        """Each file, with digests of its path and of its stamp."""
        for file, stamp in zip(self.files, self.stamps, strict=True):
            yield file, files.digest(file.path), files.digest(stamp)

    def versions(self) -> list[str]:
        """Names for its files as they are now. A table's stamp is made of its text, so has none."""
        stamped = self.stamped_files()
        return [files.digest(path, stamp) for file, path, stamp in stamped if file.table is None]

    def forgotten_rows(self, stored: Sequence[DataFile]) -> ForgottenRows:
        """From the files of the table `forgotten`. A base has left them out of what is picked."""
        forgotten = [] if self.bases or self.role == "accepted" else read_forgotten(stored)
        unsampled = replace(self, sample=None, permute=False, tops_up=())
        batches = unsampled.read(scratch="") if forgotten else ()
        dataset, stamps = self.role.partition(".")[2], set(self.versions() if forgotten else ())
        return ForgottenRows(forgotten, batches, dataset, stamps, has_ids=bool(self.layout.id))

    @property
    def scans(self) -> Scans:
        stamped = zip(self.files, self.stamps, strict=True)
        return {files.digest(file.path, stamp): file.scans for file, stamp in stamped if file.scans}

    @property
    def size(self) -> int:
        """Of its files, in bytes."""
        return sum(map(files.stamped_size, self.stamps))

    @property
    def told_by(self) -> list[str]:
        """The columns by which a row that arrives again differs from the first, if it has any."""
        # Two samples of a growing file share too few rows to tell that one continues the other.
        has = {"id": self.layout.id or self.sample, "time": KEPT_TIME in self.layout.keep}
        return [column for column in has if has[column]]

    def shard_path(self, scratch: str, number: int) -> str:
        return files.join(scratch, "shards", f"{self.digest}-{number}.arrow")

    @property
    def bases(self) -> list["Source"]:
        """Those from whose shards this one picks its rows, so that a file is read once."""
        if self.held_out is None and not (self.most or self.apart_from):
            return []
        role = self.role if self.held_out is None else "fit"
        own = replace(self, role=role, held_out=None, most=None, apart_from=())
        return [own, *(base for other in self.apart_from for base in other.bases or [other])]

    def read(self, scratch: str) -> Iterator[pa.RecordBatch]:
        """The rows, with their keys as the first column."""
        if self.tops_up:
            own, *others = (sum(map(len, source.read(scratch))) for source in self.tops_up)
            lacking = max(others) - own
            return (
                replace(self, tops_up=(), sample=lacking).read(scratch) if lacking > 0 else iter(())
            )
        if self.bases:
            chats = (base for base in self.bases if "messages" in base.schema.names)
            openings = shared_openings(b for base in chats for b in base.written(scratch, _INPUT))
            picked = self._picked(scratch, openings)
            return (batch.select(["key", *self.schema.names]) for batch in picked)
        if self.role == "accepted":  # they were read when they were accepted
            return iter(keyed(self.files[0].table).to_batches())
        batches = corpus.read(
            self.files, self.layout, self.schema, rows=self.rows, sample=self.sample, seed=self.seed
        )
        if self.layout.correct or self.layout.quality:
            batches = ratings.checked(batches, self.layout)
        if ratings.KEPT_WEIGHT in self.layout.keep:
            batches = ratings.with_checked_weights(batches)
        return (keyed(batch, self.seed if self.permute else None) for batch in batches)

    def written(
        self, scratch: str, columns: Collection[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of the shards that this run has cut."""
        for path in takewhile(files.exists, (self.shard_path(scratch, n) for n in count())):
            yield from read_table(path, columns).to_batches()

    def _picked(
        self, scratch: str, openings: frozenset[int], *, keys_only: bool = False
    ) -> Iterator[pa.RecordBatch]:
        base = next(iter(self.bases), self)

        def shards(columns: Collection[str] | None = _INPUT) -> Iterator[pa.RecordBatch]:
            return (with_conversations(batch, openings) for batch in base.written(scratch, columns))

        batches, keys = shards() if keys_only else shards(None), shards()
        if self.held_out is not None:
            held_out = held_out_keys(shards, self.seed)
            batches, keys = (rows_among(side, held_out, self.held_out) for side in (batches, keys))
        if self.most and len(sampled := sampled_keys(keys, self.most, self.seed)) == self.most:
            batches = rows_among(batches, sampled, True)
        if self.apart_from:
            fitted = (
                b
                for other in self.apart_from
                for b in other._picked(scratch, openings, keys_only=True)
            )
            batches = rows_among(batches, shared_keys(shards(), fitted), False)
        return batches


@dataclass(frozen=True, slots=True)
class Shard:
    number: int  # within its source
    rows: int
    unreadable: int  # rows with an error, such as a blank text
    checksum: int  # of the keys, labels, answers and ratings; no order of the rows changes it
    forgotten: int = 0  # rows that were left out of it in this run


def layout_of(given: Corpus, settings: ScoringConfig, *, labels: bool = False) -> corpus.Layout:
    # `train` takes a corpus's pairs unasked, so the models that it made must be given them too.
    has_pairs = given.text_pair or settings.classifier or not settings.model
    wanted = {"text_pair": bool(has_pairs), "label": labels}
    names = {key: (getattr(given, key) or key) if wanted[key] else None for key in wanted}
    optional = {key for key in wanted if wanted[key] and not getattr(given, key)}
    has_a_model = any(getattr(settings, key) for key in ("model", *OTHER_MODELS))
    if given.logprobs and has_a_model:
        optional.add("logprobs")  # a night may have none, and a model still has scores to give
    kept = {str(name): name.column for name in given.keep}
    if isinstance(given, Dataset):
        kept |= {KEPT_BY + column: column for column in given.by}
        kept |= {KEPT_TIME: given.time} if given.time else {}
    if rating := getattr(given, "correct", None) or getattr(given, "quality", None):
        kept[ratings.KEPT_RATING] = rating
    if weight := getattr(given, "weight", None):
        kept[ratings.KEPT_WEIGHT] = weight
        if (
            rating
            and settings.model
            and not (given.output or given.logprobs or settings.classifier)
        ):
            kept[ratings.KEPT_ANSWER] = "output"
            optional.add(KEEP + ratings.KEPT_ANSWER)
    return corpus.Layout(
        text=JOIN_KEY if given.requests else given.text,
        verbatim=given.verbatim,
        text_pair=names["text_pair"],
        label=names["label"],
        optional=frozenset(optional),
        id=given.id,
        reference=given.reference,
        output=given.output,
        logprobs=given.logprobs,
        needs_logprobs=bool(given.logprobs) and not has_a_model,
        tokens=given.tokens,
        context=given.context,
        samples=None if settings.generation.samples else given.samples,
        correct=getattr(given, "correct", None),
        quality=getattr(given, "quality", None),
        keep=tuple(kept),
        renamed=tuple((name, column) for name, column in kept.items() if name != column),
        format=given.format,
        escape=given.escape,
        delimiter=given.delimiter,
        quotes=given.quotes,
        encoding=given.encoding,
        skip_rows=given.skip_rows,
        sheet=given.sheet,
        time_format=given.time_format,
        guarded=bool(weight),  # as `raybatch sample` writes them
    )


def whole(
    role: str,
    given: Corpus,
    job: Job,
    settings: ScoringConfig,
    scans: Scans,
    *,
    labels: bool = False,
) -> Source:
    """A corpus as one source. Checks that its files and columns are there."""
    layout = layout_of(given, settings, labels=labels)
    notes: list[str] = []
    if given.requests:
        layout = replace(layout, requests=_requests(role, given, job, settings))
    if given.table:
        layout, found = table_source(given.table.rows, layout, f"{role}.table")
    else:
        found = tuple(
            corpus.find_files(given.path, outside=job.output, format=given.format, notes=notes)
        )
    stamps = _stamps(role, found)
    for file, stamp in zip(found, stamps, strict=True):
        file.scans.update(scans.get(files.digest(file.path, stamp), {}))
    layout = layout if given.table else corpus.with_logs(layout, found, role)
    schema = corpus.inspect(found, layout, given.rows)
    return Source(
        role,
        found,
        stamps,
        layout,
        schema,
        given.rows,
        given.sample,
        settings.seed,
        job.shard_rows,
        notes=tuple(f"{role.removeprefix('datasets.')}: {note}" for note in notes),
    )


def table_source(
    rows: Any, layout: corpus.Layout, name: str
) -> tuple[corpus.Layout, tuple[corpus.CorpusFile, ...]]:
    """Rows in memory as a file, with the layout that knows which columns hold logs."""
    layout = with_logged_columns(layout, first_rows(rows, layout.text, HEAD_ROWS), name)
    return layout, (corpus.table_file(rows, layout, name),)


def _requests(role: str, given: Corpus, job: Job, settings: ScoringConfig) -> BatchRequests:
    """They are read with the corpus's options for files, and none of its other columns."""
    options = given.model_dump(include=_OF_REQUESTS)
    layout = layout_of(Corpus(path=given.requests, id=JOIN_KEY, **options), settings)
    inputs = tuple(corpus.find_files(given.requests, outside=job.output, format=given.format))
    stamps = _stamps(role, inputs)
    layout = replace(layout, text_pair=None, optional=frozenset())
    layout = corpus.with_logs(layout, inputs, f"{role}.requests")
    return BatchRequests(inputs, stamps, layout, corpus.inspect(inputs, layout))


def _stamps(role: str, inputs: Sequence[corpus.CorpusFile]) -> tuple[str, ...]:
    """Taken before anything is read: a file that changes meanwhile is read again next time."""
    try:
        with ThreadPoolExecutor(16) as pool:
            return tuple(pool.map(_stamp, inputs))
    except OSError as error:
        raise access_error(f"Cannot read a file of {role}", error) from error


def _stamp(file: corpus.CorpusFile) -> str:
    """It begins with the size in bytes."""
    if file.table is None:
        return snapshot.stamp(file) + delta.stamp(file)
    return f"{file.table.nbytes}-{content_hash(file.table)}"


def by_file(source: Source) -> list[Source]:
    """A source for each file or group of small files, unless the rows are chosen across files.

    Whether a file ends a group depends on that file alone, so an edit moves no other group.
    """
    if source.rows or source.sample or source.most or source.held_out is not None:
        return [source]
    if source.layout.requests:  # they are read once, for all the results
        return [source]
    bounds = {0, len(source.files)}
    for number, (file, stamp) in enumerate(zip(source.files, source.stamps, strict=True)):
        size = files.stamped_size(stamp)
        if len(source.files) <= MANY_FILES or size >= GROUP_BYTES:
            bounds |= {number, number + 1}
        elif int(files.digest(file.name), 16) % GROUP_BYTES < max(size, FILE_BYTES):
            bounds.add(number + 1)
    groups = (slice(*span) for span in pairwise(sorted(bounds)))
    return [replace(source, files=source.files[g], stamps=source.stamps[g]) for g in groups]


def why_unreadable(sources: Sequence[Source]) -> str | None:
    """The commonest error at the start of a corpus. None if it has no rows."""
    batches = (b for s in sources for b in corpus.read(s.files, s.layout, s.schema) if len(b))
    errors = Counter(error for batch in islice(batches, 1) for error in batch["error"].to_pylist())
    return max(filter(None, errors), key=errors.__getitem__, default=None)


def cut(scratch: str, job: tuple[Source, Collection[int], Sequence[DataFile]]) -> list[Shard]:
    """Write a source's shards, except those numbered as finished, less the forgotten rows."""
    source, finished, forgotten = job
    schema, shards = source.schema.insert(0, pa.field("key", KEY)), []
    judged = [*_JUDGED, *["reference"] * (source.role == "rated")]
    judged += (KEEP + name for name in source.layout.keep if name not in _OF_RATINGS)
    judged = [n for n in judged if n in schema.names and not source.role.startswith("datasets")]
    left_out = source.forgotten_rows(forgotten)
    for number, rows in enumerate(_in_tables_of(source.shard_rows, source.read(scratch), schema)):
        # Only now, so that the finished shards keep their bounds.
        if skipped := int((is_forgotten := left_out.among(rows)).sum()):
            rows = rows.filter(~is_forgotten)
        checksum = _checksum(rows, judged)
        shards.append(Shard(number, len(rows), rows["key"].null_count, checksum, skipped))
        if number not in finished:
            write_scratch(source.shard_path(scratch, number), rows)
    return shards


def _checksum(table: pa.Table, judged: list[str]) -> int:
    readable = table.filter(table["key"].is_valid())
    numbers = folded(readable["key"])
    if "label" in table.column_names:
        labels = row_keys(readable["label"].fill_null("").to_pylist())
        numbers = numbers * (as_numbers(labels) | 1)
    if judged:
        spelled = list(map(repr, readable.select(judged).to_pylist()))
        numbers = numbers * (as_numbers(row_keys(spelled)) | 1)
    return int(numbers.sum())


def _in_tables_of(
    size: int, batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pa.Table]:
    """An empty source gives one empty table, so that its dataset's output still has a schema."""
    rest, any_yet = schema.empty_table(), False
    for batch in batches:
        rest = pa.concat_tables([rest, pa.Table.from_batches([batch])])
        while len(rest) >= size:
            yield rest[:size]
            rest, any_yet = rest[size:], True
    if len(rest) or not any_yet:
        yield rest

"""`raybatch rows`: stored rows with their texts, scores and reasons, most unusual first."""

import datetime
import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from raybatch import columns, files
from raybatch.commands.filters import Columns, Days, Slices, sort_field, sort_keys
from raybatch.commands.last_run import LastRun, last_run
from raybatch.commands.selection import Selection, selected_files, selected_rows
from raybatch.commands.sorting import Order, sorted_rows
from raybatch.corpus.layout import KEEP
from raybatch.errors import DamagedError, JobError
from raybatch.groups import points
from raybatch.opening import reading
from raybatch.report.explain.nearest import FitExamples
from raybatch.report.explain.reasons import SHUFFLED, is_unusual, reasons
from raybatch.report.explain.unsupported import BESIDE_SPANS, sentence_texts
from raybatch.report.render.export import BATCH_ROWS, spelled
from raybatch.report.stats.slice_values import slice_option
from raybatch.report.wording import counted
from raybatch.scores import column_names, ranking
from raybatch.store.data_files import DataFile
from raybatch.store.output import Output
from raybatch.store.tables import ROWS, TABLES

log = logging.getLogger("raybatch")

_TEXTS = ("text", "text_pair", "messages", "passage")
_VECTOR = points.SCHEMA.field("vector").with_name(KEEP + "vector")  # no shown column begins so


def read_rows(
    output: str, *, slice: str | Iterable[str] | Mapping[str, Any] = (), **filters: Any
) -> pa.Table:
    """The rows that `raybatch rows` gives. `filters` are the fields of `Selection`.

    `slice` is `COLUMN=VALUE`, several of those, or a mapping from columns to a value or a list.
    """
    if isinstance(slice, Mapping):
        slice = [option for column in slice for option in _slice_options(column, slice[column])]
    selection = Selection(slices=[slice] if isinstance(slice, str) else list(slice), **filters)
    with (
        reading(Output(files.absolute(output, "."))) as catalog,
        row_tables(last_run(catalog), selection) as (schema, tables),
    ):
        return pa.concat_tables([schema.empty_table(), *tables])


def _slice_options(column: str, values: Any) -> list[str]:
    """`values` is one, or a collection such as a list or an array."""
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        values = [values]
    if not (options := [slice_option(column, value) for value in values]):
        raise JobError(f"`slice` names no value of `{column}`.")
    return options


@contextmanager
def row_tables(
    run: LastRun, selection: Selection
) -> Iterator[tuple[pa.Schema, Iterator[pa.Table]]]:
    """The selected rows and their schema. After the last, it warns of the texts that it lacked."""
    stored = selected_files(run, selection)
    # A dataset's current files have the same columns. Retained ones may be of other jobs.
    samples = stored if selection.retained else {f.partition: f for f in stored}.values()
    id_, *scores = _common_fields(_public(run.read(file), selection).schema for file in samples)
    dates = [pa.field("date", pa.date32())] if selection.retained else []
    texts = [pa.field(name, pa.string()) for name in _TEXTS]
    schema = pa.schema([("dataset", pa.string()), *dates, id_, *texts, *scores])
    unused = {"text_pair", "messages", "passage"}  # until a row has one
    if len(run.job.datasets) == 1 and not selection.retained:
        unused.add("dataset")

    fit_examples = _fit_examples(run)
    unused |= set() if fit_examples else {"nearest"}
    # Only rows that today's detector scored have vectors that compare with its fit rows'.
    current = (file for name in run.job.datasets for file in run.catalog.current(ROWS, name))
    makers = {file.facts.get("made_by") for file in current} - {None}

    def vectors(file: DataFile, rows: pa.Table) -> pa.Array | pa.ChunkedArray:
        """Of the rows that need explaining."""
        is_comparable = not file.last_seen or file.facts.get("made_by") in makers
        if not (fit_examples and is_comparable and "vector" in rows.column_names):
            return pa.nulls(len(rows), _VECTOR.type)
        wanted = is_unusual(rows, run.context)
        return columns.spread(rows["vector"].filter(wanted).cast(_VECTOR.type), wanted)

    slices, days = Slices(selection, schema), Days(selection)
    by = None if selection.sort is None else sort_field(selection.sort, schema)
    orders: list[Order] = ["ascending" if selection.ascending else "descending"]
    orders += ["descending"] * bool(by)  # among equals, the most unusual come first

    def ranked() -> Iterator[pa.Table]:
        for file, rows in selected_rows(run, selection, stored):
            rows = rows.filter(days.hold(file.partition, rows))
            named = _named(file, rows, selection)
            is_held = slices.hold(named, len(rows))
            table = _as_schema(schema, named, len(rows))
            table = table.append_column(_VECTOR, vectors(file, rows)).filter(is_held)
            unused.difference_update(n for n in _TEXTS if table[n].null_count < len(table))
            keys = [sort_keys(table[by.name])] if by else []
            keys.append(_unusualness(run.context.flag_score, rows).filter(is_held))
            yield pa.table([*keys, *table.columns], names=[""] * len(keys) + table.column_names)
        days.check()
        slices.warn_of_unmatched()

    with closing(sorted_rows(ranked(), selection.top, orders)) as in_order:
        # Once the first rows have come, the sort has read them all.
        tables = chain(list(islice(in_order, 1)), in_order)
        fields = list(schema)[: len(schema) - len(scores)]
        fields += [pa.field("reason", pa.string()), pa.field("nearest", pa.string()), *scores]
        shown = pa.schema(field for field in fields if field.name not in unused)
        explained = _explained(run, selection, fit_examples, tables)
        yield shown, (rows.select(shown.names) for rows in explained)


def check_target(path: str, run: LastRun) -> None:
    """Refuse a file that the next run would read, as a corpus or as a file of its own."""
    job, output = run.job, run.catalog.output
    corpora = filter(None, [job.fit, job.calibration, job.rated, *job.datasets.values()])
    places = [place for given in corpora for place in (*given.path, *getattr(given, "top_up", ()))]
    target = PurePosixPath(files.inner_path(path))
    if target.is_relative_to(files.inner_path(output.root)):
        places = [output.path(table.name) for table in TABLES]
    for place in map(files.inner_path, places):
        if target.is_relative_to(place) or target.match(place):
            raise JobError(f"-o {path} is among the files that a run reads. Choose another place.")


def _fit_examples(run: LastRun) -> FitExamples | None:
    try:
        return FitExamples.read(run.catalog)
    except DamagedError as error:
        log.warning("%s The column `nearest` is left out until the next run.", error)
        return None


def _public(rows: pa.Table, selection: Selection) -> pa.Table:
    """The public columns but the embeddings, under names that leave room for the added ones."""
    beside = {}
    if "best_evidence" in rows.column_names:
        beside = dict(zip(BESIDE_SPANS, [sentence_texts(rows), rows["best_evidence"]], strict=True))
    rows = columns.public(rows.drop_columns(_present(rows, (c.name for c in columns.EMBEDDINGS))))
    added = {"dataset", *_TEXTS, "reason", "nearest", *["date"] * selection.retained, *beside}
    names = [_apart(name, added, rows.column_names) for name in rows.column_names]
    return pa.table([*rows.columns, *beside.values()], names=[*names, *beside])


def _apart(column: str, added: Collection[str], taken: Collection[str]) -> str:
    """`accept` and users' scripts rely on our columns' names, so here a kept column gives way."""
    name = column
    while name in added or (name != column and name in taken):
        name = f"kept_{name}"
    return name


def _present(rows: pa.Table, names: Iterable[str]) -> list[str]:
    return [name for name in names if name in rows.column_names]


def _common_fields(schemas: Iterable[pa.Schema]) -> list[pa.Field]:
    """All their columns, with `id` first. One whose type varies becomes text."""
    types: dict[str, pa.DataType] = {}
    for field in chain.from_iterable(schemas):
        if types.setdefault(field.name, field.type) != field.type:
            types[field.name] = pa.string()
    return list(pa.schema({"id": types.pop("id", pa.string()), **types}))


def _named(file: DataFile, rows: pa.Table, selection: Selection) -> Columns:
    """The columns that users see, with the types that they have in this file."""
    public = _public(rows, selection)
    values = dict(zip(public.column_names, public.columns, strict=True))
    values |= {name: rows[name] for name in _present(rows, _TEXTS)}
    values["dataset"] = pa.repeat(file.partition, len(rows))
    if file.last_seen:
        values["date"] = pa.repeat(datetime.date.fromisoformat(file.last_seen), len(rows))
    return values


def _as_schema(schema: pa.Schema, values: Columns, rows: int) -> pa.Table:
    def column(field: pa.Field) -> pa.Array | pa.ChunkedArray:
        if field.name not in values:
            return pa.nulls(rows, field.type)
        if values[field.name].type == field.type:
            return values[field.name]
        return pa.array(map(spelled, values[field.name].to_pylist()), pa.string())

    return pa.table(list(map(column, schema)), schema=schema)


def _unusualness(score: str, rows: pa.Table) -> pa.Array:
    """A row with an error, or of an earlier job with other scores, has none and comes last."""
    if score not in rows.column_names:
        return pa.nulls(len(rows), pa.float64())
    return pa.array(ranking(score, rows), from_pandas=True)


def _explained(
    run: LastRun, selection: Selection, fit_examples: FitExamples | None, tables: Iterable[pa.Table]
) -> Iterator[pa.Table]:
    """With the columns `reason` and `nearest`, and then with warnings about the texts."""
    context, datasets, total, lacking = run.context, set[str](), 0, 0
    permuted = {name for name, dataset in run.job.datasets.items() if dataset.permute}
    needed = [n for s in (context.flag_score, *context.flag_parts) for n in column_names(s)]
    for batch in (batch for table in tables for batch in table.to_batches(BATCH_ROWS)):
        rows = pa.table(batch)
        names, texts = (
            rows["dataset"].to_pylist(),
            pc.coalesce(rows["passage"], rows["text"]).to_pylist(),
        )
        scores = {name: pa.nulls(len(rows), pa.float64()) for name in ("p_value", *needed)}
        scores |= {name: rows[name] for name in _present(rows, scores)}
        why = reasons(texts, pa.table(scores), context)
        needs_a_reason = is_unusual(pa.table(scores), context)
        for place, name in enumerate(names):
            if selection.retained and texts[place] is None:
                why[place] = None
            elif name in permuted and needs_a_reason[place]:
                why[place] = SHUFFLED
        explained = rows.append_column("reason", pa.array(why, pa.string()))
        if fit_examples:
            nearest = fit_examples.nearest(pa.table({"vector": rows[_VECTOR.name]}))
            explained = explained.append_column("nearest", pa.array(nearest, pa.string()))
        yield explained
        datasets.update(names)
        total += len(rows)
        lacking += rows["text"].filter(rows["error"].is_null()).null_count
    if lacking:
        cause = (
            "It has expired, or an earlier release did not store it."
            if selection.retained
            else "An earlier release did not store it. A run on the same corpus fills it in."
        )
        log.warning(
            "The text is null in %s of %s. %s", f"{lacking:,}", counted(total, "row"), cause
        )
    for name in sorted(datasets & permuted):
        log.warning("The texts of %s are given as they were before they were permuted.", name)

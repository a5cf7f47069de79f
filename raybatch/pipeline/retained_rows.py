"""`raybatch rows --retained`: the scores that have outlived their rows, most unusual first."""

import datetime
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from raybatch.corpus.layout import listing
from raybatch.errors import JobError
from raybatch.pipeline.selection import Selection, as_field, common_schema, rank_of, wanted_rows
from raybatch.store.output import Output
from raybatch.store.parts import read_intact, unclaimed
from raybatch.store.retained import Retained, retained_under
from raybatch.store.sorting import sorted_rows


def retained_rows(
    output: Output, selection: Selection, score: str, scratch: str
) -> tuple[pa.Schema, Iterator[pa.Table]]:
    """With their `dataset`, and the `date` of the last run that held them."""
    found = list(retained_under(output.path("scores")))
    if not (names := sorted({own.dataset for own in found})):
        raise JobError(f"{output.root} has no retained scores. `retain.scores_days` keeps them.")
    if selection.dataset not in (None, *names):
        raise JobError(f"{selection.dataset!r} has no retained scores, only {listing(names)}.")
    found = [own for own in found if selection.dataset in (None, own.dataset)]
    scores = common_schema(_read(own).schema for own in found)
    added = {"dataset": pa.string(), "date": pa.date32()}
    schema = pa.schema([*((unclaimed(n, scores.names), t) for n, t in added.items()), *scores])

    def ranked() -> Iterator[pa.Table]:
        done = 0
        for own in found:
            table = _read(own)
            table = table.filter(wanted_rows(table, selection, None))
            # An earlier job may have had other scores. Its rows come last.
            rank = rank_of(score, table) if score in table.column_names else [np.inf] * len(table)
            order = pa.array(rank, pa.float64()), done + np.arange(len(table), dtype=float)
            values = own.dataset, datetime.date.fromisoformat(own.day)
            place = (pa.repeat(value, len(table)) for value in values)
            columns = [*order, *place, *(as_field(field, table) for field in scores)]
            yield pa.table(columns, ["rank", "position", *schema.names])
            done += len(table)

    tables = sorted_rows(ranked(), scratch, selection.top)
    return schema, (pa.table(table.columns[2:], schema=schema) for table in tables)


def _read(retained: Retained) -> pa.Table:
    if (table := read_intact(retained.path)) is None:
        raise JobError(f"{retained.path} is damaged. Restore it from a backup, or delete it.")
    return table

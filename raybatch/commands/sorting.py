"""Sorting rows of any size and any type in bounded memory.

DuckDB sorts only their keys. The rows wait in Arrow files, so no type or value changes.
"""

import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files
from raybatch.commands.database import database
from raybatch.store.arrow import write_scratch

RUN_BYTES = 8 << 20  # about so much is written or fetched at a time
MOST_IN_A_HEAP = 100_000  # DuckDB's search for the top rows cannot use the disk
_PLACES = {"run": pa.int32(), "row": pa.int32(), "size": pa.int64()}
_SQL = {"ascending": "ASC", "descending": "DESC"}

Order = Literal["ascending", "descending"]


def sorted_rows(
    tables: Iterable[pa.Table], most: int | None = None, orders: Sequence[Order] = ("ascending",)
) -> Generator[pa.Table, None, None]:
    """The first `most` rows by their first columns, one for each of `orders`, which are dropped.

    Nulls come last, and ties keep their order.
    """
    keys = {f"key{number}": order for number, order in enumerate(orders)}
    with tempfile.TemporaryDirectory(prefix="raybatch-") as scratch, database() as db:
        spilled = (_spill(scratch, n, rows, most, keys) for n, rows in enumerate(_runs(tables)))
        if (first := next(spilled, None)) is None:
            return
        db.register("places", first.schema, chain([first], spilled))
        if most and most > MOST_IN_A_HEAP:
            db.execute("SET disabled_optimizers = 'top_n'")
        limit = f"LIMIT {min(most, 1 << 60):d}" if most else ""
        by = ", ".join(f"{key} {_SQL[order]} NULLS LAST" for key, order in keys.items())
        for places in db.query(
            f"SELECT run, row, size FROM places ORDER BY {by}, run, row {limit}"
        ):
            blocks = np.cumsum(places["size"].to_numpy()) // RUN_BYTES
            starts = np.unique(blocks, return_index=True)[1]
            for start, stop in pairwise([*starts.tolist(), len(places)]):
                yield _fetch(scratch, places[start:stop])


def _runs(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in filter(len, tables):
        held.append(table)
        if (size := size + table.nbytes) >= RUN_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)


def _spill(
    scratch: str, run: int, rows: pa.Table, most: int | None, keys: dict[str, Order]
) -> pa.Table:
    """Write the rows in order, so that they are fetched in sequence. Returns their places."""
    by = pa.table(rows.columns[: len(keys)], names=list(keys))
    chosen = pc.sort_indices(by, list(keys.items())).to_numpy()[:most]
    by, rows = by.take(chosen), rows.select(range(len(keys), rows.num_columns)).take(chosen)
    write_scratch(files.join(scratch, str(run)), rows)
    sizes = np.zeros(len(rows), np.int64)
    for column in rows.columns:
        is_text = pa.types.is_string(column.type)  # the longest texts may well all come first
        sizes += pc.binary_length(column).fill_null(0) if is_text else column.nbytes // len(rows)
    places = [*by.columns, np.full(len(rows), run), np.arange(len(rows)), sizes]
    return pa.table(places, schema=pa.schema([*by.schema, *_PLACES.items()]))


def _fetch(scratch: str, places: pa.Table) -> pa.Table:
    runs, rows = places["run"].to_numpy(), places["row"].to_numpy()
    order, pieces = np.argsort(runs, kind="stable"), []
    for chosen in np.split(order, np.flatnonzero(np.diff(runs[order])) + 1):
        with pa.memory_map(files.join(scratch, str(runs[chosen[0]]))) as source:
            pieces.append(pa.ipc.open_file(source).read_all().take(rows[chosen]))
    return pa.concat_tables(pieces).take(np.argsort(order))

"""Sorting more rows than fit in memory: sorted runs in a scratch folder, and then their merge."""

import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

RUN_BYTES = 32 << 20
BATCH_BYTES = 256 << 10
MOST_RUNS = 64  # merged at once


def sorted_rows(tables: Iterable[pa.Table], scratch: str, most: int | None) -> Iterator[pa.Table]:
    """The first `most` rows by their first two columns, which are floats and never both tie."""
    runs = [spill([_sorted(held)[:most]], scratch) for held in _gathered(tables)]
    while len(runs) > MOST_RUNS:
        runs = [*runs[MOST_RUNS:], spill(_merged(runs[:MOST_RUNS], most), scratch)]
    return _merged(runs, most)


def spill(tables: Iterable[pa.Table], scratch: str) -> Path:
    path = Path(scratch, uuid.uuid4().hex)
    with pa.OSFile(str(path), "wb") as file:
        for table in filter(len, tables):
            size = max(1, BATCH_BYTES * len(table) // table.nbytes)
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table.combine_chunks(), size)
    return path


def unspilled(path: Path) -> Iterator[pa.Table]:
    """In small tables. The file is deleted once it is read."""
    with pa.OSFile(str(path)) as file:
        while file.tell() < file.size():
            yield from (pa.Table.from_batches([batch]) for batch in pa.ipc.open_stream(file))
    path.unlink()


def _gathered(tables: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    held, size = [], 0
    for table in filter(len, tables):
        held.append(table)
        size += table.nbytes + 1024 * table.num_columns  # what even a table of one row takes
        if size >= RUN_BYTES:
            yield held
            held, size = [], 0
    if held:
        yield held


def _merged(runs: list[Path], most: int | None) -> Iterator[pa.Table]:
    readers = dict(enumerate(map(unspilled, runs)))
    heads: dict[int, list[pa.Table]] = {run: [] for run in readers}
    while most != 0:
        for run, head in heads.items():  # with two batches of each, a step takes many rows
            while len(head) < 2 and (more := next(readers[run], None)) is not None:
                head.append(more)
        if not (heads := {run: head for run, head in heads.items() if head}):
            return
        # No row that is still on disk comes before the earliest of the heads' last rows.
        bound = np.min([_keys(head[-1])[-1] for head in heads.values()])
        taken = []
        for run, head in heads.items():
            cuts = [(table, int(np.searchsorted(_keys(table), bound, "right"))) for table in head]
            taken += [table[:cut] for table, cut in cuts]
            heads[run] = [table[cut:] for table, cut in cuts if cut < len(table)]
        yield (step := _sorted(taken)[:most])
        most = most and most - len(step)


def _sorted(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    return table.take(np.argsort(_keys(table)))


def _keys(table: pa.Table) -> np.ndarray:
    """NumPy orders complex numbers by their real part, and then by the other."""
    return np.column_stack([table[0].to_numpy(), table[1].to_numpy()]).view(complex).ravel()

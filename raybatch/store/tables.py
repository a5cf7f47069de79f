"""Arrow files: whole tables, and tables dealt into buckets for other tasks to pick up."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.errors import RunError
from raybatch.passes import IntArray


def write_table(path: str, table: pa.Table, *, durable: bool = False) -> None:
    _write(path, table.schema, table.combine_chunks().to_batches(), durable)


def read_table(path: str, *, first_column_only: bool = False) -> pa.Table:
    options = pa.ipc.IpcReadOptions(included_fields=[0] if first_column_only else None)
    with files.open_file(path) as file:
        try:
            return pa.ipc.open_file(file, options=options).read_all()
        except pa.ArrowInvalid as error:
            raise RunError(f"{path} is damaged ({error}). Delete it and run again.") from error


def scatter(path: str, table: pa.Table, bucket_of_row: IntArray, buckets: int) -> None:
    """Write one file whose record batch number b holds the rows of bucket b."""
    order = np.argsort(bucket_of_row, kind="stable")
    bounds = np.searchsorted(bucket_of_row[order], np.arange(buckets + 1))
    columns = [column.combine_chunks() for column in table.take(order).columns]
    rows = pa.record_batch(columns, schema=table.schema)
    _write(path, table.schema, (rows[bounds[b] : bounds[b + 1]] for b in range(buckets)), False)


def gather(paths: Sequence[str], bucket: int) -> pa.Table:
    """One bucket's rows from each of the files, without reading their other buckets."""
    batches = []
    for path in paths:
        with files.open_file(path) as file:
            batches.append(pa.ipc.open_file(file).get_batch(bucket))
    return pa.Table.from_batches(batches)


def _write(path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], durable: bool) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    files.publish(path, sink.getvalue(), durable=durable)

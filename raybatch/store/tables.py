"""Arrow files: whole tables, and tables dealt into buckets for other tasks to pick up."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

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


@dataclass(frozen=True)
class Scattered:
    """A file with a record batch for each bucket that got any rows."""

    path: str
    buckets: IntArray


@dataclass(frozen=True, slots=True)
class Partition:
    """One bucket's rows within such a file."""

    path: str
    batch: int


def scatter(path: str, table: pa.Table, bucket_of_row: IntArray) -> Scattered:
    buckets, counts = np.unique(bucket_of_row, return_counts=True)
    if len(table):
        ordered = table.take(np.argsort(bucket_of_row, kind="stable"))
        rows = pa.record_batch([c.combine_chunks() for c in ordered.columns], schema=table.schema)
        spans = zip(counts.cumsum() - counts, counts, strict=True)
        _write(path, table.schema, (rows.slice(*span) for span in spans), durable=False)
    return Scattered(path, buckets.astype(np.int32))


def by_bucket(scattered: Iterable[Scattered]) -> Iterator[tuple[int, list[Partition]]]:
    """Each bucket that has rows, with where they are."""
    sources = list(scattered)
    if not sources:
        return
    buckets = np.concatenate([source.buckets for source in sources])
    starts = np.cumsum([0, *(len(source.buckets) for source in sources)])
    order = np.argsort(buckets, kind="stable")
    names, firsts = np.unique(buckets[order], return_index=True)
    for bucket, places in zip(names.tolist(), np.split(order, firsts)[1:], strict=True):
        owners = np.searchsorted(starts, places, "right") - 1
        batches = (places - starts[owners]).tolist()
        yield bucket, [Partition(sources[o].path, b) for o, b in zip(owners, batches, strict=True)]


def gather(partitions: Sequence[Partition]) -> pa.Table:
    """Reads nothing of the files' other buckets."""
    batches = []
    for partition in partitions:
        with files.open_file(partition.path) as file:
            batches.append(pa.ipc.open_file(file).get_batch(partition.batch))
    return pa.Table.from_batches(batches)


def _write(path: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch], durable: bool) -> None:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    files.publish(path, sink.getvalue(), durable=durable)

"""Arrow files: whole tables, and tables dealt into buckets for other tasks to pick up."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.errors import DamagedError
from raybatch.passes import IntArray
from raybatch.store.packing import packed, unpacked


def write_table(path: str, table: pa.Table) -> None:
    """For scratch files, which need not survive a power cut."""
    content = _serialised(table.schema, table.combine_chunks().to_batches())
    files.publish(path, content, durable=False)


def serialised(table: pa.Table) -> pa.Buffer:
    """For files that stay. Their vectors are packed, and reading unpacks them."""
    smaller = packed(table)
    table = (smaller or table).combine_chunks()
    return _serialised(table.schema, table.to_batches(), "zstd" if smaller else None)


def checksum_of(content: bytes | pa.Buffer) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def read_table(path: str, *, first_column_only: bool = False) -> pa.Table:
    with files.open_file(path) as file:
        return _parse(path, file, [0] if first_column_only else None)


def read_checked(path: str, checksum: str | None) -> pa.Table:
    """A file from before checksums has none, and is checked only for being valid Arrow."""
    with files.open_file(path) as file:
        content = file.read_buffer()
    if checksum and checksum != checksum_of(content):
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    return _parse(path, content, None)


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
        content = _serialised(table.schema, (rows.slice(*span) for span in spans))
        files.publish(path, content, durable=False)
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


def _serialised(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], compression: str | None = None
) -> pa.Buffer:
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_file(sink, schema, options=options) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return sink.getvalue()


def _parse(path: str, source: pa.NativeFile | pa.Buffer, columns: list[int] | None) -> pa.Table:
    try:
        options = pa.ipc.IpcReadOptions(included_fields=columns)
        table = pa.ipc.open_file(source, options=options).read_all()
        table.validate(full=True)
    except (OSError, ValueError, pa.ArrowException) as error:
        if isinstance(error, OSError) and not isinstance(source, pa.Buffer):
            # Arrow raises this for bad metadata too. Only a copy in memory tells the two apart.
            source.seek(0)
            return _parse(path, source.read_buffer(), columns)
        raise DamagedError(f"{path} is damaged ({error}).") from error
    return unpacked(table)

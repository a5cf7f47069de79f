"""Parquet files, and Arrow files and streams."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Mapping

import pyarrow as pa
from pyarrow import parquet

from raybatch import files
from raybatch.corpus import limits, streams
from raybatch.corpus.layout import Columns, CorpusFile, Layout

_PARQUET_MAGIC = b"PAR1"
_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_END = b"\xff\xff\xff\xff\x00\x00\x00\x00"


class ParquetReader:
    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        self._file = file
        with _open_seekable(file) as raw:
            self._schema = parquet.read_schema(raw)
        self.names = self._schema.names

    def type_of(self, name: str) -> pa.DataType:
        return self._schema.field(name).type

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        names = list(dict.fromkeys(picked.values()))
        with _open_seekable(self._file) as raw:
            # Without a buffer size a row group is read whole, and one may be the whole file.
            reader = parquet.ParquetFile(
                raw, buffer_size=4 << 20, pre_buffer=False, page_checksum_verification=True
            )
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                rows = _batch_rows(group.num_rows, group.total_byte_size)
                for batch in reader.iter_batches(rows, [index], names, use_threads=False):
                    yield {column: batch[name] for column, name in picked.items()}


class ArrowReader:
    def __init__(self, file: CorpusFile, layout: Layout) -> None:
        self._file = file
        with _open_seekable(file) as raw:
            self._schema, _ = _open_arrow(raw)
        self.names = self._schema.names

    def type_of(self, name: str) -> pa.DataType:
        return self._schema.field(name).type

    def batches(self, picked: Mapping[str, str], schema: pa.Schema) -> Iterator[Columns]:
        with _open_seekable(self._file) as raw:
            for batch in _open_arrow(raw)[1]:
                rows = _batch_rows(batch.num_rows, batch.nbytes)
                for start in range(0, batch.num_rows, rows):
                    part = batch.slice(start, rows)
                    yield {column: part[name] for column, name in picked.items()}


def _open_arrow(raw: pa.NativeFile) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Both of Arrow's formats go by the same extensions."""
    if _starts_with(raw, _ARROW_FILE_MAGIC):
        reader = pa.ipc.open_file(raw)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    # A stream that was cut between two batches would read as a shorter one.
    end = len(_ARROW_STREAM_END)
    if raw.size() < end or raw.read_at(end, raw.size() - end) != _ARROW_STREAM_END:
        raise EOFError("an Arrow stream's end marker is missing")
    raw.seek(0)
    stream = pa.ipc.open_stream(raw)
    return stream.schema, iter(stream)


def _batch_rows(rows: int, size: int) -> int:
    return max(1, min(limits.BATCH_ROWS, rows * limits.BATCH_BYTES // max(size, 1)))


def _starts_with(raw: pa.NativeFile, magic: bytes) -> bool:
    return raw.size() >= len(magic) and raw.read_at(len(magic), 0) == magic


@contextlib.contextmanager
def _open_seekable(file: CorpusFile) -> Iterator[pa.NativeFile]:
    """The footer is read first, so a file that was compressed whole is unpacked to disk."""
    _, compression = streams.suffixes(file.path)
    with files.open_file(file.path) as raw:
        # `a.parquet.gzip` often names the codec of the pages inside a plain Parquet file.
        if compression is None or _starts_with(raw, _PARQUET_MAGIC):
            yield raw
            return
    with streams.open_bytes(file) as packed, tempfile.TemporaryFile() as unpacked:
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        yield pa.PythonFile(unpacked, mode="r")

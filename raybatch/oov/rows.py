"""A corpus named on the command line, in batches or row by row."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from raybatch import files
from raybatch.corpus import Layout, find_files, inspect, read


def read_batches(path: str, layout: Layout, rows: int | None = None) -> pa.RecordBatchReader:
    found = find_files([files.absolute(path, ".")])
    schema = inspect(found, layout)
    return pa.RecordBatchReader.from_batches(schema, read(found, layout, schema, rows=rows))


def read_rows(path: str, layout: Layout, rows: int | None = None) -> Iterator[dict[str, Any]]:
    for batch in read_batches(path, layout, rows):
        yield from batch.to_pylist()

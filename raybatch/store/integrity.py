"""Whether the score files that an earlier run wrote are still as it wrote them."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from raybatch import files
from raybatch.errors import DamagedError
from raybatch.store.examples import EXAMPLES
from raybatch.store.groups import POINTS
from raybatch.store.output import Output
from raybatch.store.parts import EXAMPLES_CHECKSUM, POINTS_CHECKSUM
from raybatch.store.tables import read_checked


def damaged_parts(output: Output, paths: Sequence[str]) -> list[str]:
    """Those that cannot be read whole, or whose sidecars are damaged. Examples may be deleted."""
    return [path for path in paths if not _is_intact(output, path)]


def _is_intact(output: Output, path: str) -> bool:
    content = pa.BufferReader(files.read_bytes(path))  # apart, as Parquet's faults are OSErrors too
    try:
        file = pq.ParquetFile(content, page_checksum_verification=True)
        table = file.read(use_threads=False)
        table.validate(full=True)
    except (OSError, ValueError, pa.ArrowException):
        return False
    metadata = (table.schema.metadata or {}).items()
    checksums = {key: value.decode(errors="replace") for key, value in metadata}
    try:
        if files.exists(examples := EXAMPLES.path(output, path)):
            read_checked(examples, checksums.get(EXAMPLES_CHECKSUM))
        if checksum := checksums.get(POINTS_CHECKSUM):
            read_checked(POINTS.path(output, path), checksum)
    except (DamagedError, FileNotFoundError):
        return False
    return "error" in table.column_names and len(table) == file.metadata.num_rows

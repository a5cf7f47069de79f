"""Whether the score files that an earlier run wrote are still as it wrote them."""

from collections.abc import Sequence

from raybatch import files
from raybatch.errors import DamagedError
from raybatch.store.examples import EXAMPLES
from raybatch.store.groups import POINTS
from raybatch.store.output import Output
from raybatch.store.parts import EXAMPLES_CHECKSUM, POINTS_CHECKSUM, read_intact
from raybatch.store.tables import read_checked


def damaged_parts(output: Output, paths: Sequence[str]) -> list[str]:
    """Those that cannot be read whole, or whose sidecars are damaged. Examples may be deleted."""
    return [path for path in paths if not _is_intact(output, path)]


def _is_intact(output: Output, path: str) -> bool:
    if (table := read_intact(path)) is None:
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
    return True

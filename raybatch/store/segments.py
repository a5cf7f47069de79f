"""Stored results: for each pass fingerprint, a folder of Arrow files that never change.

A segment holds `key`, then the fields of the pass's result, for the rows that one shard computed.
It is named `sha256_<checksum>-<rows>.arrow`. One from before checksums has no such prefix.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa

from raybatch import files
from raybatch.errors import DamagedError
from raybatch.store.keys import KEY
from raybatch.store.tables import checksum_of, read_checked, read_table, serialised

FORMAT = 1
_NAME = re.compile(r"(sha256_(?P<checksum>\w+)|\w+)-(?P<rows>\d+)\.arrow")


@dataclass(frozen=True, slots=True)
class Segment:
    path: str
    rows: int
    size: int  # bytes
    is_fresh: bool = False  # written by this run
    checksum: str | None = None


def write_segment(folder: str, results: pa.Table) -> str:
    content = serialised(results.replace_schema_metadata({"format": str(FORMAT)}))
    path = files.join(folder, f"sha256_{checksum_of(content)}-{len(results)}.arrow")
    files.publish(path, content)
    return path


def read_segment(segment: Segment, *, keys_only: bool = False) -> pa.Table | None:
    """None if it is damaged. A damaged key matches no row, so keys alone need no checksum."""
    try:
        if keys_only:
            table = read_table(segment.path, first_column_only=True)
        else:
            table = read_checked(segment.path, segment.checksum)
    except DamagedError:
        return None
    has_keys = list(table.schema)[:1] == [pa.field("key", KEY)]
    return table if has_keys and len(table) == segment.rows else None


def list_segments(folder: str, fresh: Collection[str] = ()) -> list[Segment]:
    return [
        Segment(
            path := files.join(folder, entry.base_name),
            int(name["rows"]),
            entry.size,
            path in fresh,
            name["checksum"],
        )
        for entry in files.entries(folder)
        if (name := _NAME.fullmatch(entry.base_name))
    ]

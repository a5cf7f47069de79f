"""Stored results: for each pass fingerprint, a folder of Arrow files that never change.

A segment holds `key`, then the fields of the pass's result, for the rows that one shard computed.
It is named `<hash of its keys>-<rows>.arrow`, so a shard that is run twice leaves one segment.
"""

import hashlib
import re
from collections.abc import Collection
from dataclasses import dataclass

import pyarrow as pa

from raybatch import files
from raybatch.store.keys import as_numbers
from raybatch.store.tables import write_table

FORMAT = 1
_NAME = re.compile(r"\w+-(?P<rows>\d+)\.arrow")


@dataclass(frozen=True, slots=True)
class Segment:
    path: str
    rows: int
    size: int  # bytes
    is_fresh: bool  # written by this run


def write_segment(folder: str, results: pa.Table) -> str:
    name = hashlib.blake2b(as_numbers(results["key"]).tobytes(), digest_size=12).hexdigest()
    path = files.join(folder, f"{name}-{len(results)}.arrow")
    write_table(path, results.replace_schema_metadata({"format": str(FORMAT)}), durable=True)
    return path


def list_segments(folder: str, fresh: Collection[str] = ()) -> list[Segment]:
    return [
        Segment(
            path := files.join(folder, entry.base_name),
            int(name["rows"]),
            entry.size,
            path in fresh,
        )
        for entry in files.entries(folder)
        if (name := _NAME.fullmatch(entry.base_name))
    ]

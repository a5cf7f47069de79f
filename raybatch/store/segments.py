"""Stored results: for each pass fingerprint, a folder of Arrow files.

A segment holds the rows that one shard computed: `key`, then the fields of the pass's result.
"""

import hashlib
from dataclasses import dataclass

import pyarrow as pa

from raybatch import files
from raybatch.store.keys import as_numbers
from raybatch.store.tables import write_table

FORMAT = 1


@dataclass(frozen=True)
class Segment:
    path: str
    size: int  # bytes


def write_segment(folder: str, results: pa.Table) -> None:
    """Named by its keys, so a shard that is run twice leaves one segment."""
    name = hashlib.blake2b(as_numbers(results["key"]).tobytes(), digest_size=12).hexdigest()
    rewrite_segment(files.join(folder, f"{name}.arrow"), results)


def rewrite_segment(path: str, results: pa.Table) -> None:
    write_table(path, results.replace_schema_metadata({"format": str(FORMAT)}), durable=True)


def list_segments(folder: str) -> list[Segment]:
    return [
        Segment(files.join(folder, entry.base_name), entry.size)
        for entry in files.entries(folder)
        if entry.base_name.endswith(".arrow")
    ]

"""Merging the small segments that nightly runs store, so that a lookup opens few files."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files
from raybatch.store.lookup import Mapper, cuts
from raybatch.store.segments import Segment, list_segments, read_segment, write_segment

SMALL_BYTES = 1 << 20  # a larger segment is never rewritten for its size
MOST_SMALL = 16  # in a folder
MERGED_BYTES = 32 << 20


def merge_small_segments(folders: Iterable[str], run: Mapper) -> None:
    jobs = []
    for folder in folders:
        small = [segment for segment in list_segments(folder) if segment.size < SMALL_BYTES]
        if len(small) > MOST_SMALL:
            bounds = cuts([segment.size for segment in small], MERGED_BYTES)
            jobs += [(folder, small[a:b]) for a, b in pairwise(bounds)]
    for _ in run(_merge, jobs):
        pass


def _merge(job: tuple[str, Sequence[Segment]]) -> None:
    """The new file is whole before an old one goes, so a kill only leaves some rows twice."""
    folder, segments = job
    alike = defaultdict(list)  # releases differ in their types
    for segment in segments:
        if (table := read_segment(segment)) is not None:  # a run that needs it warns of the damage
            alike[table.schema.remove_metadata()].append((segment.path, table))
    for found in alike.values():
        rows = pa.concat_tables(table for _, table in found)
        is_first = pc.index_in(rows["key"], rows["key"]).to_numpy() == np.arange(len(rows))
        merged = write_segment(folder, rows.filter(is_first))
        for path, _ in found:
            if path != merged:
                files.remove(path)

"""Erasing rows from the store: from every pass, under every fingerprint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.pipeline.forget.scores import ScoreFile
from raybatch.pipeline.forget.traces import Traces
from raybatch.runners.class_profile import CLASS_PROFILE
from raybatch.runners.profile import PROFILE
from raybatch.scores.statistics import draw_lots
from raybatch.store.arrivals import identities
from raybatch.store.forgotten import Erasure, Hashes, among, names_below
from raybatch.store.keys import KEY
from raybatch.store.output import Output
from raybatch.store.segments import Segment, list_segments, read_segment, write_segment
from raybatch.store.tables import read_table, serialised

Profiles = dict[str, list[pa.Table]]  # the erased rows that have token ids, by folder of the store
_USED = "used"


def follow(output: Output, traces: Traces, score_files: Iterable[ScoreFile]) -> None:
    """The store has whole keys, which link a text to its rows with other messages or answers."""
    for _ in range(1 + bool(traces.request.ids)):  # an id first leads to one of those rows
        for _folder, segment in _segments(output):
            if table := read_segment(segment, keys_only=True):
                traces.hashes.add(table["key"].filter(traces.hashes.holds(table["key"])))
    _follow_tokens(output, traces.hashes, score_files)


def erase(erasure: Erasure, traces: Traces) -> Profiles:
    output, profiles = erasure.output, defaultdict(list)
    for folder, segment in _segments(output):
        keys = read_segment(segment, keys_only=True)
        if keys is not None and not traces.hashes.holds(keys["key"]).any():
            continue
        erasure.remove(segment.path)
        if (table := read_segment(segment)) is None:  # a run would delete it too
            erasure.found["store/", "damaged file"] += 1
            continue
        is_gone = traces.hashes.holds(table["key"])
        erasure.found["store/", "result"] += int(is_gone.sum())
        if "ids" in table.column_names:
            profiles[folder].append(table.filter(is_gone))
        if not (is_gone.all() or erasure.is_trial):
            write_segment(erasure.staged.path("store", folder), table.filter(~is_gone))
    for name in names_below(output.path("store", _USED)):
        if name.endswith(".arrow"):
            table = read_table(path := output.path("store", _USED, name))
            if (is_gone := traces.hashes.holds(table["key"])).any():
                erasure.found["store/", "key"] += int(is_gone.sum())
                # A null takes its place, as `dates.json` has each file's number of rows.
                kept = table.take(pa.array(np.arange(len(table)), mask=is_gone))
                files.publish(erasure.aside(path), serialised(kept))
    return profiles


def _follow_tokens(output: Output, hashes: Hashes, score_files: Iterable[ScoreFile]) -> None:
    """To the same tokens in any order: a row that was permuted by a seed that no file names now.

    A row that a dataset has unpermuted is another row, and stays.
    """
    profiles = [
        s for name, s in _segments(output) if name.startswith((f"{PROFILE}-", f"{CLASS_PROFILE}-"))
    ]
    bags: set[int] = set()
    for keys, own in _bags(profiles):
        bags.update(own[hashes.holds(keys)].tolist())
    others: dict[int, bytes] = {}  # keys, by what `arrivals/` knows them by
    for keys, own in _bags(profiles if bags else []):
        keys = keys.filter(among(own, bags) & ~hashes.holds(keys))
        others |= zip(
            identities(pa.table({"key": keys}), []).tolist(), keys.to_pylist(), strict=True
        )
    for file in score_files if others else ():
        if not file.permutes and (held := file.identities(file.read(["error"]))):
            for content in set(held.contents[among(held.contents, set(others))].tolist()):
                del others[content]
    hashes.add(pa.array(others.values(), KEY))


def _bags(segments: list[Segment]) -> Iterator[tuple[pa.ChunkedArray, np.ndarray]]:
    """The keys of the rows that were not cut, and a hash of their tokens that no order changes."""
    for segment in segments:
        if (table := read_segment(segment)) is not None:
            table = table.select(["key", "ids"]).filter(~table["truncated"].to_numpy())
            rows = table["ids"].to_pylist()
            tokens = np.frombuffer(b"".join(rows), "<i4").astype(np.uint64)
            starts = np.cumsum([0, *(len(row) // 4 for row in rows)])[:-1]
            yield table["key"], np.add.reduceat(draw_lots(tokens, 0), starts)


def _segments(output: Output) -> Iterator[tuple[str, Segment]]:
    for folder in output.result_names():
        yield from ((folder, segment) for segment in list_segments(output.path("store", folder)))

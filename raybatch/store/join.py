"""The tasks of the join that `lookup` directs. Each takes one job, and holds a bounded share."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files
from raybatch.passes import IntArray, Pass
from raybatch.store.keys import KEY, as_numbers
from raybatch.store.segments import Segment, read_segment, write_segment
from raybatch.store.tables import Partition, Scattered, gather, scatter

Group = tuple[int, Sequence[Segment], Sequence[Partition]]  # first number, segments, their hits
Damaged = list[Segment]


def list_keys(
    folder: str, buckets: int, job: tuple[int, Sequence[Segment]]
) -> tuple[Scattered, Damaged]:
    """The keys of some shards or segments, each with its file's number, by key."""
    first, segments = job
    tables = [read_segment(segment, keys_only=True) for segment in segments]
    damaged = [segment for segment, table in zip(segments, tables, strict=True) if table is None]
    counts = [len(table or ()) for table in tables]
    chunks = [chunk for table in tables if table for chunk in table["key"].chunks]
    numbers = np.repeat(np.arange(first, first + len(tables)), counts)
    keys = pa.table({"key": pa.chunked_array(chunks, KEY), "file": numbers}).drop_null()
    return scatter(files.join(folder, str(first)), keys, as_numbers(keys["key"]) % buckets), damaged


def match(
    folder: str,
    needs: Mapping[Pass, np.ndarray],  # [requests], whether each needs the pass
    group_starts: Mapping[Pass, IntArray],
    request_starts: IntArray,
    job: tuple[int, Sequence[Partition], Mapping[Pass, Sequence[Partition]]],
) -> tuple[IntArray, dict[Pass, Scattered], Scattered]:
    """One bucket of keys: each request's complete rows, the hits by group, the misses by run."""
    bucket, wanted_partitions, stored_partitions = job
    wanted = gather(wanted_partitions).rename_columns(["key", "request"])
    request = wanted["request"].to_numpy()
    lacks, scattered = {}, {}
    for name, needed in needs.items():
        found = np.zeros(len(wanted), bool)
        if stored_partitions[name]:
            stored = gather(stored_partitions[name]).rename_columns(["key", "segment"])
            position = pc.index_in(wanted["key"], stored["key"])
            found = needed[request] & position.is_valid().to_numpy()
            hits = stored.take(position.filter(found)).append_column("request", [request[found]])
            groups = _run_of(group_starts[name], hits["segment"])
            scattered[name] = scatter(files.join(folder, f"{name}-{bucket}"), hits, groups)
        lacks[name.name] = needed[request] & ~found
    lacking = np.any(list(lacks.values()), axis=0)
    missing = _once_each(wanted.filter(lacking), {n: lack[lacking] for n, lack in lacks.items()})
    runs = _run_of(request_starts, missing["request"])
    misses = scatter(files.join(folder, f"missing-{bucket}"), missing, runs)
    return np.bincount(request[~lacking], minlength=len(needed)), scattered, misses


def _once_each(wanted: pa.Table, lacks: Mapping[str, np.ndarray]) -> pa.Table:
    """Each key with its first `request`, whether it is `shared` with others, and what any lacks."""
    first = pc.index_in(wanted["key"], wanted["key"]).to_numpy()  # the rows come by request
    request = wanted["request"].to_numpy()
    flags = {"shared": request != request[first], **lacks}
    merged = {name: np.bincount(first, flag, len(first)) > 0 for name, flag in flags.items()}
    once = pa.table({"key": wanted["key"], "request": request, **merged})
    return once.filter(first == np.arange(len(first)))


def fetch(folder: str, request_starts: IntArray, group: Group) -> tuple[Scattered, Damaged]:
    """The results that were hit in one group of segments, by run of requests."""
    tables, damaged = _hit_rows(group, ["request", "key"])
    found = pa.concat_tables(tables) if tables else pa.table({"request": np.empty(0, int)})
    runs = _run_of(request_starts, found["request"])
    return scatter(files.join(folder, str(group[0])), found, runs), damaged


def deliver(folder: str, job: tuple[int, Sequence[Partition]]) -> Scattered:
    """The results for one run of requests, by request."""
    run, partitions = job
    found = gather(partitions)
    return scatter(
        files.join(folder, str(run)), found.drop_columns("request"), found["request"].to_numpy()
    )


def compact(folder: str, group: Group) -> Damaged:
    """Replace a group of segments by one that holds only the rows that were hit."""
    _, segments, hits = group
    tables, damaged = _hit_rows(group, ["key"]) if hits else ([], [])
    if [sum(map(len, tables))] == [s.rows for s in segments] and segments[0].checksum:
        return []
    kept = write_segment(folder, pa.concat_tables(tables)) if tables else None
    for segment in segments:
        if segment.path != kept:
            files.remove(segment.path)
    return damaged


def trim(folder: str, group: Group) -> Damaged:
    """Take the rows that were not hit out of each segment of a group."""
    first, segments, partitions = group
    hits = gather(partitions).group_by(["segment", "key"]).aggregate([]) if partitions else None
    damaged = []
    for number, segment in enumerate(segments, first):
        keys = hits.filter(pc.field("segment") == number)["key"] if hits else ()
        if len(keys) == segment.rows:
            continue
        if len(keys) and (stored := read_segment(segment)):
            write_segment(folder, stored.take(pc.index_in(keys, stored["key"])))
        elif len(keys):
            damaged.append(segment)
        files.remove(segment.path)
    return damaged


def _hit_rows(group: Group, distinct_by: list[str]) -> tuple[list[pa.Table], Damaged]:
    first, segments, partitions = group
    hits = gather(partitions).group_by(["segment", *distinct_by]).aggregate([]).sort_by("segment")
    tables, damaged = [], []
    spans = np.unique(hits["segment"], return_index=True, return_counts=True)
    for number, start, count in zip(*spans, strict=True):
        own, segment = hits.slice(start, count), segments[number - first]
        if (stored := read_segment(segment)) is None:
            damaged.append(segment)
            continue
        rows = stored.take(pc.index_in(own["key"], stored["key"]))
        if "request" in distinct_by:
            fresh = pa.repeat(segment.is_fresh, len(rows))
            rows = rows.append_column("fresh", fresh).append_column("request", own["request"])
        tables.append(rows)
    return tables, damaged


def _run_of(starts: IntArray, numbers: pa.ChunkedArray) -> IntArray:
    return np.searchsorted(starts, numbers.to_numpy(), "right") - 1

"""Finding the stored results of many shards at once: a hash join, run as tasks.

The rows of a reshuffled shard may lie in as many segments as it has rows, so shards that searched
for themselves would take quadratic time. Instead each step below deals its rows into the buckets
of the next, every task holds a bounded share, and a segment is read once:

    shards' keys ───┐
                    ├─ by key ─→ match ─ by segment ─→ fetch ─ by shard ─→ deliver
    segments' keys ─┘
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files
from raybatch.passes import IntArray, Pass
from raybatch.store.keys import as_numbers
from raybatch.store.segments import Segment, list_segments, rewrite_segment
from raybatch.store.tables import gather, read_table, scatter

# `map`, or something that spreads the calls over a cluster.
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

KEYS_A_TASK = 500_000
BYTES_A_TASK = 128 << 20


@dataclass(frozen=True)
class Request:
    """A shard, whose first column is its rows' keys, and the passes that it needs."""

    path: str
    rows: int
    passes: frozenset[Pass]


@dataclass(frozen=True)
class Parcel:
    """Where one shard's stored results for one pass have been put."""

    path: str
    bucket: int

    def open(self) -> pa.Table:
        return gather([self.path], self.bucket)


class Lookup:
    """The join between `requests` and the segments in `folders`. Creating it matches the keys."""

    def __init__(
        self, requests: Sequence[Request], folders: Mapping[Pass, str], scratch: str, run: Mapper
    ) -> None:
        self._requests, self._scratch, self._run = requests, scratch, run
        self._groups: dict[Pass, list[list[Segment]]] = {}
        for name in {name for request in requests for name in request.passes}:
            segments = list_segments(folders[name])
            runs = _runs([segment.size for segment in segments], BYTES_A_TASK)
            self._groups[name] = [segments[run.start : run.stop] for run in runs]
        self._stored_rows: dict[Pass, int] = {}
        self._matches: list[str] = []
        # For each request, the rows that have every result stored.
        self.complete: IntArray = np.zeros(len(requests), np.int64)
        if any(self._groups.values()):
            self._match()

    def deliver(self) -> list[dict[Pass, Parcel]]:
        """Bring each request's stored results together."""
        parcels: list[dict[Pass, Parcel]] = [{} for _ in self._requests]
        for name, groups in self._groups.items():
            if not groups:
                continue
            size = sum(segment.size for group in groups for segment in group)
            rows_a_task = BYTES_A_TASK * self._stored_rows[name] // size
            runs = _runs([request.rows for request in self._requests], rows_a_task)
            fetch = partial(_fetch, self._hits(name), [run.start for run in runs])
            jobs = [(g, group, self._path(name, "found", g)) for g, group in enumerate(groups)]
            found = [path for path in self._run(fetch, jobs) if path]
            if not found:
                continue
            targets = [(b, run, self._path(name, "parcels", b)) for b, run in enumerate(runs)]
            for run, path in zip(runs, self._run(partial(_deliver, found), targets), strict=True):
                for number in run:
                    parcels[number][name] = Parcel(path, number - run.start)
        return parcels

    def prune(self) -> None:
        """Delete every stored row that no request matched, and every second copy."""
        for name, groups in self._groups.items():
            list(self._run(partial(_prune, self._hits(name)), enumerate(groups)))

    def _match(self) -> None:
        sizes = [request.rows for request in self._requests]
        # With a bucket for each group of segments, a bucket's keys are smaller than one group.
        buckets = max(math.ceil(sum(sizes) / KEYS_A_TASK), *map(len, self._groups.values()))
        jobs = [
            (run.start, self._requests[run.start : run.stop], self._path("wanted", run.start))
            for run in _runs(sizes, KEYS_A_TASK)
        ]
        wanted = list(self._run(partial(_list_wanted, buckets), jobs))
        listed = {}
        for name, groups in self._groups.items():
            listed[name] = [self._path(name, "stored", g) for g in range(len(groups))]
            listings = zip(range(len(groups)), groups, listed[name], strict=True)
            self._stored_rows[name] = sum(self._run(partial(_list_stored, buckets), listings))
        needs = {name: np.array([name in r.passes for r in self._requests]) for name in listed}
        self._matches = [self._path("hits", bucket) for bucket in range(buckets)]
        match = partial(_match, wanted, listed, needs, len(sizes))
        self.complete = sum(self._run(match, enumerate(self._matches)), self.complete)

    def _hits(self, name: Pass) -> list[str]:
        return [files.join(folder, name) for folder in self._matches]

    def _path(self, *words: object) -> str:
        return files.join(self._scratch, "-".join(map(str, words)))


def _runs(sizes: Sequence[int], limit: int) -> list[range]:
    """Consecutive positions, cut wherever their sizes add up to `limit`."""
    runs, start, total = [], 0, 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= limit or stop == len(sizes):
            runs.append(range(start, stop))
            start, total = stop, 0
    return runs


def _numbered_keys(paths: Iterable[str], column: str, start: int) -> pa.Table:
    tables = [read_table(path, first_column_only=True).replace_schema_metadata() for path in paths]
    numbers = np.repeat(np.arange(start, start + len(tables)), [len(table) for table in tables])
    return pa.concat_tables(tables).append_column(column, pa.array(numbers)).drop_null()


def _scatter_by_key(path: str, table: pa.Table, buckets: int) -> None:
    scatter(path, table, (as_numbers(table["key"]) % buckets).astype(np.int64), buckets)


def _list_wanted(buckets: int, job: tuple[int, Sequence[Request], str]) -> str:
    start, requests, target = job
    _scatter_by_key(target, _numbered_keys((r.path for r in requests), "request", start), buckets)
    return target


def _list_stored(buckets: int, job: tuple[int, Sequence[Segment], str]) -> int:
    group, segments, target = job
    keys = _numbered_keys((segment.path for segment in segments), "segment", 0)
    _scatter_by_key(
        target, keys.append_column("group", pa.array(np.full(len(keys), group))), buckets
    )
    return len(keys)


def _match(
    wanted_paths: Sequence[str],
    stored_paths: Mapping[Pass, Sequence[str]],
    needs: Mapping[Pass, np.ndarray],
    requests: int,
    job: tuple[int, str],
) -> IntArray:
    bucket, folder = job
    wanted = gather(wanted_paths, bucket)
    request = wanted["request"].to_numpy()
    lacking = np.zeros(len(wanted), bool)
    for name, paths in stored_paths.items():
        found = np.zeros(len(wanted), bool)
        if paths:
            stored = gather(paths, bucket)
            position = pc.index_in(wanted["key"], stored["key"])
            found = needs[name][request] & position.is_valid().to_numpy()
            hits = stored.take(position.filter(found))
            hits = hits.append_column("request", pa.array(request[found]))
            scatter(files.join(folder, name), hits, hits["group"].to_numpy(), len(paths))
        lacking |= needs[name][request] & ~found
    return np.bincount(request[~lacking], minlength=requests)


def _hits_by_segment(paths: Sequence[str], group: int) -> dict[int, pa.Table]:
    # A text that a shard repeats is delivered to it once.
    hits = gather(paths, group).group_by(["segment", "request", "key"]).aggregate([])
    hits = hits.sort_by("segment")
    numbers, starts, counts = np.unique(hits["segment"], return_index=True, return_counts=True)
    return {int(n): hits.slice(s, c) for n, s, c in zip(numbers, starts, counts, strict=True)}


def _fetch(
    hit_paths: Sequence[str], starts: Sequence[int], job: tuple[int, Sequence[Segment], str]
) -> str | None:
    group, segments, target = job
    tables = []
    for number, hits in _hits_by_segment(hit_paths, group).items():
        stored = read_table(segments[number].path)
        rows = stored.take(pc.index_in(hits["key"], stored["key"]))
        tables.append(rows.append_column("request", hits["request"]))
    if not tables:
        return None
    found = pa.concat_tables(tables)
    scatter(target, found, np.searchsorted(starts, found["request"], "right") - 1, len(starts))
    return target


def _deliver(found_paths: Sequence[str], job: tuple[int, range, str]) -> str:
    bucket, run, target = job
    found = gather(found_paths, bucket)
    scatter(
        target, found.drop_columns("request"), found["request"].to_numpy() - run.start, len(run)
    )
    return target


def _prune(hit_paths: Sequence[str], job: tuple[int, Sequence[Segment]]) -> None:
    group, segments = job
    hits = _hits_by_segment(hit_paths, group)
    for number, segment in enumerate(segments):
        if number not in hits:
            files.remove(segment.path)
            continue
        stored = read_table(segment.path)
        live = stored.filter(pc.is_in(stored["key"], hits[number]["key"]))
        if len(live) < len(stored):
            rewrite_segment(segment.path, live)

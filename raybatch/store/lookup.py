"""Finding the stored results of many shards at once: a hash join, run as tasks.

The rows of a reshuffled shard may lie in as many segments as it has rows, so shards that searched
for themselves would take quadratic time. Instead each step below deals its rows into the buckets
of the next, and a segment's results are read once at most:

    shards' keys ───┐
                    ├─ by key ─→ match ─ by segment ─→ fetch ─ by shard ─→ deliver
    segments' keys ─┘

Arrow's own join refuses list columns. Joining the keys alone, or DuckDB, is 2 to 4 times as fast,
but in one process whose memory grows with the store; these tasks are bounded, and spread out.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from raybatch import files
from raybatch.errors import RunError
from raybatch.passes import IntArray, Pass
from raybatch.store import join
from raybatch.store.segments import Segment, list_segments
from raybatch.store.tables import Partition, Scattered, by_bucket

# `map`, or something that spreads the calls over a cluster.
Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

KEYS_A_TASK = 2_000_000
BYTES_A_TASK = 128 << 20


@dataclass(frozen=True, slots=True)
class Request:
    """A shard, whose first column is its rows' keys, and the passes that it needs."""

    path: str
    rows: int
    passes: frozenset[Pass]


class Lookup:
    """The join between `requests` and the segments in `folders`. Creating it matches the keys.

    `fresh` are the paths of the segments that this run wrote. A preview may also count on
    `planned` ones, by folder, which hold only keys.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        folders: Mapping[Pass, str],
        scratch: str,
        run: Mapper,
        fresh: Collection[str] = (),
        planned: Mapping[str, list[Segment]] | None = None,
    ) -> None:
        self._requests, self._folders, self._scratch, self._run = requests, folders, scratch, run
        passes = {name for request in requests for name in request.passes}
        self._segments = {
            name: list_segments(folders[name], fresh) + (planned or {}).get(folders[name], [])
            for name in passes
        }
        self.damaged: join.Damaged = []  # the segments whose results had to be left out
        self._group_starts = {
            name: cuts([segment.size for segment in segments], BYTES_A_TASK)
            for name, segments in self._segments.items()
        }
        self._hits: dict[Pass, list[Scattered]] = {name: [] for name in passes}
        # For each request, the rows that have every result stored.
        self.complete: IntArray = np.zeros(len(requests), np.int64)
        self.request_starts = cuts([request.rows for request in requests], KEYS_A_TASK)
        self._misses: list[Scattered] = []
        if passes:
            self._match()

    def missing(self) -> Iterator[tuple[int, list[Partition]]]:
        """By run of requests, the keys that lack a result: each once, with its first request."""
        return by_bucket(self._misses)

    def deliver(self) -> list[dict[Pass, Partition]]:
        """Bring each request's stored results together."""
        delivered: list[dict[Pass, Partition]] = [{} for _ in self._requests]
        for name, segments in self._segments.items():
            if not segments:
                continue
            row_bytes = sum(s.size for s in segments) / sum(s.rows for s in segments)
            starts = cuts([request.rows * row_bytes for request in self._requests], BYTES_A_TASK)
            fetch = partial(join.fetch, self._folder(f"found-{name}"), starts)
            groups = (self._group(name, *hit) for hit in by_bucket(self._hits[name]))
            found = self._intact(self._run(fetch, groups))
            partitions = self._run(partial(join.deliver, self._folder(str(name))), by_bucket(found))
            for request, [partition] in by_bucket(partitions):
                delivered[request][name] = partition
        return delivered

    def prune(self) -> None:
        """Keep one copy of each stored row that a request matched, in few and large segments."""
        self._rewrite(join.compact)

    def drop_unmatched(self) -> None:
        """As `prune`, but a segment whose rows were all matched is neither read nor written."""
        self._rewrite(join.trim)

    def _rewrite(self, task: Callable[[str, join.Group], join.Damaged]) -> None:
        for name, starts in self._group_starts.items():
            hits = dict(by_bucket(self._hits[name]))
            groups = (self._group(name, g, hits.get(g, [])) for g in range(len(starts) - 1))
            for damaged in self._run(partial(task, self._folders[name]), groups):
                self.damaged += damaged

    def _match(self) -> None:
        shards = [Segment(request.path, request.rows, 0) for request in self._requests]
        sides = [shards, *self._segments.values()]
        buckets = 1 + max(sum(file.rows for file in side) for side in sides) // KEYS_A_TASK
        wanted = self._list_keys("wanted", shards, buckets)
        for shard in self.damaged:
            raise RunError(f"{shard.path} was damaged during the run. Check the disk.")
        stored = {n: self._list_keys(f"stored-{n}", s, buckets) for n, s in self._segments.items()}
        needs = {name: np.array([name in r.passes for r in self._requests]) for name in stored}
        jobs = ((b, wanted[b], {name: stored[name].get(b, []) for name in stored}) for b in wanted)
        match = partial(
            join.match, self._folder("hits"), needs, self._group_starts, self.request_starts
        )
        for complete, hits, misses in self._run(match, jobs):
            self.complete += complete
            self._misses.append(misses)
            for name, scattered in hits.items():
                self._hits[name].append(scattered)

    def _list_keys(
        self, label: str, side: Sequence[Segment], buckets: int
    ) -> dict[int, list[Partition]]:
        runs = pairwise(cuts([file.rows for file in side], KEYS_A_TASK).tolist())
        jobs = ((start, side[start:stop]) for start, stop in runs)
        listed = self._run(partial(join.list_keys, self._folder(label), buckets), jobs)
        return dict(by_bucket(self._intact(listed)))

    def _intact(self, results: Iterable[tuple[Scattered, join.Damaged]]) -> Iterator[Scattered]:
        for scattered, damaged in results:
            self.damaged += damaged
            yield scattered

    def _group(self, name: Pass, number: int, hits: list[Partition]) -> join.Group:
        start, stop = self._group_starts[name][number : number + 2].tolist()
        return start, self._segments[name][start:stop], hits

    def _folder(self, label: str) -> str:
        return files.join(self._scratch, label)


def cuts(sizes: Sequence[float], limit: int) -> IntArray:
    """The bounds of runs of consecutive positions whose sizes add up to about `limit`."""
    bounds, total = [0], 0.0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= limit or stop == len(sizes):
            bounds.append(stop)
            total = 0
    return np.array(bounds)

"""Tonight's rows: those that the last finished run's corpus did not hold.

It is a difference of multisets: of the copies of a row, as many as were held before are old, and
the later ones are new. Only the shards that the two runs do not share take part, dealt into buckets
so that no task's memory grows with the corpus.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.pipeline.night import Night
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.shard import WorkPlan
from raybatch.pipeline.sources import Shard
from raybatch.store.arrivals import (
    ALL,
    FOLDER,
    Arrivals,
    file_name,
    packed,
    read_arrivals,
    read_identities,
)
from raybatch.store.lookup import KEYS_A_TASK, Mapper
from raybatch.store.output import Output, now
from raybatch.store.tables import Partition, Scattered, by_bucket, gather, scatter

log = logging.getLogger("raybatch")

SAME_NIGHT = timedelta(hours=12)
EARLIER = -1  # in place of the position of a shard of this run


def find_arrivals(
    plan: Plan, work: WorkPlan, output: Output, scratch: str, run: Mapper
) -> tuple[dict[str, Arrivals], set[str]]:
    """Each dataset's, and the names of those for which no file has arrived.

    An unchanged dataset keeps its new rows until the next night. Until then it is no outage if the
    run is a second try: for a named date, after a failure, or with another job or detector.
    """
    earlier, found, idle = read_arrivals(output), {}, set()
    settings, today, night = files.digest(plan.job.as_json(), work.identity), now(), plan.night
    for name, sources in plan.datasets.items():
        shards, told_by = work.shards(*sources), sources[0].told_by if sources else []
        numbers, last = [shard.identities for shard in shards], earlier.get(name)
        first = Arrivals(told_by, numbers, [ALL] * len(shards), None, today, settings)
        if not last:
            found[name] = first
            if plan.earlier.get("state") == "done" and plan.job.watches_new_rows:
                log.warning("No earlier run recorded the rows of %s, so all count as new.", name)
            continue
        last = last.latest or last
        is_same_night = _is_same_night(night, last, today)
        if night.is_named and night.date < last.night:  # a backfill: its night before is not known
            found[name] = replace(first, latest=last)
        elif last.shards == numbers and not is_same_night:
            masks = list[str | None]([None] * len(shards))
            found[name] = replace(
                last, settings=settings, masks=masks, since=last.seen, before=last.compared
            )
            idle.add(name)
        elif last.shards == numbers:
            found[name] = replace(last, settings=settings)
            is_rerun = last.settings == settings and plan.earlier.get("state") == "done"
            if last.before == last.shards or (is_rerun and not night.is_named):
                idle.add(name)
        else:
            is_retry = night.is_named and is_same_night and last.date
            before, since = (last.before, last.since) if is_retry else (last.compared, last.seen)
            folders = output.path(FOLDER), files.join(scratch, FOLDER, name)
            by_content = last.told_by != told_by
            masks = absent_rows(shards, before or (), *folders, run, by_content=by_content)
            kept = None if work.readable_rows(*sources) else before
            found[name] = replace(
                first, masks=masks, since=since, last_readable=kept, before=before
            )
    return {name: replace(own, date=night.date) for name, own in found.items()}, idle


def _is_same_night(night: Night, last: Arrivals, today: str) -> bool:
    """By date. A run that names none may also be the retry of one shortly before midnight."""
    if night.is_named:
        return night.date == last.night
    waited = datetime.fromisoformat(today) - datetime.fromisoformat(last.seen)
    return last.night == today[:10] or (last.seen[:10] <= last.night and waited <= SAME_NIGHT)


def absent_rows(
    shards: Sequence[Shard],
    others: Sequence[int],
    folder: str,
    scratch: str,
    run: Mapper,
    *,
    by_content: bool = False,
) -> list[str | None]:
    """For each shard, the mask of its rows that the shards with those numbers do not hold."""
    left, masks = Counter(others), list[str | None]()
    for shard in shards:
        masks.append(None if left[shard.identities] else ALL)
        left[shard.identities] -= bool(left[shard.identities])
    changed = [(place, shards[place].identities) for place, mask in enumerate(masks) if mask]
    if not (changed and left.total()):
        return masks

    both = [*((EARLIER, number) for number in left.elements()), *changed]
    step = max(1, KEYS_A_TASK // max(1, *(shard.rows for shard in shards)))
    tasks = [(start, both[start : start + step]) for start in range(0, len(both), step)]
    dealt = []
    for scattered, damaged in run(partial(_deal, folder, scratch, len(tasks), by_content), tasks):
        dealt.append(scattered)
        for path in (files.join(folder, file_name(number)) for number in damaged):
            log.warning("%s is missing or damaged, so some old rows may count as new.", path)
            files.remove(path)
    old = by_bucket(run(partial(_old_rows, scratch, step), by_bucket(dealt)))
    for _, partitions in old:
        rows = gather(partitions).sort_by("shard")
        places, starts = np.unique(rows["shard"], return_index=True)
        for place, own in zip(places, np.split(rows["row"].to_numpy(), starts[1:]), strict=True):
            masks[place] = packed(np.bincount(own, minlength=shards[place].rows) == 0)
    return masks


def _deal(
    folder: str,
    scratch: str,
    buckets: int,
    by_content: bool,
    task: tuple[int, Sequence[tuple[int, int]]],
) -> tuple[Scattered, list[int]]:
    """Some shards' rows by identity, and the numbers of the files that cannot be read."""
    name, shards = task
    read = [
        (place, read_identities(folder, number, by_content=by_content)) for place, number in shards
    ]
    damaged = [number for (_, number), (_, own) in zip(shards, read, strict=True) if own is None]
    found = [np.empty(0, np.uint64) if own is None else own for _, own in read]
    identity, sizes = np.concatenate(found), list(map(len, found))
    columns = {"identity": identity, "shard": np.repeat([place for place, _ in shards], sizes)}
    rows = pa.table(columns | {"row": np.concatenate([np.arange(size) for size in sizes])})
    return scatter(files.join(scratch, f"rows-{name}"), rows, identity % buckets), damaged


def _old_rows(scratch: str, step: int, task: tuple[int, Sequence[Partition]]) -> Scattered:
    """This run's rows of one bucket that the earlier run held, by run of `step` shards."""
    bucket, partitions = task
    rows = gather(partitions).sort_by(
        [(name, "ascending") for name in ("identity", "shard", "row")]
    )
    _, firsts, copy_of = np.unique(rows["identity"], return_index=True, return_inverse=True)
    is_earlier = rows["shard"].to_numpy() == EARLIER
    held = np.bincount(copy_of, is_earlier)[copy_of]  # those come first among a row's copies
    old = rows.filter(~is_earlier & (np.arange(len(rows)) - firsts[copy_of] < 2 * held))
    return scatter(files.join(scratch, f"old-{bucket}"), old, old["shard"].to_numpy() // step)

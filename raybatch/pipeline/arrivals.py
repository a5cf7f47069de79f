"""Matching the shards that a run has read with the rows that a dataset had.

An old row keeps its `first_seen`. A stored row that no shard has any more has left, and its file
gets a `last_seen`. Shards whose scores are current take no part. A row's `time` tells it from
another with the same text, and so does its `id`, unless the ids start again in each file. With
neither, a row is old only if its file continues an earlier one.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from raybatch import files
from raybatch.pipeline.context import Run
from raybatch.pipeline.continuation import (
    continuing_rows,
    knows_files,
    restored_files,
    with_restarted_ids,
)
from raybatch.pipeline.expiry import drop_scores, mark_as_left
from raybatch.pipeline.night import night_if_changed, night_if_unchanged
from raybatch.pipeline.pairing import pair_rows
from raybatch.pipeline.work import WorkPlan
from raybatch.store.arrivals import Arrivals
from raybatch.store.data_files import DataFile
from raybatch.store.editing import delete_rows
from raybatch.store.output import now
from raybatch.store.shuffle import Partition
from raybatch.store.tables import ROWS

log = logging.getLogger("raybatch")


@dataclass(frozen=True)
class Matched:
    arrivals: Arrivals
    first_seen: Mapping[str, Partition]  # by a shard's path: its old rows, and what they inherit


def match_rows(run: Run, work: WorkPlan, name: str, previous: Arrivals | None) -> Matched:
    """Choose the dataset's night and find its old rows. Only its finished files stay current."""
    plan, sources = run.plan, run.plan.datasets[name]
    tonight, is_done = _first_night(run, work, name), plan.earlier.get("state") == "done"
    if last := previous and (previous.latest or previous):
        tonight = night_if_changed(plan.night, tonight, last)
    elif is_done and plan.job.watches_new_rows:
        log.warning("No earlier run recorded the rows of %s, so all count as new.", name)

    shards = [DataFile(t.path, t.rows, facts=t.facts) for t in work.of(f"datasets.{name}")]
    finished = work.finished_files(*sources)
    outdated = [file for file in run.catalog.current(ROWS, name) if file not in finished]
    if not previous:  # nothing says which rows these were, so they cannot be told from tonight's
        run.catalog.remove(ROWS, outdated)
    held_by = previous
    if previous and previous.night == tonight.night:  # what a second try drops is not this night's
        held_by = replace(previous, night=next(iter(tonight.compared[1:]), ""))
    left = mark_as_left(run, outdated, held_by) if previous else []
    _drop_earlier_tries(run, name, will_fail=tonight.is_blank and _rows(shards) > 0)
    known, older = _earlier_files(run, name, left, tonight.compared)
    told_by = [column for column in tonight.told_by if not previous or column in previous.told_by]
    backfill = previous.night if previous and previous.latest else None
    first_seen, copied = _pair(run, name, shards, known, older, told_by, backfill)
    moved = {file: rows for file, rows in copied.items() if not _date(run, file)}
    delete_rows(run.catalog, ROWS, moved, run.executor.map)

    if last and not tonight.latest and _rows(first_seen.values()) == _rows(shards):  # none is new
        has_lost_rows = _rows(copied[file] for file in left if file in copied) < _rows(left)
        has_new_empty_file = sum(not f.rows for f in shards) > sum(not f.rows for f in outdated)
        is_unchanged = _rows(shards) == _rows(left) and not (has_lost_rows or has_new_empty_file)
        if is_unchanged or (last.is_unchanged and tonight.night == last.night):
            tonight = night_if_unchanged(plan.night, tonight, last, is_done)
    return Matched(tonight, first_seen)


def _pair(
    run: Run,
    name: str,
    shards: Sequence[DataFile],
    known: list[DataFile],
    older: list[DataFile],
    told_by: Sequence[str],
    backfill: str | None,
) -> tuple[dict[str, Partition], dict[DataFile, Partition]]:
    """`pair_rows`, less the pairs that only share a common text."""
    scratch, mapper = partial(files.join, run.scratch, "arrivals", name), run.executor.map
    if not told_by and knows_files(shards):
        run.catalog.remove(ROWS, restored_files(shards, older))
        read = continuing_rows(shards, known, scratch("files"), mapper)
        return pair_rows(shards, known, [], [], backfill, scratch("rows"), mapper, read)
    told_by = told_by or ["id"]
    first_seen, copied = pair_rows(shards, known, older, told_by, backfill, scratch("rows"), mapper)
    if told_by == ["id"] and (others := with_restarted_ids(shards, copied, scratch("ids"), mapper)):
        known, older = ([file for file in side if file not in others] for side in (known, older))
        return pair_rows(shards, known, older, told_by, backfill, scratch("again"), mapper)
    return first_seen, copied


def _first_night(run: Run, work: WorkPlan, name: str) -> Arrivals:
    sources = run.plan.datasets[name]
    return Arrivals(
        night=run.lease.run,
        date=run.plan.night.date,
        told_by=sources[0].told_by if sources else [],
        settings=files.digest(run.plan.job.as_json(), work.identity),
        seen=now(),
        seen_date=run.plan.night.date,
        since=None,
        compared=[],
        is_blank=not work.readable_rows(*sources),
    )


def _drop_earlier_tries(run: Run, name: str, *, will_fail: bool) -> None:
    """Drop the rows of tonight's date. A try with no readable row replaces only its like."""
    tries = (f for f in run.catalog.retained(ROWS, name) if _date(run, f) == run.plan.night.date)
    drop_scores(run, [f for f in tries if not will_fail or f.facts.get("unreadable") == f.rows])


def _earlier_files(
    run: Run, name: str, left: Sequence[DataFile], nights: Sequence[str]
) -> tuple[list[DataFile], list[DataFile]]:
    """The files of rows that have left, as the `known` and the `older` ones of `pair_rows`."""
    known, older, just_left = list[DataFile](), list[DataFile](), set(left)
    for file in dict.fromkeys(
        [*_in_place(run, name, left), *left, *reversed(run.catalog.retained(ROWS, name))]
    ):
        date, is_compared = _date(run, file), file.facts.get("night") in nights
        if not date:
            (known if is_compared or file in just_left else older).append(file)
        elif is_compared and date != run.plan.night.date:
            known.append(file)
    return known, older


def _date(run: Run, file: DataFile) -> str | None:
    """With `{date}` each date has its own rows, which only a second try of that date replaces."""
    return file.facts.get("date") if file.partition in run.plan.night.dated else None


def _in_place(run: Run, name: str, left: Sequence[DataFile]) -> list[DataFile]:
    """Those whose corpus file is still there."""
    paths = {path for source in run.plan.datasets[name] for _, path, _ in source.stamped_files()}
    return [file for file in left if "file" not in file.facts or file.facts["file"] in paths]


def _rows(parts: Iterable[DataFile | Partition]) -> int:
    return sum(part.rows for part in parts)

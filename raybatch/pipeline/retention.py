"""What becomes of the scores of rows that have left their corpus.

An outdated score file's rows may have left, or only have moved or been scored anew. They are told
apart as tonight's rows are, the other way round. So is a retained row that has come back.
"""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from raybatch import files
from raybatch.pipeline.arrivals import absent_rows
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.shard import WorkPlan
from raybatch.pipeline.sources import Shard
from raybatch.report.wording import counted
from raybatch.store import arrivals
from raybatch.store.arrivals import ALL, Arrivals, read_arrivals, unpacked
from raybatch.store.lookup import Mapper
from raybatch.store.output import Output
from raybatch.store.parts import Origin, Parts, identity, read_intact, read_origin, unclaimed
from raybatch.store.retained import Retained, dataset_folders, retained_in

log = logging.getLogger("raybatch")

PARTS_A_TASK = 64
_OF_THE_TEXT = ("output", "lost", "unpatched", "embedding_enc", "embedding_dec")


@dataclass(frozen=True)
class ScoreFile:
    path: str
    rows: int
    target: Retained  # what it is retained as
    file: str  # the digest of its corpus file's path; empty if it had several

    @property
    def is_retained(self) -> bool:
        return self.path == self.target.path


def retain_scores(
    plan: Plan, work: WorkPlan, output: Output, scratch: str, run: Mapper
) -> list[str]:
    """Call it before the outdated score files are deleted. Returns notes on what is not kept."""
    night, days = plan.night, plan.job.retain and plan.job.retain.scores_days
    records, notes = read_arrivals(output), []
    for folder in dataset_folders(output.path("scores")):
        name = files.inner_path(folder).rpartition("/")[2]
        wanted = set(map(identity, work.part_names(name))) if name in plan.datasets else set()
        outdated = _score_files(plan, folder, wanted, records.get(name), run)
        if name in plan.datasets:
            own = files.join(scratch, "retention", name)
            left = _left(plan, work, name, outdated, records.get(name), own, run)
        else:
            left = [(found, ALL) for found in outdated]
        jobs, lost = [], 0
        for found, mask in left:
            day = found.target.day
            if found.is_retained or (not night.is_past(day, days) if days else day > night.date):
                jobs.append((found, mask))
            elif not days:
                lost += int(unpacked(mask, found.rows).sum())
        _write(plan, output, name, jobs, run)
        if lost:
            why = "the corpus no longer holds" if name in plan.datasets else "the job leaves out"
            notes.append(
                f"Deleted the scores of {counted(lost, 'row')} of {name}, which {why}. "
                "To keep such scores, set `retain.scores_days`."
            )
            log.warning("%s", notes[-1])
    return notes


def copy_scores(plan: Plan, output: Output, target: str, run: Mapper) -> None:
    """Every current score file, as a retained one under the folder `target`."""
    records = read_arrivals(output)
    for folder in dataset_folders(output.path("scores")):
        name = files.inner_path(folder).rpartition("/")[2]
        jobs = [
            (replace(found, target=replace(found.target, folder=files.join(target, name))), ALL)
            for found in _score_files(plan, folder, (), records.get(name), run)
        ]
        _write(plan, output, name, jobs, run)


def _score_files(
    plan: Plan, folder: str, apart_from: Collection[str], last: Arrivals | None, run: Mapper
) -> list[ScoreFile]:
    """Those that are not retained, less those with these identities."""
    names = Parts(folder).names
    # A file of an earlier release does not name its identities, but its position does.
    fits = last and len(last.shards) == len(names)
    numbers = dict(zip(names, last.shards, strict=True)) if last and fits else {}
    names = [name for name in names if identity(name) not in apart_from]
    last_held = (last.latest or last).night if last else plan.night.date
    paths, found = [files.join(folder, name) for name in names], []
    for name, path, origin in zip(names, paths, _origins(paths, run), strict=True):
        if origin and origin.rows:
            number, tag = origin.identities or numbers.get(name, 0), files.digest(identity(name))
            target = Retained(folder, bool(origin.date), origin.date or last_held, number, tag[:8])
            found.append(ScoreFile(path, origin.rows, target, origin.file))
    return found


def _left(
    plan: Plan,
    work: WorkPlan,
    name: str,
    outdated: list[ScoreFile],
    last: Arrivals | None,
    scratch: str,
    run: Mapper,
) -> list[tuple[ScoreFile, str | None]]:
    """The files to write as retained ones, each with the mask of the rows that it then has."""
    night, sources = plan.night, plan.datasets[name]
    kept = retained_in(work.parts[name].folder)
    left: list[tuple[ScoreFile, str | None]] = []
    if name in night.dated:  # each date has its own rows, and a retry replaces them
        for replaced in (own for own in kept if own.is_dated and own.day == night.date):
            files.remove(replaced.path)
        left = [(f, ALL) for f in outdated if f.target.is_dated and f.target.day != night.date]
        outdated = [found for found in outdated if not found.target.is_dated]
        kept = [own for own in kept if not own.is_dated]

    fresh = [task.origin.identities for task in work.tasks if task.role == f"datasets.{name}"]
    pool = [found for found in outdated if found.target.identities]
    kept = [own for own in kept if own.identities and fresh]
    for own, origin in zip(kept, _origins([own.path for own in kept], run), strict=True):
        pool += [ScoreFile(own.path, origin.rows, own, "gone")] if origin else []
    told_by = sources[0].told_by if sources else []
    masks = absent_rows(
        [Shard(0, found.rows, 0, 0, found.target.identities) for found in pool],
        fresh,
        work.output.path(arrivals.FOLDER),
        scratch,
        run,
        by_content=bool(last and last.told_by != told_by),
    )
    present = {"", *(path for source in sources for _, path, _ in source.stamped_files())}
    for found, mask in zip(pool, masks, strict=True):
        # With no id or time, a common text in another file is no sign that its row has moved.
        mask = ALL if mask and not told_by and found.file not in present else mask
        if mask != (ALL if found.is_retained else None):
            left.append((found, mask))
    return left


def _origins(paths: Sequence[str], run: Mapper) -> Iterator[Origin | None]:
    tasks = [paths[n : n + PARTS_A_TASK] for n in range(0, len(paths), PARTS_A_TASK)]
    origins = (origin for found in run(_read_origins, tasks) for origin in found)
    for path, origin in zip(paths, origins, strict=True):
        if not origin:
            log.warning("%s is damaged, so its scores cannot be kept.", path)
        yield origin


def _read_origins(paths: Sequence[str]) -> list[Origin | None]:
    return list(map(read_origin, paths))


def _write(
    plan: Plan,
    output: Output,
    name: str,
    jobs: Sequence[tuple[ScoreFile, str | None]],
    run: Mapper,
) -> None:
    given = plan.job.datasets.get(name)
    users = plan.job.datasets[given.permute or name].keep if given else []
    tasks = [jobs[n : n + PARTS_A_TASK] for n in range(0, len(jobs), PARTS_A_TASK)]
    for damaged in run(partial(_write_some, output, list(map(str, users))), tasks):
        for path in damaged:
            log.warning("%s is damaged, so its scores cannot be kept.", path)


def _write_some(
    output: Output, users: Collection[str], jobs: Sequence[tuple[ScoreFile, str | None]]
) -> list[str]:
    """Returns the paths of the damaged files."""
    damaged = []
    for found, mask in jobs:
        if (table := read_intact(found.path)) is None:
            damaged.append(found.path)
        elif found.is_retained:
            found.target.keep_rows(output, unpacked(mask, found.rows))
        else:
            found.target.write(output, _without_text(table, users), unpacked(mask, found.rows))
    return damaged


def _without_text(table: pa.Table, users: Collection[str]) -> pa.Table:
    """The columns stay, so that a dataset's folder reads as one table. `users` are kept ones."""
    own = {unclaimed(name, users) for name in _OF_THE_TEXT}.intersection(table.column_names)
    columns = {name: pa.nulls(len(table), table[name].type) for name in own}
    # What follows a colon may quote the row.
    columns["error"] = pc.replace_substring_regex(table["error"], "(?s): .*", "")
    return pa.table([columns.get(name, table[name]) for name in table.column_names], table.schema)

"""The step that gives each shard its models' results: stored ones, and else new ones."""

import logging
import uuid
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise

import numpy as np

from raybatch import files
from raybatch.columns import POINT_COLUMNS
from raybatch.corpus.layout import ERROR_COLUMNS
from raybatch.errors import RunError
from raybatch.passes import Pass
from raybatch.pipeline.context import Run
from raybatch.pipeline.logged import goes_through
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.pooling import Pooler
from raybatch.pipeline.shard_work import ShardTask
from raybatch.pipeline.work import WorkPlan
from raybatch.store.catalog import Catalog
from raybatch.store.data_files import DataFile, read_keys
from raybatch.store.lookup import SCORED, Lookup
from raybatch.store.shuffle import Mapper
from raybatch.store.tables import RESULTS, ROWS

log = logging.getLogger("raybatch")


def infer(run: Run, work: WorkPlan) -> None:
    """A shard that lacks most of its results computes them itself, when it is scored."""
    plan, catalog, scheduler = run.plan, run.catalog, run.scheduler
    first = plan.config.first_passes(plan.partitions)
    others = plan.partitions.keys() - first
    while True:  # again if stored results turn out to be damaged
        with run.step("finding the stored results", "score_s"):
            lookup = look_up(plan, catalog, work, run.scratch, run.executor.map)
            count_missing(work, lookup)
            _delete_damaged(run, lookup.damaged)
        if first:
            lookup = _infer_first(run, work, lookup, first)
        with run.step("finding the stored results", "score_s"):
            pooled = pool(plan, work, lookup, others, run.scratch, run.executor.map)
        scheduler.start(pooled, [task for task in work.tasks if task.to_compute], others)
        _infer_pooled(run, pooled)
        with run.step("reading the stored results", "score_s"):
            if (fresh := scheduler.computed.segments) or lookup.damaged:
                catalog.adopt_results()
                lookup = look_up(plan, catalog, work, run.scratch, run.executor.map)
            scores = work.detector.schema(plan.job.embeddings).names if work.detector else ()
            delivered = lookup.deliver(fresh, [*scores, *POINT_COLUMNS, "passage"])
            if not lookup.damaged:
                pairs = zip(work.tasks, delivered, strict=True)
                work.tasks = [replace(task, stored=stored) for task, stored in pairs]
                return
            _delete_damaged(run, lookup.damaged)
            work.tasks = [replace(task, to_compute=0) for task in work.tasks]


def _infer_first(run: Run, work: WorkPlan, lookup: Lookup, passes: frozenset[Pass]) -> Lookup:
    """Finish these passes for all rows, and give each task the results that other passes read."""
    plan, config, mapper = run.plan, run.plan.config, run.executor.map
    served = {name for name in passes if config.is_served(name)}
    for group in filter(None, [served, passes - served]):
        with run.step("finding the stored results", "score_s"):
            pooled = pool(plan, work, lookup, group, run.scratch, mapper, may_keep=False)
        with run.scheduler.on_this_process() if group is served else nullcontext():
            run.scheduler.start(pooled, [], group)
            _infer_pooled(run, pooled)
    if suppliers := {p.name for name in plan.partitions for p in config.suppliers(name).values()}:
        with run.step("reading the stored results", "score_s"):
            run.catalog.adopt_results()
            lookup = look_up(plan, run.catalog, work, run.scratch, mapper)
            pairs = zip(work.tasks, lookup.deliver((), only=suppliers), strict=True)
            work.tasks = [replace(task, stored=stored) for task, stored in pairs]
    return lookup


def _infer_pooled(run: Run, pooled: list[ShardTask]) -> None:
    with run.clock.charge() as shares:
        seconds = run.scheduler.infer(pooled)
        shares.update(score_s=seconds.pop("datasets", 0), fit_s=seconds.total())


def look_up(plan: Plan, catalog: Catalog, work: WorkPlan, scratch: str, run: Mapper) -> Lookup:
    shards = [DataFile(task.path, task.rows, partition=task.role) for task in work.tasks]
    stored = {SCORED: _reusable_scores(plan, catalog, work)}
    stored |= {name.name: catalog.files(RESULTS, part) for name, part in plan.partitions.items()}
    needs = [{*map(str, t.passes), *[SCORED] * bool(t.dataset and t.passes)} for t in work.tasks]
    folder = files.join(scratch, f"lookup-{uuid.uuid4().hex}")
    of_answers = [name for name in plan.partitions if name.decodes or name.reads]
    return Lookup(
        shards, needs, stored, folder, run, partial(_row_needs, of_answers) if of_answers else None
    )


def _row_needs(passes: list[Pass], shard: DataFile) -> dict[str, np.ndarray]:
    rows = read_keys(shard, list(ERROR_COLUMNS.values()))
    return {name.name: goes_through(name, rows, shard.partition) for name in passes}


def _reusable_scores(plan: Plan, catalog: Catalog, work: WorkPlan) -> list[DataFile]:
    """The files whose shards have changed, but whose scores still stand for the same keys.

    None do if a score reads what no key covers: log-probabilities, labels or kept columns.
    """
    config = plan.config
    if not work.detector or config.review_score or config.reads_labels or config.custom_scores:
        return []
    finished = work.finished_files(*chain(*plan.datasets.values()))
    outdated = (file for file in catalog.current(ROWS) if file not in finished)
    return [file for file in outdated if file.facts.get("made_by") == work.made_by]


def count_missing(work: WorkPlan, lookup: Lookup) -> None:
    for task, complete in zip(work.tasks, lookup.complete.tolist(), strict=True):
        reused = complete if task.passes else 0
        work.to_compute[task.role] += task.rows - task.facts["unreadable"] - reused


def pool(
    plan: Plan,
    work: WorkPlan,
    lookup: Lookup,
    passes: Collection[Pass],
    scratch: str,
    run: Mapper,
    *,
    may_keep: bool = True,
) -> list[ShardTask]:
    """Shards of the rows that lack these passes, less those that the tasks keep to compute."""
    if not passes:
        return []
    folder = files.join(scratch, f"pooled-{uuid.uuid4().hex}")
    pooler = Pooler(folder, plan.job.shard_rows, plan.config.by_model(passes), may_keep)
    spans = [range(*span) for span in pairwise(lookup.shard_bounds.tolist())]
    jobs = (({n: work.tasks[n] for n in spans[span]}, keys) for span, keys in lookup.missing())
    pooled = []
    for shards, kept in run(pooler, jobs):
        pooled += shards
        for number, rows in kept.items():
            work.tasks[number] = replace(work.tasks[number], to_compute=rows)
    return pooled


def _delete_damaged(run: Run, damaged: Iterable[DataFile]) -> None:
    """At once, and not at the commit, because the same rows may give a file of the same name."""
    stored = set(run.catalog.files(RESULTS))
    for file in damaged:
        if file.path in run.scheduler.computed.segments or file not in stored:
            raise RunError(f"{file.path} was damaged during the run. Check the disk.")
        log.warning("%s is damaged, so its rows are computed again.", file.path)
        files.remove(file.path)
        run.catalog.adopt_results()

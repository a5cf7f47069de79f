"""`raybatch plan`: the run's own first steps, done in this process and in a temporary folder."""

import logging
import tempfile
from collections import Counter
from dataclasses import astuple, dataclass

from raybatch import files
from raybatch.commands.estimate import added_bytes
from raybatch.commands.understood import LogPreview, log_previews
from raybatch.config import Job
from raybatch.errors import JobError
from raybatch.opening import reading
from raybatch.pipeline.plan import Plan, make_plan
from raybatch.pipeline.results import count_missing, look_up, pool
from raybatch.pipeline.sources import why_unreadable
from raybatch.pipeline.work import WorkPlan
from raybatch.runners import PASSES, runner_class
from raybatch.store.arrow import read_table
from raybatch.store.catalog import Catalog
from raybatch.store.data_files import DataFile
from raybatch.store.integrity import drop_damaged
from raybatch.store.output import Output
from raybatch.store.tables import RESULTS

log = logging.getLogger("raybatch")


@dataclass(frozen=True)
class PassPreview:
    name: str
    scores: list[str]
    why: str


@dataclass(frozen=True)
class CorpusPreview:
    name: str
    rows: int
    compute: int
    reuse: int
    unreadable: int


@dataclass(frozen=True)
class Preview:
    model: str
    precision: str
    passes: list[PassPreview]
    corpora: list[CorpusPreview]
    detector: str
    actors: str
    warning: str | None
    date: str
    added_bytes: dict[str, int]  # an estimate, by folder
    logs: list[LogPreview]
    detected: list[str]  # which columns were taken from the logs that were found by shape
    requests: int  # to served models, if none is refused or tried again
    most_requests: int  # the same, if a server gives only one sample a request


def preview(job: Job, date: str | None = None) -> Preview:
    with (
        tempfile.TemporaryDirectory(prefix="raybatch-") as scratch,
        reading(Output(job.output or files.join(scratch, "output"))) as catalog,
    ):
        plan = make_plan(job, catalog, date)
        plan.warn()
        plan.try_functions()
        plan.check_models()
        try:
            plan.check_keys()
        except JobError as error:  # the run may well be on another machine
            log.warning("%s", error)
        drop_damaged(catalog, map)
        requests = Counter[str]()
        work = _work(plan, catalog, scratch, requests)
        passes, added = _passes(plan), added_bytes(plan, work)
        corpora = [*_corpora(plan, work), *_repeats(plan, work, scratch, requests)]
    for note in work.notes:
        log.warning("%s", note)
    for name, sources in plan.datasets.items():
        if not work.readable_rows(*sources):
            reason = why_unreadable(sources)
            fault = f"has no row that can be scored. Most often: {reason}" if reason else "is empty"
            log.warning("The dataset %s %s.", name, fault)
    if work.detector:
        detector = f"{job.detector or 'the saved one'}, with no new fit"
    else:
        detector = "fitted anew" + (
            ": its scores, settings or rows changed" if plan.earlier else ""
        )
    return Preview(
        model=", ".join(checkpoint.name for checkpoint in plan.config.models.named.values())
        or "none",
        precision=plan.config.settings.precision,
        passes=passes,
        corpora=corpora,
        detector=detector,
        actors=_actors(plan) if any(corpus.compute for corpus in corpora) else "none",
        warning=plan.require_calibration(work.calibration_rows()),
        date=plan.night.date,
        added_bytes=added,
        logs=log_previews(plan),
        detected=list(plan.detected),
        requests=requests["fewest"],
        most_requests=requests["most"],
    )


def _work(plan: Plan, catalog: Catalog, scratch: str, requests: Counter[str]) -> WorkPlan:
    """It adds its requests to `requests`."""
    work = WorkPlan(plan, catalog, scratch, map)
    lookup = look_up(plan, catalog, work, scratch, map)
    count_missing(work, lookup)
    for file in lookup.damaged:
        log.warning("%s is damaged, so its rows are computed again.", file.path)
    config = plan.config
    served = list(filter(config.is_served, plan.partitions))
    for task in pool(plan, work, lookup, served, scratch, map, may_keep=False):
        for passes in config.by_model(task.passes):
            key = next(iter(passes)).model
            count = runner_class(key, is_served=True).count_requests
            fewest, most = count(config.served_spec(key), read_table(task.path), passes)
            requests.update(fewest=fewest, most=most)
    return work


def _passes(plan: Plan) -> list[PassPreview]:
    previews = []
    config = plan.config
    earlier = plan.earlier.get("passes", {})
    for name in (name for name in PASSES if name in plan.passes):
        stored = config.stored({name})
        if all(plan.catalog.files(RESULTS, plan.partitions[part]) for part in stored):
            why = "rows whose text is not stored yet"
        elif earlier.keys() & map(str, stored) and (changes := config.changes(name, earlier)):
            why = f"every row: {', '.join(changes)} changed"
        else:
            why = "every row: nothing is stored yet"
        scores = [score for score in config.settings.scores if name in config.needs(score)]
        previews.append(PassPreview(name.name, scores, why))
    return previews


def _corpora(plan: Plan, work: WorkPlan) -> list[CorpusPreview]:
    groups = [] if work.detector else [plan.fit, plan.accepted, plan.calibration, plan.rated]
    previews = []
    for sources in filter(None, [*groups, *plan.datasets.values()]):
        role = sources[0].role
        shards = work.shards(*sources)
        rows, unreadable = sum(s.rows for s in shards), sum(s.unreadable for s in shards)
        compute = work.to_compute[role]
        name = role.removeprefix("datasets.") if "." in role else f"({role})"
        previews.append(CorpusPreview(name, rows, compute, rows - unreadable - compute, unreadable))
    return previews


def _repeats(
    plan: Plan, work: WorkPlan, scratch: str, requests: Counter[str]
) -> list[CorpusPreview]:
    """A line for each further seed, which can reuse what those before it will have computed."""
    catalog, previews = Catalog(Output(files.join(scratch, "repeats"))), []
    catalog.add(RESULTS, plan.catalog.files(RESULTS))
    for seed in plan.seeds[1:]:
        for task in work.tasks:  # its shard has the keys, and a preview needs no more
            partitions = (plan.partitions[name] for name in task.passes)
            catalog.add(RESULTS, [DataFile(task.path, task.rows, partition=p) for p in partitions])
        plan = plan.at_seed(seed)
        work = _work(plan, catalog, files.join(scratch, f"seed-{seed}"), requests)
        counts = zip(*(astuple(corpus)[1:] for corpus in _corpora(plan, work)), strict=True)
        previews.append(CorpusPreview(f"(all again, from seed {seed})", *map(sum, counts)))
    return previews


def _actors(plan: Plan) -> str:
    if plan.passes and not plan.config.runs_locally(plan.passes):
        return "none; this process asks the server"
    if not plan.uses_ray(None):
        return "1, this process; no Ray starts unless the run is given an address"
    members, wanted = plan.config.ensemble_size, plan.job.resources
    limit = "as many as fit" if wanted.actors == "auto" else f"{wanted.actors} in all"
    if members == 1:
        return f"1 is enough; {limit}"
    if wanted.members_per_actor == "auto":
        return f"for {members} members, gangs of up to {members} on GPUs or 1 on CPUs; {limit}"
    return f"for {members} members, gangs of {-(-members // wanted.members_per_actor)}; {limit}"

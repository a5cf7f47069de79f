"""`raybatch plan`: the run's own first steps, done in this process and in a temporary folder."""

import tempfile
from dataclasses import dataclass

from raybatch import files
from raybatch.config import Job
from raybatch.passes import Pass
from raybatch.pipeline.backlog import Backlog
from raybatch.pipeline.plan import Plan, make_plan
from raybatch.store.output import Output
from raybatch.store.segments import list_segments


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


def preview(job: Job) -> Preview:
    plan = make_plan(job)
    with tempfile.TemporaryDirectory(prefix="raybatch-") as scratch:
        output = Output(job.output or files.join(scratch, "output"))
        backlog = Backlog(plan, output, scratch, map, "preview")
        passes = _passes(plan, output)
    corpora = _corpora(plan, backlog)
    if backlog.detector:
        detector = f"{job.detector or 'the saved one'}, with no new fit"
    else:
        detector = "fitted anew" + (
            ": its scores, settings or rows changed" if plan.earlier else ""
        )
    return Preview(
        model=", ".join(checkpoint.name for checkpoint in plan.method.lineup.named.values()),
        precision=plan.method.recipe.precision,
        passes=passes,
        corpora=corpora,
        detector=detector,
        actors=_actors(plan) if any(corpus.compute for corpus in corpora) else "none",
        warning=plan.require_calibration(backlog.calibration_rows()),
    )


def _passes(plan: Plan, output: Output) -> list[PassPreview]:
    previews = []
    method, folders = plan.method, plan.result_folders(output)
    earlier = plan.earlier.get("passes", {})
    for name in (name for name in Pass if name in plan.passes):
        steps = method.steps({name})
        if all(list_segments(folders[step]) for step in steps):
            why = "rows whose text is not stored yet"
        elif earlier.keys() & map(str, steps) and (changes := method.changes(name, earlier)):
            why = f"every row: {', '.join(changes)} changed"
        else:
            why = "every row: nothing is stored yet"
        scores = [score for score in method.recipe.scores if name in method.needs(score)]
        previews.append(PassPreview(name, scores, why))
    return previews


def _corpora(plan: Plan, backlog: Backlog) -> list[CorpusPreview]:
    groups = [] if backlog.detector else [plan.fit, plan.calibration]
    previews = []
    for sources in filter(None, [*groups, *plan.datasets.values()]):
        role = sources[0].role
        shards = backlog.shards(*sources)
        rows, unreadable = sum(s.rows for s in shards), sum(s.unreadable for s in shards)
        compute = sum(item.to_compute for item in backlog.items if item.role == role)
        name = role.removeprefix("datasets.") if "." in role else f"({role})"
        previews.append(CorpusPreview(name, rows, compute, rows - unreadable - compute, unreadable))
    return previews


def _actors(plan: Plan) -> str:
    members, wanted = plan.method.ensemble_size, plan.job.resources
    limit = "as many as fit" if wanted.actors == "auto" else f"{wanted.actors} in all"
    if members == 1:
        return f"1 is enough; {limit}"
    if wanted.members_per_actor == "auto":
        return f"for {members} members, gangs of up to {members} on GPUs or 1 on CPUs; {limit}"
    return f"for {members} members, gangs of {-(-members // wanted.members_per_actor)}; {limit}"

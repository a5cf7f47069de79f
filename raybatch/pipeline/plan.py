"""Everything that can be settled and checked before Ray starts or any weights load."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from raybatch import __version__, files
from raybatch.config import Job, ScoringConfig
from raybatch.detector.lineup import Lineup
from raybatch.detector.method import Method
from raybatch.detector.scorer import Scorer
from raybatch.detector.specs import allowed_passes, check_models
from raybatch.detector.storage import SavedDetector
from raybatch.errors import JobError
from raybatch.passes import Pass, Step
from raybatch.pipeline.corpora import dataset_sources, fit_sources
from raybatch.pipeline.sources import Source
from raybatch.report import quality
from raybatch.scores import SCORES, Formula, conformal
from raybatch.store.output import Output

log = logging.getLogger("raybatch")

FILES_CHECKED = 100  # of each corpus, on each node
KEEP = "keep."  # the prefix of copied columns within a shard
WITHOUT_A_MODEL = ("meta", "class_msp", "meta_density", "ppl")  # the default is the first that can


@dataclass(frozen=True)
class Plan:
    job: Job
    earlier: dict[str, Any]  # the manifest that the output folder holds
    method: Method
    detector: Scorer | None  # the one that the job names
    fit: list[Source]
    calibration: list[Source]
    datasets: dict[str, list[Source]]

    @property
    def passes(self) -> frozenset[Pass]:
        """The passes that every dataset row needs."""
        return self.method.passes | ({Pass.ENCODER} if self.job.embeddings else frozenset())

    @property
    def fit_passes(self) -> frozenset[Pass]:
        return frozenset().union(*(self.method.needs(score.name) for score in self.method.fitted))

    @property
    def checked(self) -> str:
        """Names what the engine was asked whether it can run."""
        method = self.method.having(precision="auto")
        passes = method.ingredients(self.passes)
        return files.digest(__version__, passes, method.recipe.generation.for_transformers())

    def result_folders(self, output: Output) -> dict[Step, str]:
        steps = self.method.steps(self.passes)
        return {step: output.results(step, self.method.fingerprint(step)) for step in steps}

    def inputs(self) -> list[str]:
        """What workers must see: the model folders, and files from all over each corpus."""
        paths = [m.name for m in self.method.lineup.checkpoints if m.revision is None]
        for sources in (self.fit, self.calibration, *self.datasets.values()):
            found = [file.path for source in sources for file in source.files]
            paths += found[:: 1 + len(found) // FILES_CHECKED]
        return list(dict.fromkeys(paths))

    def at_precision(self, precision: str) -> "Plan":
        return replace(self, method=self.method.having(precision=precision))

    def require_calibration(self, rows: int) -> str | None:
        """Refuse too few calibration rows if the job asks for flags; else return a warning."""
        needed = conformal.rows_needed(self.method.flag_rate)
        if rows >= needed:
            return None
        remedy = "Fit the detector with more" if self.detector else "Give more under `calibration`"
        message = (
            f"Flagging at a rate of {self.method.flag_rate:g} needs at least {needed:,} "
            f"calibration rows that are not also fit rows, and there are {rows:,}. "
            f"{remedy}, or raise `flag.rate`."
        )
        if self.job.flag or self.job.alert:
            raise JobError(message)
        return f"No row is flagged. {message}"


def make_plan(job: Job) -> Plan:
    earlier = Output(job.output).manifest() if job.output else {}
    settings = job.model_dump(exclude_unset=True, include=set(ScoringConfig.model_fields))
    detector = SavedDetector.open(job.detector).restore(settings) if job.detector else None
    method = (
        detector.method if detector else _bind(ScoringConfig.model_validate(settings), job, earlier)
    )
    if job.embeddings and not method.recipe.model:
        raise JobError("`embeddings` are those of `model`, and the job has none. Remove the key.")
    datasets = dataset_sources(job, method)
    plan = Plan(job, earlier, method, detector, *fit_sources(job, method), datasets)
    if detector or not plan.calibration:
        plan.require_calibration(detector.calibration_rows if detector else 0)
    _check_kept_columns(plan)
    if earlier.get("checked") != plan.checked:  # else a rerun is spared importing torch
        check_models(method, plan.passes)
    return plan


def _bind(recipe: ScoringConfig, job: Job, earlier: dict[str, Any]) -> Method:
    method = Method(recipe, Lineup.find(recipe, {}))
    if not recipe.model and "scores" not in recipe.model_fields_set:
        able = [name for name in WITHOUT_A_MODEL if not method.lack(name)]
        unfitted = [name for name in able if isinstance(SCORES[name], Formula)]
        method = method.having(scores=(able if job.fit else unfitted or able)[:1])
    if recipe.precision == "auto":
        method = method.having(precision=earlier.get("precision") or "auto")
    if "all" in recipe.scores:
        named = [name for name in recipe.scores if name != "all"]
        method = method.having(scores=list(dict.fromkeys(named + _allowed_scores(method, job))))
    if not method.recipe.scores:
        raise JobError("Every score that these models allow is fitted: name rows under `fit`.")
    method.check_scores()
    if method.fitted and not job.fit:
        raise JobError(
            f"The score {method.fitted[0].name} is fitted on in-domain rows: "
            "name them under `fit` (or with --fit)."
        )
    if recipe.ensemble and Pass.ENSEMBLE not in method.passes:
        log.warning("No score uses the ensemble. Add one, such as pe_t_mi, to `scores`.")
    return method


def _allowed_scores(method: Method, job: Job) -> list[str]:
    passes = allowed_passes(method)
    return [
        name
        for name, score in SCORES.items()
        if not method.lack(name)
        and method.needs(name) <= passes
        and (job.fit or isinstance(score, Formula))
    ]


def _check_kept_columns(plan: Plan) -> None:
    taken = {"id", *Scorer(plan.method, "").schema(plan.job.embeddings).names}
    for name, dataset in plan.job.datasets.items():
        judged = quality.columns(plan.job.metric) if dataset.reference else ()
        if clashes := sorted(taken.union(judged).intersection(dataset.keep)):
            raise JobError(
                f"datasets.{name}.keep: the output has its own column `{clashes[0]}`. "
                "Leave it out of `keep`, or rename it in the corpus."
            )

"""Everything that can be settled and checked before Ray starts or any weights load."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from raybatch import __version__, files
from raybatch.detector.method import Method
from raybatch.detector.scorer import Scorer
from raybatch.detector.storage import SavedDetector
from raybatch.errors import JobError
from raybatch.job import Job, Recipe
from raybatch.passes import Pass
from raybatch.pipeline.sources import Source, by_file, whole
from raybatch.scores import SCORES, Fitted, conformal
from raybatch.store.output import Output

log = logging.getLogger("raybatch")

FILES_CHECKED = 100  # of each corpus, on each node
KEEP = "keep."  # the prefix of copied columns within a shard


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
        return frozenset(score.needs for score in self.method.fitted)

    @property
    def checked(self) -> str:
        """Names what the engine was asked whether it can run."""
        method = self.method.having(precision="auto")
        passes = {name: method.fingerprint(name) for name in self.passes}
        return files.digest(__version__, passes, method.recipe.generation.for_transformers())

    def result_folders(self, output: Output) -> dict[Pass, str]:
        passes = (name for name in Pass if name in self.passes)
        return {name: output.results(name, self.method.fingerprint(name)) for name in passes}

    def inputs(self) -> list[str]:
        """What workers must see: the model folders, and files from all over each corpus."""
        paths = [m.name for m in (self.method.model, *self.method.members) if m.revision is None]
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
    settings = job.model_dump(exclude_unset=True, include=set(Recipe.model_fields))
    detector = SavedDetector.open(job.detector).restore(settings) if job.detector else None
    datasets = _dataset_sources(job, detector.method.recipe.seed if detector else job.seed)
    method = detector.method if detector else _bind(Recipe.model_validate(settings), job, earlier)
    plan = Plan(job, earlier, method, detector, *_fit_sources(job, method), datasets)
    if detector or not plan.calibration:
        plan.require_calibration(detector.calibration_rows if detector else 0)
    _check_kept_columns(plan)
    _check_models(plan)
    return plan


def _bind(recipe: Recipe, job: Job, earlier: dict[str, Any]) -> Method:
    method = Method.bind(recipe, {})
    if recipe.precision == "auto":
        method = method.having(precision=earlier.get("precision") or "auto")
    if "all" in recipe.scores:
        named = [name for name in recipe.scores if name != "all"]
        method = method.having(scores=list(dict.fromkeys(named + _allowed_scores(method, job))))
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
    from raybatch.models.checkpoint import has_dropout, read_config  # imports torch

    passes = {Pass.ENCODER, Pass.DECODER}
    if job.ensemble:
        passes.add(Pass.ENSEMBLE)
    if has_dropout(read_config(method.model.fetch(weights=False))):
        passes.add(Pass.SAMPLES)
    return [
        name
        for name, score in SCORES.items()
        if score.needs in passes and (job.fit or not isinstance(score, Fitted))
    ]


def _dataset_sources(job: Job, seed: int) -> dict[str, list[Source]]:
    read = {
        name: whole(f"datasets.{name}", dataset, job, seed)
        for name, dataset in job.datasets.items()
        if dataset.permute is None
    }
    for name, dataset in job.datasets.items():
        if dataset.permute is not None:
            read[name] = replace(read[dataset.permute], role=f"datasets.{name}", permute=True)
    return {name: by_file(read[name]) for name in job.datasets}


def _fit_sources(job: Job, method: Method) -> tuple[list[Source], list[Source]]:
    """The rows to fit on, and the rows to calibrate on."""
    fit = whole("fit", job.fit, job, job.seed) if job.fit else None
    if job.calibration:
        fitted = by_file(fit) if fit and method.fitted else []
        calibration = whole("calibration", job.calibration, job, job.seed)
        return fitted, [replace(calibration, apart_from=tuple(fitted))]
    if fit is None:
        return [], []
    held_out = replace(fit, role="calibration", held_out=True)
    return [replace(fit, held_out=False)] if method.fitted else [], [held_out]


def _check_kept_columns(plan: Plan) -> None:
    taken = {"id", *Scorer(plan.method, "").schema(plan.job.embeddings).names}
    for name, dataset in plan.job.datasets.items():
        if clashes := sorted(taken.intersection(dataset.keep)):
            raise JobError(
                f"datasets.{name}.keep: the output has its own column `{clashes[0]}`. "
                "Leave it out of `keep`, or rename it in the corpus."
            )


def _check_models(plan: Plan) -> None:
    if plan.earlier.get("checked") == plan.checked:
        return  # a rerun is spared importing torch
    from raybatch.models.checks import check

    check(plan.method.engine_spec(weights=False), plan.passes)

"""Everything that can be settled and checked before any weights load."""

import datetime
import logging
import re
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from raybatch import files
from raybatch.cluster.executor import uses_ray
from raybatch.columns import METRIC_COLUMNS
from raybatch.config import Job, ScoringConfig, answers
from raybatch.config.resolved import ResolvedConfig
from raybatch.corpus.layout import ERROR_COLUMNS
from raybatch.detector.fitted import PREDICTION, FittedDetector
from raybatch.detector.storage import SavedDetector
from raybatch.errors import JobError
from raybatch.passes import Pass
from raybatch.pipeline.binding import bind, for_corpora
from raybatch.pipeline.corpora import (
    accepted_sources,
    calibrated_scores,
    dataset_sources,
    fit_sources,
    rated_sources,
)
from raybatch.pipeline.custom import try_functions
from raybatch.pipeline.detection import kept_columns, with_detected_keys
from raybatch.pipeline.logged import passes_for
from raybatch.pipeline.night import Night, dated_job
from raybatch.pipeline.sources import Source
from raybatch.runners import runner_class
from raybatch.runners.draws import DRAWS
from raybatch.runners.encoder import ENCODER
from raybatch.scores import SCORES, conformal, error_model
from raybatch.store.catalog import Catalog
from raybatch.store.output import LOST_MANIFEST, Manifest
from raybatch.store.tables import ROWS, USED
from raybatch.version import __version__

log = logging.getLogger("raybatch")

FILES_CHECKED = 100  # of each corpus, on each node
SMALL_BYTES = 1 << 20  # of new corpus files: too little for a second actor on CPUs to pay
DECODING_COST = 16  # against encoding


@dataclass(frozen=True)
class Plan:
    job: Job  # with `{date}` filled in
    night: Night
    catalog: Catalog  # of the output folder, when the plan was made
    earlier: Manifest  # the manifest that it held then
    config: ResolvedConfig
    detector: FittedDetector | None  # the one that the job names
    fit: list[Source]
    calibration: list[Source]
    rated: list[Source]
    accepted: list[Source]
    datasets: dict[str, list[Source]]
    detected: tuple[str, ...] = ()  # a sentence for each log whose columns were found by shape

    @property
    def fitting(self) -> list[Source]:
        """The sources that the detector is made from."""
        return self.fit + self.calibration + self.rated + self.accepted

    @property
    def follows_a_failure(self) -> bool:
        return self.earlier.get("state") in ("running", "failed")

    @property
    def answer_columns(self) -> dict[str, str]:
        """Where a table in Python is taken to have its answers, if a score reads them."""
        if not (self.config.reads_answers or self.config.custom_scores):
            return {}
        first = next(iter(answers.answered(self.job).values()))
        return first.model_dump(include=set(ERROR_COLUMNS), exclude_none=True)

    @property
    def kept(self) -> dict[str, str]:
        """Likewise the columns that custom scores are given."""
        return kept_columns(self.job) if self.config.custom_scores else {}

    @property
    def calibration_config(self) -> ResolvedConfig:
        """With the scores that the calibration rows can be given."""
        return self.config.having(scores=calibrated_scores(self.job, self.config))

    @property
    def passes(self) -> frozenset[Pass]:
        """The passes that every dataset row needs."""
        return self.config.passes | ({ENCODER} if self.job.embeddings else frozenset())

    @cached_property
    def stored_passes(self) -> dict[str, frozenset[Pass]]:
        """What the rows of each role need."""
        config = self.config
        fit = frozenset().union(*(config.needs(score.name) for score in config.fitted))
        needs = {"fit": fit, "accepted": fit, "calibration": self.calibration_config.passes}
        needs |= {"rated": config.passes, "datasets": self.passes}
        return {role: config.stored(passes) for role, passes in needs.items()}

    def passes_of(self, source: Source) -> frozenset[Pass]:
        passes = self.stored_passes[source.role.partition(".")[0]]
        return passes_for(source.layout, passes, self.config)

    @property
    def wants_groups(self) -> bool:
        return self.job.groups is not False and "ood" in self.config.settings.scores

    @property
    def finds_groups(self) -> bool:
        """A detector that was fitted without groups cannot."""
        return self.wants_groups and not (self.detector and self.detector.reference is None)

    @property
    def grouped(self) -> list[str]:
        """The datasets that have a column `group`."""
        datasets = self.job.datasets.items() if self.wants_groups else ()
        return [name for name, dataset in datasets if dataset.permute is None]

    @property
    def keeps_fit_examples(self) -> bool:
        is_fitted = not self.detector and "ood" in self.config.settings.scores
        return is_fitted and self.job.report.examples > 0

    @property
    def checked(self) -> str:
        """Names what the engine was asked whether it can run."""
        is_int8 = self.config.settings.precision == "int8"  # which not every model can have
        config = self.config if is_int8 else self.config.having(precision="auto")
        passes = config.fingerprint_fields(self.passes)
        return files.digest(__version__, passes, config.settings.generation.for_transformers())

    def check_models(self, address: str | None = None) -> None:
        """Refuse what configurations and tokenizers show to be impossible. Imports torch."""
        if self.config.runs_locally(self.passes) and self.config.settings.precision == "int8":
            from raybatch.models.device import check_precision, wants_gpu

            wanted = self.job.resources.device  # what `auto` is on a cluster, its workers tell
            check_precision("int8", on_gpu=wanted == "gpu" if address else wants_gpu(wanted))
        is_checked = self.earlier.get("checked") == self.checked
        local = (key for key, model in self.config.models.named.items() if not model.is_served)
        for key in () if is_checked else local:
            if own := [name for name in self.stored_passes["datasets"] if name.model == key]:
                one_each = (next(iter(group)) for group in self.config.by_model(own))
                runner_class(key).check([self.config.spec(n, weights=False) for n in one_each], own)
        if self.config.falls_back:
            log.warning(
                "The fast search does not know %s, so it falls back to transformers' `generate`, "
                "which is slower.",
                self.config.models.named["model"].name.partition("?")[0],
            )

    def check_keys(self) -> None:
        """Before the job is stored, as `key_variable` may hold a key in the place of a name."""
        for model in {name.model for name in self.passes if self.config.is_served(name)}:
            self.config.served_spec(model).require_key()

    def hashed(self) -> dict[str, str]:
        return {c.stamp: c.fingerprint for c in self.config.models.checkpoints if c.stamp}

    def uses_ray(self, address: str | None) -> bool:
        sources = chain(self.fitting, *self.datasets.values())
        is_rerun = (
            self.earlier.get("state") == "done" and self.earlier.get("checked") == self.checked
        )
        stored = [*self.catalog.current(USED), *self.catalog.current(ROWS)] if is_rerun else []
        known = {file.facts.get("source") for file in stored}
        slow = [name for name in self.passes if name.decodes or name.reads]
        cost = DECODING_COST if self.config.runs_locally(slow) else 1
        is_small = cost * sum(s.size for s in sources if s.digest not in known) < SMALL_BYTES
        return uses_ray(self.job.resources, address, self.config.ensemble_size, is_small=is_small)

    @cached_property
    def partitions(self) -> dict[Pass, str]:
        """Where in the store each pass has its results."""
        passes = self.stored_passes["datasets"]
        return {name: f"{name}-{self.config.fingerprint(name)}" for name in passes}

    def inputs(self) -> list[str]:
        """What workers must see: the model folders, and files from all over each corpus."""
        paths = [m.name for m in self.config.models.checkpoints if not (m.revision or m.is_served)]
        for sources in (self.fit, self.calibration, self.rated, *self.datasets.values()):
            found = [file.path for source in sources for file in source.files if file.table is None]
            paths += found[:: 1 + len(found) // FILES_CHECKED]
        return list(dict.fromkeys(paths))

    def corpora(self) -> dict[str, list[Source]]:
        """The sources that read the job's files, by role, before any rows are picked from them."""
        found: dict[str, dict[str, Source]] = {}
        for source in chain(self.fitting, *self.datasets.values()):
            own = next(iter(source.bases), source)
            found.setdefault(own.role, {})[own.digest] = own
        return {role: list(sources.values()) for role, sources in found.items()}

    def warn(self) -> None:
        """Of what the job may do, but was probably not meant."""
        settings = self.config.settings
        if self.earlier.get("error") == LOST_MANIFEST:
            log.warning("%s.", LOST_MANIFEST)
        if self.job.ensemble and self.config.ensemble_size == 1:
            log.warning("No score uses the ensemble. Add one, such as pe_t_mi, to `scores`.")
        for name, given in self.job.datasets.items():
            if self.job.watches_new_rows and given.sample and not given.known_domain:
                log.warning("%s has a `sample`: an old row that joins it counts as new.", name)
        for name in self.job.custom_scores.keys() - set(settings.scores):
            log.warning("The custom score %s is not computed. Add it to `scores`.", name)
        if self.job.rated and not self.rated:
            log.warning("No score uses the rated rows. Add p_error to `scores`.")
        if self.job.fit and not (self.fit or self.calibration):
            log.warning("No score uses the fit rows. Add one, such as ood, to `scores`.")
        if settings.generation.samples and DRAWS not in self.passes:
            log.warning("No score uses `generation.samples`. Add disagreement to `scores`.")
        for key in filter(self._has_moved, ("model", "sentence_encoder")):
            log.warning(
                "`%s.endpoint` has changed, and the stored results are used again. If another "
                "model answers there, change `%s.revision`.",
                *[key] * 2,
            )
        prompt = settings.model.prompt if settings.model else ""
        for field in dict.fromkeys(re.findall(r"{(?!text}) *\w[\w.]* *}|{}", prompt)):
            log.warning("In `model.prompt`, %s stays as typed: only {text} is filled in.", field)

    def try_functions(self) -> None:
        """Call the custom scores on a few rows. Making a plan calls none: its job may be stored."""
        watched = {f"datasets.{name}": sources for name, sources in self.datasets.items()}
        try_functions(self.config, watched | {"rated": self.rated, "calibration": self.calibration})

    @property
    def repeats_the_last_run(self) -> bool:
        """Whether that one finished, and had this job and this code."""
        state, job, code = (self.earlier.get(key) for key in ("state", "job", "code"))
        return (state, job, code) == ("done", self.job.as_json(), self.config.code_digests)

    def _has_moved(self, key: str) -> bool:
        """Whether the last run had the same served model at another endpoint."""
        now, before = getattr(self.config.settings, key), self.earlier.get("job", {}).get(key) or {}
        return (
            self.config.settings.is_served(key)
            and (before.get("name"), before.get("revision")) == (now.name, now.revision)
            and before.get("endpoint") not in (None, now.endpoint)
        )

    def at_seed(self, seed: int) -> "Plan":
        """For a repeat, of which only the metrics are kept."""
        job = self.job.model_copy(update={"seed": seed, "groups": False, "alert": None})
        plan = make_plan(job, self.catalog)
        return replace(plan, night=self.night).at_precision(self.config.settings.precision)

    @property
    def seeds(self) -> list[int]:
        """The job's own, then those of its `repeats`."""
        return [(self.job.seed + n) % 2**32 for n in range(self.job.repeats)]

    def at_precision(self, precision: str) -> "Plan":
        return replace(self, config=self.config.having(precision=precision))

    def require_calibration(self, rows: int) -> str | None:
        """Refuse too few calibration rows if the job asks for flags; else return a warning."""
        needed = conformal.rows_needed(self.config.flag_rate)
        if rows >= needed:
            return None
        remedy = "Fit the detector with more" if self.detector else "Give more under `calibration`"
        message = (
            f"Flagging at a rate of {self.config.flag_rate:g} needs at least {needed:,} "
            f"calibration rows that are neither fit rows nor copies, and there are {rows:,}. "
            f"{remedy}, or raise `flag.rate`."
        )
        is_of_answers = SCORES[self.config.flag_score].of_answer
        if self.config.flag_score in self.config.custom_scores:
            is_of_answers = False
            message += f" Only those count to which {self.config.flag_score} gives a number."
        if is_of_answers:
            message += (
                f" For {self.config.flag_score} they need answers, given as the datasets' are."
            )
        if self.wants_flags:
            raise JobError(message)
        return None if is_of_answers and not rows else f"No row is flagged. {message}"

    @property
    def wants_flags(self) -> bool:
        limits = self.job.alert.model_dump(exclude_none=True) if self.job.alert else {}
        return bool(
            self.job.flag or limits.keys() & {"flagged_share", "group_share", "mean_percentile"}
        )


def make_plan(job: Job, catalog: Catalog, date: str | datetime.date | None = None) -> Plan:
    job, night = dated_job(job, date)
    earlier = catalog.output.manifest()
    settings = job.model_dump(exclude_unset=True, include=set(ScoringConfig.model_fields))
    detector = None
    if job.detector:
        saved = SavedDetector.open(job.detector)
        detector = saved.restore(settings, earlier.get("hashed", {}))
        detector = saved.with_functions(detector, job.custom_scores, job.code)
    job, detected = with_detected_keys(
        job, bool(detector and "logprobs" in detector.answer_columns)
    )
    config = (
        detector.config if detector else bind(job, ScoringConfig.model_validate(settings), earlier)
    )
    if detector and config.reads_answers:
        job = answers.with_columns(job, detector.answer_columns)
    config = for_corpora(answers.answered(job), config, earlier)
    detector = detector and replace(detector, config=config)
    if job.embeddings and not config.settings.model:
        raise JobError("`embeddings` are those of `model`, and the job has none. Remove the key.")
    if job.embeddings and config.is_served(ENCODER):
        raise JobError("`embeddings` are hidden states, which no server gives. Remove the key.")
    scans, accepted = catalog.state.get("scans", {}), accepted_sources(job, config, catalog)
    datasets = dataset_sources(job, config, scans)
    fitting = (
        *fit_sources(job, config, scans),
        rated_sources(job, config, scans),
        accepted,
    )
    plan = Plan(job, night, catalog, earlier, config, detector, *fitting, datasets, tuple(detected))
    if detector or not plan.calibration:
        plan.require_calibration(detector.calibration_rows if detector else 0)
    _check_kept_columns(plan)
    _check_groups(plan)
    if job.alert and job.alert.expected_wrong is not None:
        _check_expected_wrong(plan)
    return plan


def _check_expected_wrong(plan: Plan) -> None:
    if not plan.config.evidence:
        raise JobError("`alert.expected_wrong` needs p_error among `scores`, and `rated` rows.")
    sampling: str | None = plan.job.rated.sampling if plan.job.rated else None
    if plan.detector:
        sampling = error_model.sampling(plan.detector.fits["p_error"].arrays)
    if sampling == "feedback":
        raise JobError(
            "`alert.expected_wrong` needs ratings of a random sample, and p_error is fitted with "
            "`rated.sampling: feedback`. Fit it on rows drawn at random, or remove the limit."
        )


def _check_groups(plan: Plan) -> None:
    job = plan.job
    if job.groups and not plan.wants_groups:
        raise JobError("`groups` are found among the vectors of `ood`: add it to `scores`.")
    if job.alert and job.alert.group_share is not None and not plan.finds_groups:
        cause = (
            "its detector was fitted without them. Fit a new one"
            if plan.wants_groups
            else "they need `ood` among `scores`, and no `groups: false`"
        )
        raise JobError(f"`alert.group_share` is set, but the job finds no groups: {cause}.")


def _check_kept_columns(plan: Plan) -> None:
    taken = {"id", *FittedDetector(plan.config, "").schema(plan.job.embeddings).names}
    taken -= set(PREDICTION)  # these give way to a kept column
    for name, dataset in plan.job.datasets.items():
        judged = [c.name for c in METRIC_COLUMNS[plan.job.metric] if dataset.reference]
        ours = taken - {"output"} if dataset.output else taken
        if clashes := sorted(ours.union(judged).intersection(dataset.keep)):
            raise JobError(
                f"datasets.{name}.keep: the output has its own column `{clashes[0]}`. "
                f"Keep yours under another name: `keep: {{my_{clashes[0]}: {clashes[0]}}}`."
            )

"""The step that merges the fit shards' summaries, fits each score on them, and calibrates."""

import logging
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch import files
from raybatch.config.resolved import ResolvedConfig
from raybatch.detector import usage
from raybatch.detector.accepted import learn as learn_accepted
from raybatch.detector.fitted import (
    ACCEPTED,
    CLASS_MIX,
    COMMON,
    COMMON_MESSAGES,
    GROUPS,
    USAGE,
    FittedDetector,
    class_mix,
)
from raybatch.errors import JobError
from raybatch.groups.points import MOST_CALIBRATION_ROWS, Reference, sample
from raybatch.pipeline.context import Run
from raybatch.pipeline.holdout import common_messages, common_rows
from raybatch.pipeline.infer import Scheduler
from raybatch.pipeline.parts import by_the_model, score_rows
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.rated import with_error_model
from raybatch.pipeline.shard_work import LoadedShard, ShardTask
from raybatch.pipeline.sources import Source
from raybatch.pipeline.upgrades import stage_detector
from raybatch.pipeline.work import WorkPlan
from raybatch.report.wording import counted
from raybatch.runners.answer import ANSWER
from raybatch.scores import SCORES, conformal, is_of_answer, ranking
from raybatch.scores.answers import FILLED_CALIBRATION
from raybatch.scores.density import FitOptions
from raybatch.scores.score import Fit
from raybatch.scores.windows import for_fit
from raybatch.store.arrow import read_table
from raybatch.store.data_files import write_file
from raybatch.store.keys import as_numbers, input_keys
from raybatch.store.tables import FIT_EXAMPLES

log = logging.getLogger("raybatch")


def fit(run: Run, work: WorkPlan) -> FittedDetector:
    """The detector that the job names, or the folder's if it still stands, or else a new one."""
    with run.step("fitting", "fit_s"):
        if not (work.detector and run.plan.keeps_fit_examples):
            run.catalog.remove(FIT_EXAMPLES, run.catalog.files(FIT_EXAMPLES))
        detector = work.detector or _fit_detector(run, work)
        if warning := run.plan.require_calibration(detector.calibration_rows):
            log.warning("%s", warning)
        stage_detector(run, detector)
    return detector


def _fit_detector(run: Run, work: WorkPlan) -> FittedDetector:
    plan, config, scheduler = run.plan, run.plan.config, run.scheduler
    fits, fitted_rows = _fit(config, work, scheduler)
    if len((common := _common(run)).arrays["keys"]):
        fits[COMMON] = common
    if any("messages" in source.schema.names for source in plan.fit):
        [keys] = run.executor.map(partial(_common_messages, run.scratch), [plan.fit])
        fits[COMMON_MESSAGES] = Fit({"keys": keys})
    detector = FittedDetector(
        config, work.identity, fits, answer_columns=plan.answer_columns, kept=plan.kept
    )
    scored = {"fit": fitted_rows}
    if plan.rated:
        detector, scored["rated"] = with_error_model(detector, plan, work, scheduler)
    detector, scored["calibration"] = _calibrated(detector, plan, work.of("calibration"), scheduler)
    fits = dict(detector.fits)
    # A score that needs no fit has only its calibration rows to go by.
    usual = _sampled(detector, work.of("fit") or work.of("calibration"), scheduler)
    accepted = list(
        scheduler.finish("Accepting", work.of("accepted"), partial(shard_points, detector))
    )
    if plan.accepted:
        fits[ACCEPTED] = _of_accepted(detector, accepted, usual)
        scored["accepted"] = sum(len(points) for _, points in accepted)
    if plan.finds_groups:
        calibration = _sampled(detector, work.of("calibration"), scheduler)[:MOST_CALIBRATION_ROWS]
        fits[GROUPS] = Fit(Reference(calibration, usual).to_arrays())
    samples = filter(len, [usual, *(points for _, points in accepted)])
    if familiar_rows := sample(samples, config.settings.seed):
        fits[USAGE] = Fit(usage.learn(familiar_rows["text"].to_pylist()))
    rows = {}
    for role, count in scored.items():
        total = sum(task.rows for task in work.of(role))
        rows[role] = {"rows": total, "failed": total - count}
    if failures := _failures(work, scheduler):
        # Under another name, the next run tries those rows again.
        detector = replace(detector, identity=files.digest(work.identity, failures))
    if plan.keeps_fit_examples:
        examples = familiar_rows.select(["row", "text", "vector"]).rename_columns({"row": "key"})
        staged = write_file(run.catalog.staged_tables, FIT_EXAMPLES, "", examples)
        run.catalog.add(FIT_EXAMPLES, [staged])
    return replace(detector, fits=fits, rows=rows)


def _failures(work: WorkPlan, scheduler: Scheduler) -> list[tuple[str, str]]:
    """The passes that a model failed on, each with the key of a row that the detector needs."""
    failed, failures = scheduler.computed.failures, set[tuple[str, str]]()
    for task in (task for task in work.tasks if failed and not task.dataset):
        tried = product(map(str, task.passes), read_table(task.path, ["key"])["key"].to_pylist())
        failures |= {(name, key.hex()) for name, key in tried if (name, key) in failed}
    return sorted(failures)


def _fit(
    config: ResolvedConfig, work: WorkPlan, scheduler: Scheduler
) -> tuple[dict[str, Fit], int]:
    settings, tasks = config.settings, work.of("fit")
    merged, count = _merged(config, tasks, scheduler)
    if config.fitted and not count:
        total = sum(task.rows for task in tasks)
        raise JobError(f"None of the {total:,} fit rows has a text that can be scored.")
    if lacking := [score.name for score in config.fitted if score.name not in merged]:
        raise JobError(f"No fit row has what {lacking[0]} needs. Do they have their `output`?")
    assert settings.precision != "auto"
    options = FitOptions(settings.rde.components, settings.seed, settings.precision)
    return {score.name: score.fit_on(merged[score.name], options) for score in config.fitted}, count


def _merged(
    config: ResolvedConfig, tasks: list[ShardTask], scheduler: Scheduler
) -> tuple[dict[str, Any], int]:
    """Each score's summary of the rows, and their number."""
    seed, merged, count = config.settings.seed, dict[str, Any](), 0
    for _, (rows, summaries) in scheduler.finish("Fitting", tasks, partial(_summarise, config)):
        count += rows
        for name, new in summaries.items():
            old = merged.get(name)
            merged[name] = new if old is None else config.score(name).merge(old, new, seed)
    return merged, count


def _summarise(config: ResolvedConfig, shard: LoadedShard) -> tuple[int, dict[str, Any]]:
    """Each score sums up the rows that have the results which it needs."""
    seed, count, summaries = config.settings.seed, 0, {}
    for score in config.fitted:
        rows = shard.only(config.stored(config.needs(score.name))).scorable(config)
        if len(rows.keys):
            count = max(count, len(rows.keys))
            rows = for_fit(rows, config.windowed(score.name), seed)
            summaries[score.name] = score.summarise(rows, seed)
    return count, summaries


def _common(run: Run) -> Fit:
    """The keys of the common texts of `fit` and of `calibration`."""
    corpora = run.plan.corpora()
    roles = [corpora[role] for role in ("fit", "calibration") if role in corpora]
    tables = run.executor.map(partial(_common_rows, run.scratch), roles)
    keys, inputs = np.unique(np.concatenate([np.empty((0, 2), np.uint64), *tables]), axis=0).T
    note = f"The in-domain rows often repeat {counted(len(keys), 'text')}, which no run flags."
    flags_texts = not SCORES[run.plan.config.flag_score].of_answer
    return Fit({"keys": keys, "input_keys": inputs}, (note,) * flags_texts)


def _common_rows(scratch: str, sources: list[Source]) -> np.ndarray:
    columns = ["key", "messages"]
    return common_rows(lambda: (b for source in sources for b in source.written(scratch, columns)))


def _common_messages(scratch: str, sources: list[Source]) -> np.ndarray:
    """Of the fit rows alone, so that a calibration row is scored just as a new row is."""
    columns = ["key", "messages", "text_pair"]
    return common_messages(lambda: (b for s in sources for b in s.written(scratch, columns)))


def _calibrated(
    detector: FittedDetector, plan: Plan, tasks: list[ShardTask], scheduler: Scheduler
) -> tuple[FittedDetector, int]:
    """With the number of calibration rows that could be scored."""
    config = plan.calibration_config
    rank = partial(_rankings, replace(detector, config=config))
    shards = [ranked for _, ranked in scheduler.finish("Calibrating", tasks, rank)]
    keys, inputs = (
        np.concatenate([np.empty(0, np.uint64), *(shard[name] for shard in shards)])
        for name in ("key", "input_key")
    )
    is_common, fits = detector.is_common(inputs), dict(detector.fits)
    calibration, sorted_keys = {}, {}

    def column(name: str) -> np.ndarray:
        return np.concatenate([[], *(shard.get(name, []) for shard in shards)])

    def distinct(name: str, values: np.ndarray) -> np.ndarray:
        """The places of the rows that calibrate, which have the score."""
        places = np.flatnonzero(~np.isnan(values))
        if is_of_answer(name):
            return places[conformal.distinct_answers(values[places], keys[places])]
        return places[conformal.distinct_inputs(values[places], inputs[places], is_common[places])]

    for name in detector.config.signals:
        values, logged, filled = (column(name + kind) for kind in ("", ".logged", ".filled"))
        # With too few logged rows, both kinds calibrate together, as they are mixed in the traffic.
        if len(distinct(name, logged)) >= conformal.rows_needed(config.flag_rate):
            others = fits.get(FILLED_CALIBRATION, Fit()).arrays
            fits[FILLED_CALIBRATION] = Fit({**others, name: filled[distinct(name, filled)]})
            values = logged
        order = distinct(name, values)
        calibration[name] = values[order]
        if name in config.settings.scores:
            # A text that is only a chat's last message must not be given that chat's value.
            sorted_keys[name] = np.where(keys == inputs, keys, np.uint64(0))[order]
    if config.settings.classifier and len(keys):
        predictions = np.concatenate([shard["prediction"] for shard in shards])
        firsts = np.unique(inputs, return_index=True)[1]
        fits[CLASS_MIX] = class_mix(predictions[firsts[~is_common[firsts]]])
    detector = replace(detector, fits=fits, calibration=calibration, calibration_keys=sorted_keys)
    return detector, len(keys)


def _sampled(detector: FittedDetector, tasks: list[ShardTask], scheduler: Scheduler) -> pa.Table:
    """Its first rows are a smaller sample of the same rows."""
    shards = scheduler.finish("Sampling", tasks, partial(shard_points, detector))
    return sample((points for _, points in shards), detector.config.settings.seed)


def _of_accepted(
    detector: FittedDetector, shards: list[tuple[ShardTask, pa.Table]], usual: pa.Table
) -> Fit:
    by_source = defaultdict[str, list[pa.Table]](list)
    for task, points in sorted(shards, key=lambda shard: shard[0].path):
        by_source[task.facts["source"]].append(points)
    acceptances = list(map(pa.concat_tables, by_source.values()))
    score = detector.topic_score if detector.has_vectors else None
    return learn_accepted(acceptances, usual, score, detector.config.settings.seed)


def shard_points(detector: FittedDetector, shard: LoadedShard) -> pa.Table:
    """The scorable rows' points and texts, with each one's keys as `row` and `input_key`."""
    config = detector.config
    shard = shard.only(config.stored(config.needs(detector.topic_score) - {ANSWER}))
    rows = shard.rows.filter(shard.errors().is_null())
    points = detector.points(shard.scorable(config), shard.texts()).drop_columns("passage")
    return points.append_column("row", rows["key"]).append_column("input_key", [input_keys(rows)])


def _rankings(detector: FittedDetector, shard: LoadedShard) -> dict[str, np.ndarray]:
    """Each signal of the rows that have any, or NaN.

    Where the model fills in log-probabilities, an answer's score also comes as `.logged`, by the
    log alone, and as `.filled`, by the model alone.
    """
    config, table = detector.config, score_rows(detector, shard)
    is_scored = table["error"].is_null()
    table, rows = table.filter(is_scored), shard.rows.filter(is_scored)
    ranked: dict[str, np.ndarray] = {name: ranking(name, table) for name in config.signals}
    ranked |= {"key": as_numbers(rows["key"]), "input_key": input_keys(rows)}
    if config.settings.classifier:
        ranked["prediction"] = table["prediction"].to_numpy()
    if forced := by_the_model(shard):
        filled = score_rows(detector, forced).filter(is_scored)
        is_logged = rows["logprobs"].is_valid().to_numpy()
        for name in (name for name in config.settings.scores if SCORES[name].of_answer):
            ranked[f"{name}.logged"] = np.where(is_logged, ranked[name], np.nan)
            ranked[f"{name}.filled"] = ranking(name, filled)
    return ranked

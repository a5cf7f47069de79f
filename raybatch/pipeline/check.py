"""The step that sums up the rows, and runs the checks on the figures."""

from itertools import chain

from raybatch.columns import public_name
from raybatch.config import answers
from raybatch.detector.fitted import FittedDetector
from raybatch.pipeline.context import Run
from raybatch.pipeline.plan import Plan
from raybatch.pipeline.timing import cost_totals, pass_costs
from raybatch.pipeline.upgrades import model_name
from raybatch.pipeline.work import WorkPlan
from raybatch.report import Measurements, Report
from raybatch.report.checks import judge
from raybatch.report.context import ReportContext
from raybatch.report.measure import measure
from raybatch.report.schema import Cluster, RowCounts
from raybatch.report.stats import history
from raybatch.report.wording import listed
from raybatch.scores import SCORES
from raybatch.scores.answers import FILLED_P_ERROR
from raybatch.store.output import now
from raybatch.store.tables import ACCEPTED

REPORT_FORMAT = 1


def check(run: Run, work: WorkPlan, detector: FittedDetector) -> Report:
    plan, config = run.plan, run.plan.config
    run.notes[:0] = _notes(plan, detector)
    run.notes += _compiler_notes(run.executor.summary())
    measured = measure_run(run, detector)
    if later := {night["latest_date"] for night in measured["arrivals"].values()} - {None}:
        run.notes.append(
            f"This is a backfill of {plan.night.date}, after a run for {max(map(str, later))}. "
            "All of its rows count as new, whatever their own times."
        )
    measured["notes"] = run.notes + measured["notes"]
    costs = cost_totals(config, run.scheduler.computed, plan.earlier.get("costs", {}))
    run.lease.check()
    run.catalog.output.record(costs=costs)

    def row_counts(role: str) -> RowCounts:
        rows, failed = detector.rows[role]["rows"], detector.rows[role]["failed"]
        return {"rows": rows, "failed": failed, "computed": work.to_compute[role]}

    return {
        "format": REPORT_FORMAT,
        "run": run.lease.run,
        "date": plan.night.date,
        "ended": now(),
        "model": model_name(config.models.identities()),
        "precision": config.settings.precision,
        **measured,
        **judge(measured),
        "fit": row_counts("fit"),
        "calibration": row_counts("calibration"),
        "passes": pass_costs(config, costs),
        "cluster": run.executor.summary(),
        "timing": run.clock.read(),
    }


def measure_run(run: Run, detector: FittedDetector) -> Measurements:
    config, night = detector.config, run.plan.night
    scores, flag = config.settings.scores, (config.flag_score, config.flag_rate)
    parts = {score: config.parts(score) for score in scores if config.parts(score)}
    seed, calibration = config.settings.seed, detector.calibration
    context = ReportContext.of(scores, parts, *flag, seed, calibration, detector.fits)
    with run.step("reporting", "report_s"):
        tries = history.earlier_tries(run.catalog, night.date, night.is_named)
        return measure(run.plan.job, context, run.catalog, run.executor.map, night.date, tries)


def _compiler_notes(cluster: Cluster) -> list[str]:
    actors = (actor for gang in cluster["gangs"] for actor in gang["actors"])
    faults = {actor["host"]: fault for actor in actors if (fault := actor.get("compiler_fault"))}
    if not faults:
        return []
    return [
        f"The model ran more slowly on {listed(sorted(faults))}, because raybatch's kernels could "
        f"not be compiled ({faults[min(faults)]}). Install a C compiler that has OpenMP, such as "
        "gcc."
    ]


def _notes(plan: Plan, detector: FittedDetector) -> list[str]:
    job, notes = plan.job, [*plan.detected, *detector.notes]
    for role, counts in detector.rows.items():
        if counts["failed"]:
            notes.append(
                f"{counts['failed']:,} of {counts['rows']:,} {role} rows could not be scored."
            )
    if job.classifier and job.fit and not (job.calibration or job.detector):
        flag_score = plan.config.flag_score
        effect = (
            f"Rows are therefore flagged by `{flag_score}`, which leaves out its signals"
            if SCORES[flag_score].ignores_classifier
            else "If it was, several times `flag.rate` of ordinary rows can be flagged"
        )
        notes.append(
            "The threshold is set on rows held out of `fit`, which the classifier may have been "
            f"trained on. {effect}. To flag by the classifier at the right rate, name rows that "
            "it has not seen under `calibration`."
        )
    referenced = [
        name for name, dataset in job.datasets.items() if dataset.reference and not dataset.output
    ]
    if referenced and "output" not in detector.schema().names:
        notes.append(
            f"The references of {listed(referenced)} are unused, because no score decodes. For "
            "output quality, add one that does, such as msp, to `scores`."
        )
    if plan.grouped and not plan.finds_groups:
        notes.append(
            "The detector was fitted without groups, so it finds none. "
            "Fit a new one, or set `groups: false`."
        )
    for name, dataset in job.datasets.items():
        ours = [*detector.schema().names, *["group"] * (name in plan.grouped)]
        ours += dataset.model_fields_set & {"output", "time"}
        notes += (
            f"{name} keeps a column `{column}` of its own, so raybatch's is "
            f"`{public_name(column, dataset.keep)}`."
            for column in dict.fromkeys(ours)
            if column in dataset.keep
        )
    if job.detector and plan.catalog.files(ACCEPTED):
        notes.append("The folder's accepted rows are not used, because the job names a `detector`.")
    fitted_on = plan.detector.answer_columns if plan.detector else None
    notes += answers.notes(job, plan.config, fitted_on, FILLED_P_ERROR in detector.fits)
    sources = chain(plan.fitting, *plan.datasets.values())
    notes += dict.fromkeys(note for source in sources for note in source.notes)
    return notes

"""The whole run: plan, find what is left to do, fit, calibrate, score, report."""

import logging
from importlib.metadata import version
from typing import Any

from raybatch import __version__, files
from raybatch.cluster.placement import check_visible
from raybatch.cluster.pool import Pool
from raybatch.cluster.session import session
from raybatch.cluster.tasks import run_tasks
from raybatch.config import Job
from raybatch.detector import storage
from raybatch.errors import JobError, RunError
from raybatch.pipeline.backlog import Backlog
from raybatch.pipeline.clock import Clock
from raybatch.pipeline.costs import pass_costs
from raybatch.pipeline.crew import Crew
from raybatch.pipeline.fitting import fit_detector
from raybatch.pipeline.plan import Plan, make_plan
from raybatch.pipeline.reclaim import reclaim_results
from raybatch.pipeline.repeats import add_repeats
from raybatch.pipeline.reporting import findings, publish_report
from raybatch.pipeline.scoring import score_datasets
from raybatch.pipeline.verify import verify_gang
from raybatch.report import drift
from raybatch.store.lease import Lease
from raybatch.store.output import Output, now

log = logging.getLogger("raybatch")

REPORT_FORMAT = 1
_LIBRARIES = ("numpy", "pyarrow", "ray", "scikit-learn", "torch", "transformers")


def run_job(job: Job, *, address: str | None = None, reclaim: bool = False) -> dict[str, Any]:
    clock = Clock()
    if not job.output:
        raise JobError("The job has no output folder: set `output`, or give -o.")
    plan, output = make_plan(job), Output(job.output)
    versions = {"raybatch": __version__} | {name: version(name) for name in _LIBRARIES}
    facts = {"job": job.settings(), "models": plan.method.checkpoints(), "versions": versions}
    try:
        with output.open(**facts) as lease, session(address):
            check_visible([lease.path, *plan.inputs()])
            with Pool(plan.method.ensemble_size, job.resources) as pool:
                if not plan.earlier:  # nothing is stored, so an actor will be needed
                    pool.start()
                plan = _settle_precision(plan, output, pool)
                agreement = verify_gang(pool, plan.method) if job.resources.verify else None
                report = _score(plan, output, lease, pool, clock)
                if job.repeats > 1:
                    others = [_repeat(plan, n, output, lease, pool, clock) for n in _seeds(job)[1:]]
                    add_repeats(report, others, _seeds(job))
            failure = _unscorable_dataset(report)
            if reclaim and not failure:  # a broken export must not cost the stored results
                lease.activity = "reclaiming stored results"
                reclaim_results(plan, output, lease, run_tasks)
            lease.check()
            cluster = {"gangs": pool.seatings, "rebuilt": pool.rebuilt, "agreement": agreement}
            report |= {"cluster": cluster, "timing": clock.read()}
            publish_report(report, output)
            drift.record_run(output.path("history"), report)
            if failure:
                raise RunError(failure)
    except OSError as error:
        raise RunError(
            f"{error}. Once that is mended, the same command resumes the run."
        ) from error
    return report


def _settle_precision(plan: Plan, output: Output, pool: Pool) -> Plan:
    """`auto` is settled by the first run's devices, and from then on by the manifest."""
    if plan.method.recipe.precision == "auto":
        plan = plan.at_precision(pool.native_precision())
    passes = plan.method.ingredients(plan.passes)
    output.record(precision=plan.method.recipe.precision, passes=passes, checked=plan.checked)
    return plan


def _score(plan: Plan, output: Output, lease: Lease, pool: Pool, clock: Clock) -> dict[str, Any]:
    lease.activity = "reading the corpora"
    with clock.charge(score_s=1):
        backlog = Backlog(plan, output, output.scratch(lease.run), run_tasks)
        output.remember_shards(backlog.known)
        plan.require_calibration(backlog.calibration_rows())  # now, and not only after the fit
        backlog.deliver()

    crew = Crew(plan.method, pool, run_tasks, plan.result_folders(output), lease)
    crew.get_ready(backlog.items)
    roles = "fit", "calibration", "datasets"
    computed = {role: sum(item.to_compute for item in backlog.of(role)) for role in roles}
    with clock.charge(
        fit_s=computed["fit"] + computed["calibration"], score_s=computed["datasets"]
    ):
        backlog.items = crew.sweep(backlog.items)

    with clock.charge(fit_s=1):
        scorer = backlog.detector or fit_detector(plan.method, backlog, crew)
        if warning := plan.require_calibration(scorer.calibration_rows):
            log.warning("%s", warning)
        lease.check()
        if plan.job.detector != output.path("detector"):
            storage.save(scorer, output.path("detector"))

    with clock.charge(score_s=1):
        scored = score_datasets(plan, scorer, backlog, crew, output)

    lease.activity = "reporting"
    with clock.charge(report_s=1):
        found = findings(plan.job, scorer, scored, output, run_tasks)
    head = {"format": REPORT_FORMAT, "run": lease.run, "ended": now()}
    for role, counts in scorer.rows.items():
        found[role] = {**counts, "computed": computed[role]}
    costs = crew.costs.record(plan.method, plan.earlier.get("costs", {}))
    output.record(costs=costs)
    found["passes"] = pass_costs(plan.method, costs)
    return head | {"precision": plan.method.recipe.precision} | found


def _seeds(job: Job) -> list[int]:
    return [(job.seed + n) % 2**32 for n in range(job.repeats)]


def _repeat(
    plan: Plan, seed: int, output: Output, lease: Lease, pool: Pool, clock: Clock
) -> dict[str, Any]:
    """The same job from another seed. Only its report and its models' results are kept."""
    log.info("Again, from seed %d.", seed)
    aside = Output(files.join(output.scratch(lease.run), f"seed-{seed}"), output)
    aside.record()
    return _score(make_plan(plan.job.model_copy(update={"seed": seed})), aside, lease, pool, clock)


def _unscorable_dataset(report: dict[str, Any]) -> str | None:
    for name, figures in report["datasets"].items():
        if figures["rows"] and figures["failed"] == figures["rows"]:
            reason = max(figures["errors"], key=figures["errors"].get)
            return f"No row of the dataset {name} could be scored. Most often: {reason}."
    return None

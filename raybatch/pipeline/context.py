"""What the steps of a run share, and how a run begins and ends."""

import datetime
import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace

from raybatch.cluster.executor import Executor, open_executor
from raybatch.cluster.versions import installed_versions
from raybatch.config import Job
from raybatch.errors import JobError
from raybatch.opening import bring_up_to_date, is_up_to_date, staging
from raybatch.pipeline.failures import logged, posted
from raybatch.pipeline.infer import Scheduler
from raybatch.pipeline.metrics import metered
from raybatch.pipeline.night import telling_late_files
from raybatch.pipeline.plan import Plan, make_plan
from raybatch.pipeline.timing import Clock
from raybatch.pipeline.verify import verify_gang
from raybatch.report import Report
from raybatch.report.schema import Agreement
from raybatch.store.catalog import Catalog
from raybatch.store.data_files import DataFile
from raybatch.store.lease import Lease
from raybatch.store.output import Output
from raybatch.version import __version__

log = logging.getLogger("raybatch")


@dataclass
class Run:
    plan: Plan
    catalog: Catalog
    executor: Executor
    lease: Lease
    clock: Clock
    scratch: str
    reclaims: bool
    agreement: Agreement | None
    publish_metrics: Callable[[Report], None]
    notes: list[str] = field(default_factory=list)  # for the report
    used_keys: list[DataFile] = field(default_factory=list)  # of the rows that get no scores
    used_results: set[str] = field(default_factory=set)  # partitions of the store
    scheduler: Scheduler = field(init=False)

    def __post_init__(self) -> None:
        plan, root = self.plan, self.catalog.output.results_root
        self.scheduler = Scheduler(plan.config, self.executor, root, plan.partitions, self.lease)
        self.used_results.update(plan.partitions.values())

    @contextmanager
    def step(self, activity: str, stage: str) -> Iterator[None]:
        """Show `activity` in `raybatch status`, and charge the time to a stage of `timing`."""
        self.lease.check()
        self.lease.activity = activity
        with self.clock.charge(**{stage: 1}):
            yield

    def warn(self, sentence: str) -> None:
        """Say it now, and again in the report's notes."""
        log.warning("%s", sentence)
        self.notes.append(sentence)


@contextmanager
def open_run(
    job: Job, date: str | datetime.date | None, address: str | None, *, reclaim: bool
) -> Iterator[Run]:
    """Plan the job, start the executor and claim the output folder.

    They come in that order, so that a job that its models cannot run is refused before the folder
    is touched. However the run ends, its log, manifest, metrics and webhook say so.
    """
    clock = Clock()
    if not job.output:
        raise JobError("The job has no output folder: set `output`, or give -o.")
    output = Output(job.output)
    with ExitStack() as stack:
        log_as = stack.enter_context(logged(output))
        stack.enter_context(posted(job.alert.webhook_env if job.alert else None, job.output))
        plan = _plan(job, date, output)
        with ExitStack() as workers:
            executor = workers.enter_context(_executor(plan, address))
            lease = stack.enter_context(_claim(plan, output))
            catalog = stack.enter_context(staging(output, lease))
            stack.enter_context(workers.pop_all())  # the workers end before the claim does
        publish_metrics = stack.enter_context(metered(output, lease, clock))
        log_as(lease.run)
        executor.check_visible([lease.path])
        # A command may have committed since the plan, which holds the accepted rows of before.
        if plan.catalog.version != catalog.version:
            plan = replace(make_plan(plan.job, catalog), night=plan.night, earlier=plan.earlier)
        plan = _settle_precision(plan, output, executor)
        agreement = verify_gang(executor, plan.config) if job.resources.verify else None
        scratch = output.scratch(lease.run)
        yield Run(
            plan, catalog, executor, lease, clock, scratch, reclaim, agreement, publish_metrics
        )


def _plan(job: Job, date: str | datetime.date | None, output: Output) -> Plan:
    output.refuse_if_busy()
    if not is_up_to_date(output):
        with output.lease() as lease:
            bring_up_to_date(output, lease)
    with telling_late_files(job, date, catalog := Catalog(output)):
        plan = make_plan(job, catalog, date)
    plan.warn()
    plan.check_keys()
    if not plan.repeats_the_last_run:
        plan.try_functions()
    return plan


@contextmanager
def _executor(plan: Plan, address: str | None) -> Iterator[Executor]:
    members = plan.config.ensemble_size
    with open_executor(plan.uses_ray(address), plan.job.resources, address, members) as executor:
        executor.check_visible(plan.inputs())
        if plan.config.runs_locally(plan.passes) and not plan.earlier:
            # Nothing is stored, so the workers import their libraries while we import torch.
            executor.start("raybatch.pipeline.run")
        plan.check_models(address)
        yield executor


def _claim(plan: Plan, output: Output) -> AbstractContextManager[Lease]:
    return output.open(
        job=plan.job.as_json(),
        date=plan.night.date,
        models=plan.config.models.identities(),
        code=plan.config.code_digests,
        hashed=plan.hashed(),
        can_answer=dict(plan.config.can_answer),
        seeds=sorted({*output.manifest().get("seeds", ()), plan.config.settings.seed, *plan.seeds}),
        versions={"raybatch": __version__} | installed_versions(),
    )


def _settle_precision(plan: Plan, output: Output, executor: Executor) -> Plan:
    """`auto` is settled by the first run's devices, and from then on by the manifest."""
    if not plan.passes:  # no model runs, so there is nothing to settle
        return plan.at_precision("float32")
    if not plan.config.runs_locally(plan.passes):
        output.record(passes=plan.config.fingerprint_fields(plan.passes), checked=plan.checked)
        return plan.at_precision("float32")
    if plan.config.settings.precision == "auto":
        plan = plan.at_precision(executor.native_precision())
    passes = plan.config.fingerprint_fields(plan.passes)
    output.record(precision=plan.config.settings.precision, passes=passes, checked=plan.checked)
    return plan

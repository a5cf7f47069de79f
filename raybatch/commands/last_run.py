"""What a folder holds of the last run that was committed. None of it needs a corpus or a model."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import cast

import pyarrow as pa

from raybatch import files
from raybatch.config import Job
from raybatch.detector.storage import SavedDetector
from raybatch.errors import DamagedError, JobError
from raybatch.report import Report
from raybatch.report.context import ReportContext
from raybatch.store.catalog import Catalog
from raybatch.store.data_files import DataFile, read_file


@dataclass(frozen=True)
class LastRun:
    catalog: Catalog
    job: Job
    report: Report  # less the fields that come from the rows
    context: ReportContext

    def read(self, file: DataFile, columns: Collection[str] | None = None) -> pa.Table:
        """A file of `rows`. If it is damaged, the error gives the remedy."""
        try:
            return read_file(file, columns)
        except DamagedError as error:
            remedy = "Restore it, or run the job again" if file.last_seen else "Run the job again"
            raise JobError(f"{error} {remedy}.") from error


def whole_report(run: LastRun) -> Report:
    """What `report.json` holds. Converting an older format has staged a new one."""
    output, staged = run.catalog.output, run.catalog.staged.path("report.json")
    report = files.read_json(staged) if files.exists(staged) else output.read_json("report.json")
    if report.get("run") != run.report["run"]:
        raise JobError(f"{output.root} has lost its report.json. Run `raybatch report` on it.")
    return cast(Report, report)


def last_run(catalog: Catalog) -> LastRun:
    """A later run that failed, was killed or is still at work has changed none of it."""
    output, state = catalog.output, catalog.state
    output.require_a_run()
    if "report" not in state:
        if catalog.is_read_only:  # or else the claim is this command's
            output.refuse_if_busy()
        error = output.manifest().get("error")
        raise JobError(
            f"The last run in {output.root} {f'failed ({error})' if error else 'was interrupted'}, "
            "and none has finished. Run the job again: it resumes, and writes the reports."
        )
    if not (detector := SavedDetector.find(output.path("detector"))):
        raise JobError(f"{output.root} has lost its detector. Run the job again.")
    report = cast(Report, state["report"])
    context = ReportContext.of(
        report["scores"],
        report["parts"],
        report["flag"]["score"],
        report["flag"]["rate"],
        state["recipe"]["seed"],
        detector.calibration(),
        detector.fits(),
    )
    return LastRun(catalog, Job.model_validate(state["manifest"]["job"]), report, context)

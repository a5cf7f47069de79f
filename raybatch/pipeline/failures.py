"""What a run that fails leaves behind: a log, or for `status` the reason that it was refused."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from raybatch import __version__
from raybatch.config import Job
from raybatch.config.loading import JobSource, load_job, named_output
from raybatch.errors import JobError, explained
from raybatch.store.output import Output
from raybatch.store.run_log import run_log

log = logging.getLogger("raybatch")


def load_for_run(source: JobSource, overrides: Sequence[str], output: str | None) -> Job:
    """As `load_job`, but `status` learns of a refusal."""
    try:
        return load_job(source, overrides, output)
    except JobError as error:
        if folder := named_output(source, overrides, output):
            Output(folder).record_refusal(error)
        raise


@contextmanager
def logged(output: Output) -> Iterator[Callable[[str], None]]:
    """Gives a function for the run's id, once it holds the folder. Any failure is then logged."""
    paths = []

    def log_as(run: str) -> None:
        paths.append(output.log(run))
        write_to(output.log(run))
        log.debug("Run %s of raybatch %s.", run, __version__)

    with run_log() as write_to:
        try:
            yield log_as
        except Exception as error:
            failure, trace = explained(error), traceback.format_exc()
            if failure.quoted:
                trace = trace.replace(failure.quoted, "…")
            log.debug("The run failed.\n%s", trace)
            if paths:
                failure.args = (f"{str(failure).rstrip('.')}. The run's log is {paths[0]}",)
            else:
                output.record_refusal(failure)
            if failure is error:
                raise
            raise failure from error
        log.debug("Done.")

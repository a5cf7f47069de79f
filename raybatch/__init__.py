"""Find the rows of a corpus that a text model was not built for.

The public interface is what this module names. Everything below it may change.
"""

import datetime
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from raybatch.errors import JobError, RunError
from raybatch.version import __version__

if TYPE_CHECKING:
    from raybatch.api.detector import Detector
    from raybatch.api.folder import OutputFolder

# Without `open`, so that `from raybatch import *` leaves Python's own alone.
__all__ = ["Detector", "JobError", "RunError", "__version__", "ray_session", "run"]


def run(
    job: str | os.PathLike[str] | Mapping[str, Any],
    output: str | os.PathLike[str] | None = None,
    *,
    overrides: Sequence[str] = (),
    address: str | None = None,
    reclaim: bool = False,
    date: str | datetime.date | None = None,
) -> dict[str, Any]:
    """Run a job file, or a mapping with the same keys, and return what `report.json` holds.

    In a mapping, a corpus may have a `table` of rows in place of its `path`.
    The other arguments are `raybatch run`'s `-o`, `--set`, `--address`, `--reclaim` and `--date`.
    Raises `JobError` if the job or its input is wrong, and `RunError` if the run fails. An alert
    raises nothing: it is in the report's `alerts`.
    """
    from raybatch.pipeline.failures import load_for_run
    from raybatch.pipeline.run import run_job

    folder = None if output is None else os.fspath(output)
    loaded = load_for_run(job, overrides, folder)
    return dict(run_job(loaded, address=address, reclaim=reclaim, date=date))


def open(output: str | os.PathLike[str]) -> "OutputFolder":
    """Open an output folder, on a disk or in S3, for its `.report` and its `.rows(...)`.

    A notebook shows it as the report's page. It needs no corpus and no model, and runs none of the
    job's code. Raises `JobError` if no run has finished there.
    """
    from raybatch.api.folder import OutputFolder

    return OutputFolder(os.fspath(output))


@contextmanager
def ray_session(address: str | None = None) -> Iterator[None]:
    """Connect to the Ray cluster at `address` for a `with` block, or start a private Ray for it.

    Unlike a bare `ray.init()`, the private one listens only on loopback and calls no other host.
    A connection that is open already is used, and left open. Ray Data's usage statistics are
    turned off for the rest of the process.
    """
    from raybatch.cluster.session import session

    # Else Ray Data asks a Prometheus server for figures, which it adds to Ray's usage statistics.
    os.environ.setdefault("RAY_DATA_USAGE_DISABLED", "1")
    with session(address):
        yield


def __getattr__(name: str) -> Any:
    """`Detector` is imported on first use, so that the command line starts at once."""
    if name != "Detector":
        raise AttributeError(f"module 'raybatch' has no attribute '{name}'")
    from raybatch.api.detector import Detector

    return Detector

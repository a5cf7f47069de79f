"""The two ways a command fails. Each message names the cause and the remedy."""


class RaybatchError(Exception):
    """A failure that is explained by its message alone, with no traceback."""

    exit_status = 1


class JobError(RaybatchError):
    """The job or its input is wrong. Running it again unchanged cannot help."""

    exit_status = 2


class DamagedError(JobError):
    """A stored file is not as it was written. A run that can make it again does so."""


class RunError(RaybatchError):
    """The run failed. The same command resumes it."""


class StoreError(RunError, OSError):
    """A disk or an object store failed, and not the file. Another try may work."""


def explained(error: Exception) -> RaybatchError:
    """Any failure as one of ours."""
    if isinstance(error, RaybatchError):
        return error
    if isinstance(error, OSError):
        return RunError(f"{error}. Once that is mended, the same command resumes the work.")
    cause = next(iter(str(error).strip().splitlines()), "")
    return RunError(f"Unexpected {type(error).__name__}: {cause} (--debug shows the traceback).")

"""The two ways a command fails. Each message names the cause and the remedy."""


class RaybatchError(Exception):
    """A failure that is explained by its message alone, with no traceback."""

    exit_status = 1


class JobError(RaybatchError):
    """The job or its input is wrong. Running it again unchanged cannot help."""

    exit_status = 2


class RunError(RaybatchError):
    """The run failed. The same command resumes it."""

"""The two ways a command fails. Each message names the cause and the remedy."""

import errno
import re

ALERT_FIRED, INTERRUPTED = 3, 130  # the exit statuses besides those of the errors below

# Arrow names each error of S3. Those that are left out here are answers that would come again.
_S3_OUTAGE = re.compile(
    r"AWS Error (?!ACCESS_DENIED|INVALID_|MISSING_|NO_SUCH_(?!UPLOAD)|RESOURCE_NOT_FOUND"
    r"|SIGNATURE_|UNKNOWN \(HTTP status (30\d|40[0134])\))"
)


class RaybatchError(Exception):
    """A failure that is explained by its message alone, with no traceback."""

    exit_status = 1
    quoted = ""  # a part of the message that may be a row's content

    @property
    def recorded(self) -> str:
        """The message as a file may hold it."""
        return str(self).replace(self.quoted, "not recorded") if self.quoted else str(self)


class JobError(RaybatchError):
    """The job or its input is wrong. Running it again unchanged cannot help."""

    exit_status = 2


class DamagedError(JobError):
    """A stored file is not as it was written. A run that can make it again does so."""


class NoFilesError(JobError):
    """A corpus's path leads to no file."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path


class RunError(RaybatchError):
    """The run failed. The same command resumes it."""


class StoreError(RunError, OSError):
    """A disk or an object store failed, and not the file. Another try may work."""


def is_outage(error: Exception) -> bool:
    """Whether a disk or an object store failed, and not the path, the permissions or the file."""
    is_broken = getattr(error, "errno", None) in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)
    return is_broken or isinstance(error, StoreError) or is_s3_outage(error)


def is_s3_outage(error: Exception) -> bool:
    return bool(_S3_OUTAGE.search(str(error)))


def access_error(what: str, error: Exception) -> RaybatchError:
    """`what` could not be done with a path: exit 1 in an outage, and otherwise exit 2."""
    return (StoreError if is_outage(error) else JobError)(f"{what}: {error}")


def explained(error: Exception) -> RaybatchError:
    """Any failure as one of ours."""
    if isinstance(error, RaybatchError):
        return error
    if isinstance(error, OSError):
        return RunError(f"{error}. Once that is mended, the same command resumes the work.")
    cause = next(iter(str(error).strip().splitlines()), "")
    return RunError(f"Unexpected {type(error).__name__}: {cause} (--debug shows the traceback).")

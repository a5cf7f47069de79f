"""Running a job through Ray's job server."""

import asyncio
import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from raybatch.cluster.bundle import JOB_FILE, Bundle
from raybatch.cluster.join import token_refused
from raybatch.cluster.ray_compat import JobClient
from raybatch.errors import JobError, RunError

ENTRY_POINT = f"python -m raybatch run {JOB_FILE} --address auto"


@dataclass(frozen=True)
class Submission:
    client: JobSubmissionClient
    id: str

    @property
    def hint(self) -> str:
        where = f"--address {self.client.get_address()} {self.id}"
        return f"Follow it: ray job logs --follow {where}\nStop it:   ray job stop {where}"

    def follow(self, show: Callable[[str], None]) -> int:
        """Pass the job's log to `show` until the job ends, and return its exit status."""
        try:
            asyncio.run(self._stream(show))
            while not (info := self.client.get_job_info(self.id)).status.is_terminal():
                time.sleep(1)
        except (OSError, RuntimeError, aiohttp.ClientError) as error:
            raise RunError(
                f"Lost the job server ({error}). The job may still be running.\n{self.hint}"
            ) from error
        if info.status == JobStatus.STOPPED:
            raise RunError(f"The job {self.id} was stopped. The same command resumes it.")
        if info.driver_exit_code is None:
            raise RunError(f"The cluster could not run the job {self.id}: {info.message}")
        code = int(info.driver_exit_code)
        return code if code >= 0 else 128 - code  # killed by a signal, as a shell would put it

    async def _stream(self, show: Callable[[str], None]) -> None:
        async for text in self.client.tail_job_logs(self.id):
            show(text)


def submit(bundle: Bundle, url: str) -> Submission:
    """Start the job. Nothing of this process's environment goes with it."""
    if not url.startswith(("http://", "https://")):
        raise JobError(
            f"'{url}' is not a job server's URL, such as http://127.0.0.1:8265. "
            "To join a cluster by its host:port, use `raybatch run --address`."
        )
    for chatty in ("dashboard_sdk", "job.sdk"):
        logging.getLogger(f"ray.dashboard.modules.{chatty}").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch, _explained(url):
        archive = Path(scratch, "bundle.zip")
        bundle.write(archive)
        client = JobClient(url)
        command = ENTRY_POINT + (f" --date {bundle.date}" if bundle.date else "")
        sent = client.submit_job(entrypoint=command, runtime_env={"working_dir": str(archive)})
    return Submission(client, sent)


@contextmanager
def _explained(url: str) -> Iterator[None]:
    try:
        yield
    except AuthenticationError as error:
        raise token_refused(url) from error
    except ConnectionError as error:
        raise RunError(
            f"No job server answers at {url}. Its port is usually 8265, on the cluster's head or "
            f"at the near end of a tunnel. The cause: {error.__context__ or error}"
        ) from error
    except (OSError, RuntimeError, KeyError, ValueError) as error:
        raise RunError(f"{url} did not take the job. Is it Ray's job server? {error}") from error

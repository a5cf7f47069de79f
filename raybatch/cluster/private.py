"""A Ray of one's own: on loopback, talking to no one, and gone afterwards.

Left to its defaults, a local Ray listens on the machine's address and asks cloud metadata
services where it is, even with usage statistics and the dashboard off.
"""

import secrets
import site
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import ray

from raybatch.cluster import ray_compat
from raybatch.errors import RunError

# Ray's sockets lie some 80 characters below the temporary folder, and their paths may have 103.
_LONGEST_TEMP_ROOT = 20

# Reads until its pipe closes, which the kernel sees to even if we are killed. It tries twice to
# remove the folder, because processes that are dying with us may still be writing logs.
_JANITOR = """
read -r _
[ -s "$0/agents" ] && kill -9 $(cat "$0/agents")
rm -rf -- "$0" || { sleep 5; rm -rf -- "$0"; }
"""


@contextmanager
def private_ray() -> Iterator[None]:
    workers = {"env_vars": {"HOME": str(Path.home())}}  # for the model cache and credentials
    with scratch_folder() as folder, ray_compat.loopback_only():
        try:
            with ray_compat.environment(client_settings(folder) | daemon_settings(folder)):
                ray_compat.reload_settings()
                _start(folder, workers)
            with _agents_listed(folder):
                try:
                    yield
                finally:  # while they are listed, as we may be killed during this too
                    ray.shutdown(wait_for_processes=True)
        finally:
            ray.shutdown(wait_for_processes=True)
            ray_compat.reload_settings()


def _start(folder: Path, workers: dict[str, Any]) -> None:
    try:
        ray_compat.start_on_loopback(folder, workers)
    except Exception as error:  # Ray raises the bare class when a node is slow to start
        raise RunError(f"Ray did not start; is the machine overloaded? It said: {error}") from error


def client_settings(folder: Path) -> dict[str, str]:
    """The environment of every process of a private cluster, with a fresh token."""
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # else 127.0.0.1 becomes the machine's address
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled:",  # else it reports that reporting is off
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(folder),
        "RAY_worker_niceness": "0",  # else any other busy program starves the models
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def daemon_settings(folder: Path) -> dict[str, str]:
    """A home in which Ray finds a cluster description, and so asks no metadata service for one."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for this user alone. It goes, with Ray's agents, however this process ends."""
    root = tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="rb-", dir=root if len(root) <= _LONGEST_TEMP_ROOT else "/tmp")
    with subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield Path(folder)


@contextmanager
def _agents_listed(folder: Path) -> Iterator[None]:
    """The kernel ends Ray's daemons with us, but their children would linger for over a minute."""
    listing = folder / "agents"
    # Not the workers: they come and go, so their ids could be another process's by then.
    agents = [p for p in psutil.Process(ray_compat.raylet_pid()).children() if "Agent" in p.name()]
    listing.write_text(" ".join(str(agent.pid) for agent in agents))
    try:
        yield
    finally:
        listing.unlink(missing_ok=True)

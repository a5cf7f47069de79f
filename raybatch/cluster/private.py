"""A Ray of one's own: on loopback, talking to no one, and gone afterwards.

Left to its defaults, a local Ray listens on the machine's address and asks cloud metadata
services where it is, even with usage statistics and the dashboard off.
"""

import logging
import os
import secrets
import site
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node
from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

from raybatch.errors import RunError

LOOPBACK = "127.0.0.1"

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
    with scratch_folder() as folder, loopback_only():
        try:
            with (
                patch.dict(os.environ, client_settings(folder) | daemon_settings(folder)),
                _no_extras(),
            ):
                reload_settings()
                _start(folder, workers)
            with _agents_listed(folder):
                yield
        finally:
            ray.shutdown(wait_for_processes=True)
            reload_settings()


def _start(folder: Path, workers: dict[str, Any]) -> None:
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            runtime_env=workers,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=LOOPBACK,
            _temp_dir=str(folder),
            _skip_env_hook=True,
            # Workers started ahead of time have the daemons' HOME, so would go unused.
            _system_config={
                "enable_worker_prestart": False,
                "prestart_worker_first_driver": False,
            },
        )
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


def loopback_only() -> AbstractContextManager[object]:
    """What RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 does, for a process that has imported Ray."""
    return patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False)


def _no_extras() -> AbstractContextManager[object]:
    """Leave out the usage reporter, the autoscaler and the log relay, which double the start.

    `ray.init` has no switch for them. Should Ray rename one, it merely starts again.
    """
    starters = ("start_api_server", "start_monitor", "start_log_monitor")
    skipped: dict[str, Any] = dict.fromkeys(starters, lambda *_, **__: None)
    return patch.multiple(Node, create=True, **skipped)


def reload_settings() -> None:
    """Ray reads its token and settings once a process; make it look at the environment again."""
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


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
    raylet = ray._private.worker.global_worker.node.all_processes["raylet"][0].process
    listing = folder / "agents"
    # Not the workers: they come and go, so their ids could be another process's by then.
    agents = [p for p in psutil.Process(raylet.pid).children() if "Agent" in p.name()]
    listing.write_text(" ".join(str(agent.pid) for agent in agents))
    try:
        yield
    finally:
        listing.unlink(missing_ok=True)

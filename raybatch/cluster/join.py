"""Joining a cluster that is already up.

Ray retries a wrong address for minutes, so each likely mistake is looked for first.
"""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray.exceptions import AuthenticationError, RpcError

import raybatch
from raybatch.cluster.private import loopback_only, reload_settings
from raybatch.errors import JobError, RunError

PACKAGE = Path(raybatch.__file__).parent
CONNECT_TIMEOUT_S = 5
CLIENT_PORT = 10001

_IMPATIENT = {"RAY_py_gcs_connect_timeout_s": "2", "RAY_gcs_rpc_server_connect_timeout_s": "2"}


@contextmanager
def joined(address: str) -> Iterator[None]:
    address = _running_here() if address == "auto" else address
    host, port = _host_and_port(address)
    try:
        socket.create_connection((host, port), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise RunError(f"No Ray cluster answers at {address}: {error}.") from error
    try:
        # Ray would put the machine's outside address in the place of a loopback one.
        with loopback_only() if host in ("localhost", "127.0.0.1", "::1") else nullcontext():
            _connect(address)
        yield
    finally:
        ray.shutdown()


def token_refused(address: str) -> JobError:
    return JobError(
        f"The token for the cluster at {address} is missing or wrong. Set RAY_AUTH_TOKEN to what "
        "`ray get-auth-token` prints on its head, or RAY_AUTH_MODE=disabled if it has none."
    )


def _connect(address: str) -> None:
    package = {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"]}
    # A submitted job has been given the package by whoever submitted it.
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    try:
        reload_settings()
        # Without a token, Ray's client would abort the whole process.
        ensure_token_if_auth_enabled(create_token_if_missing=False)
        if not address.startswith("ray://"):
            _check_this_is_a_node(address)
        with patch.dict(os.environ):
            ray.init(
                address,
                runtime_env=None if submitted else package,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
    except AuthenticationError as error:
        raise token_refused(address) from error
    except (ConnectionError, RuntimeError) as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from error


def _running_here() -> str:
    try:
        return str(services.get_ray_address_from_environment("auto", None))
    except ConnectionError as error:
        raise RunError(
            "--address auto found no Ray on this machine. Give the head's host:port, "
            "or leave the address out for a private local Ray."
        ) from error


def _host_and_port(address: str) -> tuple[str, int]:
    if address.startswith(("http://", "https://")):
        raise JobError(
            f"{address} is a job server's address: use `raybatch submit JOB --address {address}`."
        )
    wrong = JobError(f"'{address}' is not a Ray address: give auto, host:port or ray://host:port.")
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        port = url.port or (CLIENT_PORT if url.scheme == "ray" else None)
    except ValueError:
        raise wrong from None
    if url.scheme not in ("", "ray") or not url.hostname or not port:
        raise wrong
    return url.hostname, port


def _check_this_is_a_node(address: str) -> None:
    """A driver reaches its cluster through a node on its own machine."""
    try:
        with patch.dict(os.environ, _IMPATIENT):
            reload_settings()
            nodes = services.GcsClient(address=address).get_all_node_info(timeout=CONNECT_TIMEOUT_S)
    except RpcError as error:
        raise RunError(
            f"What answers at {address} is not a Ray head, whose port is usually 6379. "
            "For a job server, use `raybatch submit`."
        ) from error
    finally:
        reload_settings()
    if not services.find_node_ids() & {node.hex() for node in nodes}:
        raise JobError(
            f"This machine is not a node of the cluster at {address}. "
            "Run the command on its head, or use `raybatch submit`."
        )

"""The time for which this process is connected to Ray."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

import raybatch
from raybatch.cluster.private import private_ray, reload_token
from raybatch.errors import JobError, RunError

PACKAGE = Path(raybatch.__file__).parent
CONNECT_TIMEOUT_S = 5
TOKEN_REMEDY = "Set RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the cluster's head."


@contextmanager
def session(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address`, or with none start a private Ray and stop it again.

    A connection that the caller has made already is used as it is, and left open.
    """
    if ray.is_initialized():
        yield
        return
    with _sigterm_restored(), _joined(address) if address else private_ray():
        _unwind_on_sigterm()
        yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    _check_reachable(address)
    # A submitted job has been given the package by whoever submitted it.
    submitted = "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
    reload_token()
    try:
        with patch.dict(os.environ):
            ray.init(
                address,
                runtime_env=None if submitted else {"py_modules": [str(PACKAGE)]},
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
    except AuthenticationError as error:
        raise JobError(f"The cluster at {address} needs its token. {TOKEN_REMEDY}") from error
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise RunError(f"Cannot join the Ray cluster at {address}: {error}") from error
    else:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.scheme in ("http", "https"):
        raise JobError(
            f"{address} is a job server's address: use `raybatch submit JOB --address {address}`."
        )
    try:
        socket.create_connection((url.hostname, url.port), CONNECT_TIMEOUT_S).close()
    except OSError as error:
        raise RunError(f"No Ray cluster answers at {address}: {error}.") from error


def _unwind_on_sigterm() -> None:
    """Leave through every `finally`, without the stack dump that Ray's own handler prints."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@contextmanager
def _sigterm_restored() -> Iterator[None]:
    before = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, before)

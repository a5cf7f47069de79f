"""The time for which this process is connected to Ray."""

from collections.abc import Iterator
from contextlib import contextmanager

import ray

from raybatch.cluster.join import joined
from raybatch.cluster.private import private_ray
from raybatch.cluster.ray_compat import notices_logged
from raybatch.cluster.signals import exit_on_sigterm


@contextmanager
def session(address: str | None) -> Iterator[None]:
    """Connect to the cluster at `address`, or with none start a private Ray and stop it again.

    A connection that the caller has made already is used as it is, and left open.
    """
    if ray.is_initialized():
        yield
        return
    connection = joined(address) if address else private_ray()
    with exit_on_sigterm() as take_back_sigterm, notices_logged(), connection:
        take_back_sigterm()
        yield

"""Light work that needs no model: reading, joining, summing up, and looking at the nodes."""

import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raybatch import files
from raybatch.cluster.shape import Node
from raybatch.errors import JobError, RaybatchError, RunError

T = TypeVar("T")
R = TypeVar("R")


# No CPU is reserved, so that these run even while actors hold every one.
@ray.remote(num_cpus=0, scheduling_strategy="SPREAD")
def _call(function: Any, item: Any) -> Any:
    return function(item)


def run_tasks(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, on the cluster, with about as many calls at a time as it has cores."""
    at_once = max(1, int(ray.cluster_resources().get("CPU", 1)))
    shared = ray.put(function)
    running: deque[Any] = deque()
    for item in items:
        if len(running) >= at_once:
            yield fetch(running.popleft())
        running.append(_call.remote(shared, item))
    while running:
        yield fetch(running.popleft())


def fetch(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        raise own_error(error) or RunError(f"A task failed: {cause_of(error)}") from error


def own_error(error: RayError) -> RaybatchError | None:
    """What a worker raised on purpose. Trying again would only raise it again."""
    cause = error.cause if isinstance(error, RayTaskError) else None
    return cause if isinstance(cause, RaybatchError) else None


def cause_of(error: RayError) -> str:
    """One line, without Ray's traceback."""
    cause = error.cause if isinstance(error, RayTaskError) else error
    return f"{type(cause).__name__}: {next(iter(str(cause).strip().splitlines()), '')}"


def live_nodes() -> dict[str, Node]:
    return {
        node["NodeID"]: Node(node["Resources"].get("CPU", 0), node["Resources"].get("GPU", 0))
        for node in ray.nodes()
        if node["Alive"]
    }


def check_visible(paths: Sequence[str]) -> None:
    """Refuse a path that only the driver can see, before any model loads."""
    looks = [
        _first_unseen.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True)
        ).remote(paths)
        for node in live_nodes()
    ]
    for look in looks:
        if problem := fetch(look):
            raise JobError(
                f"{problem}. Corpora, model folders and the output must be where every node "
                "can reach them: on a shared file system, or in S3."
            )


@ray.remote(num_cpus=0)
def _first_unseen(paths: Sequence[str]) -> str | None:
    node = f"The node {socket.gethostname()} ({ray.util.get_node_ip_address()})"
    for path in paths:
        try:
            if not files.exists(path):
                return f"{node} cannot see {path}"
        except OSError as error:
            return f"{node} cannot read {path}: {error}"
    return None

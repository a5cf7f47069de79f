"""Light work that needs no model: reading, joining, summing up."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from raybatch.errors import RaybatchError, RunError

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

"""The driver's handle on one gang: a placement group, its actors, and the call they are in.

A gang is never used again after an error. A member that has raised leaves its peers inside a
collective, and its next call would pair with that one and return wrong numbers as a success.
"""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import (
    placement_group,
    placement_group_table,
    remove_placement_group,
)
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raybatch.cluster.actor import Actor, Heartbeat
from raybatch.cluster.nodes import live_nodes, probes
from raybatch.cluster.shape import Shape, threads_on
from raybatch.cluster.tasks import cause_of, own_error
from raybatch.cluster.worker import WorkerInfo
from raybatch.config.schema import Resources

HEARTBEAT_S = 0.5
SETUP_FACTOR = 10  # starting and loading give no heartbeat, and may take this many timeouts
_SWITCHES = "RAYBATCH_KERNELS", "RAYBATCH_CUDA_GRAPHS"  # which actors take from the driver


class GangFailure(Exception):
    """A member raised, died, froze or was cut off."""


class Gang:
    """Nothing here blocks: `poll` moves the gang through the calls that were queued for it."""

    def __init__(self, shape: Shape, wanted: Resources) -> None:
        self._shape, self._wanted, self._timeout_s = shape, wanted, wanted.timeout_s
        self._actors: list[Any] = []
        self._nodes: list[str] = []  # of each actor
        self._calls: list[Any] = []
        self._steps: deque[Callable[[], None]] = deque([self._spawn, self._join])
        self.workers: list[WorkerInfo] = []
        self.results: list[Any] = []  # of the last call, for each actor
        self._reserve()

    @property
    def placed(self) -> bool:
        return bool(self._actors)

    @property
    def backend(self) -> str | None:
        if len(self.workers) < 2:
            return None
        return "nccl" if all(info.device == "cuda" for info in self.workers) else "gloo"

    def call(self, method: str, *arguments: Any, setup: bool = False) -> None:
        """Queue a call to every actor."""

        def step() -> None:
            calls = [getattr(actor, method).remote(*arguments) for actor in self._actors]
            self._begin(calls, self._timeout_s * (SETUP_FACTOR if setup else 1))

        self._steps.append(step)

    def poll(self) -> bool:
        """Whether every queued call has ended. Raises `GangFailure` if one cannot."""
        while True:
            ended, self.waiting = ray.wait(self._calls, num_returns=len(self._calls), timeout=0)
            self._raise_errors(ended)
            if self.waiting:
                self._watch()
                return False
            self.results = ray.get(self._calls)
            if not self._steps:
                return True
            self._steps.popleft()()

    def close(self) -> None:
        for actor in self._actors:
            ray.kill(actor)
        remove_placement_group(self._group)

    def _begin(self, calls: list[Any], patience_s: float) -> None:
        self._calls = self.waiting = calls
        self._patience_s = patience_s
        self._moved = self._asked = time.monotonic()
        self._asking: dict[int, Any] = {}
        self._heartbeats: dict[int, Heartbeat] = {}
        self.rows_done = 0

    def _reserve(self) -> None:
        """Ask for room on nodes that answer. Once Ray asks a silent one, it places nothing else."""
        shape, self._avoided = self._shape, probes.silent()
        bundle = {"CPU": shape.cpus} | ({"GPU": shape.gpus} if shape.gpus else {})
        labels = {"ray.io/node-id": f"!in({','.join(self._avoided)})"} if self._avoided else {}
        self._group = placement_group(
            [bundle] * shape.actors, strategy="PACK", bundle_label_selector=[labels] * shape.actors
        )
        self._begin([self._group.ready()], float("inf"))

    def _spawn(self) -> None:
        places = placement_group_table(self._group)["bundles_to_node_id"]
        self._nodes, live = [places[bundle] for bundle in range(self._shape.actors)], live_nodes()
        switches = {name: os.environ[name] for name in _SWITCHES if name in os.environ}
        self._actors = [
            Actor.options(  # type: ignore[attr-defined]
                num_cpus=self._shape.cpus,
                num_gpus=self._shape.gpus,
                # With an environment of its own, it takes no process that the tasks have ready.
                runtime_env={"env_vars": {"RAYBATCH_ACTOR": "1", **switches}},
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, bundle),
            ).remote()
            for bundle in range(self._shape.actors)
        ]
        threads = (threads_on(live.get(node), self._shape, self._wanted) for node in self._nodes)
        calls = [actor.start.remote(next(threads), self._wanted.device) for actor in self._actors]
        self._begin(calls, self._timeout_s * SETUP_FACTOR)

    def _join(self) -> None:
        self.workers = self.results
        if self.backend:
            terms = len(self._actors), self.backend
            calls = [a.join.remote(self._actors[0], r, *terms) for r, a in enumerate(self._actors)]
            self._begin(calls, self._timeout_s * SETUP_FACTOR)

    def _raise_errors(self, ended: list[Any]) -> None:
        errors = {}
        for rank, call in enumerate(self._calls):
            try:
                if call in ended:
                    ray.get(call)
            except RayError as error:
                if refusal := own_error(error):
                    raise refusal from error
                errors[rank] = error
        if errors:
            # The peers of a member that died raise too; its death is the cause.
            rank = min(errors, key=lambda r: isinstance(errors[r], RayTaskError))
            cause = errors[rank]
            raise GangFailure(f"{self._name(rank)} failed: {cause_of(cause)}") from cause

    def _watch(self) -> None:
        now = time.monotonic()
        if not self.placed and self._avoided != probes.silent():
            self.close()
            self._reserve()
        if not self.placed or now - self._asked < HEARTBEAT_S:
            return
        for rank, node in enumerate(self._nodes):
            if probes.is_lost(node):
                raise GangFailure(f"{self._name(rank)} is on a host that no longer answers")
        # Time that the driver itself spent elsewhere, or asleep, is not held against the gang.
        self._moved += max(0, now - self._asked - 4 * HEARTBEAT_S)
        self._asked = now
        silent = [rank for rank in range(len(self._actors)) if not self._take_heartbeat(rank, now)]
        self.rows_done = self._heartbeats.get(0, Heartbeat(0, 0)).rows
        if now - self._moved > self._patience_s:
            raise GangFailure(
                f"{self._name(silent[0]) if silent else 'The gang'} made no progress for "
                f"{self._patience_s:g} s (see resources.timeout_s)"
            )

    def _take_heartbeat(self, rank: int, now: float) -> bool:
        """Whether the actor has answered. If so, it is asked again."""
        if rank in self._asking:
            if not ray.wait([self._asking[rank]], timeout=0)[0]:
                return False
            try:
                heartbeat = ray.get(self._asking[rank])
            except RayError as error:
                raise GangFailure(f"{self._name(rank)} failed: {cause_of(error)}") from error
            if heartbeat != self._heartbeats.setdefault(rank, heartbeat):
                self._heartbeats[rank], self._moved = heartbeat, now
        self._asking[rank] = self._actors[rank].heartbeat.remote()
        return True

    def _name(self, rank: int) -> str:
        return f"Actor {rank}" + (f" on {self.workers[rank].host}" if self.workers else "")

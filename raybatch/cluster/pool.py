"""As many gangs as the cluster has room for, fed one item at a time and rebuilt when they fail."""

import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import numpy as np
import ray

from raybatch.cluster.gang import Gang, GangFailure
from raybatch.cluster.lanes import Lanes
from raybatch.cluster.member import Loader, Work
from raybatch.cluster.placement import live_nodes
from raybatch.cluster.shape import choose_shape
from raybatch.config.schema import Resources
from raybatch.errors import RunError
from raybatch.models.spec import Precision
from raybatch.passes import Pass

log = logging.getLogger("raybatch")

T = TypeVar("T")

TRIES = 3
RECOUNT_S = 1  # how often the nodes are counted
SAY_WAITING_S = 5
PLACING_S = 2  # free resources are reserved well within this


@dataclass
class _Post:
    """A gang, and the items that it has been given, by number: the current one, then the next."""

    gang: Gang
    items: deque[int] = field(default_factory=deque)
    lane: int | None = None
    idle: bool = False


class Pool:
    def __init__(self, members: int, resources: Resources) -> None:
        self._members, self._resources = members, resources
        self._shape = choose_shape(members, resources, list(live_nodes().values()))
        self._posts: list[_Post] = []
        self._setup: tuple[Loader, frozenset[Pass]] | None = None
        self._queue = Lanes(())
        self._failures: Counter[int | None] = Counter()  # by item; None for starts in a row
        self._room, self._counted, self._waiting_since = 0, 0.0, 0.0
        self._most, self._said_waiting = 0, False
        self.rebuilt = 0
        self.seatings: list[dict[str, Any]] = []  # of every gang that has started

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, *_: object) -> None:
        for post in self._posts:
            post.gang.close()

    @property
    def actors_a_gang(self) -> int:
        return self._shape.actors

    def start(self) -> None:
        """Let a gang start in the background, if there is room for it at once."""
        deadline = time.monotonic() + PLACING_S
        while not self._placed() and time.monotonic() < deadline:
            self._tend(1)

    def native_precision(self) -> Precision:
        """What `precision: auto` means on this cluster's devices."""
        while not (seats := [s for post in self._posts for s in post.gang.seats]):
            self._tend(1)
        return "bfloat16" if all(s.precision == "bfloat16" for s in seats) else "float32"

    def get_ready(self, load: Loader, passes: frozenset[Pass], items: int) -> None:
        """Return once the gangs that can start now have loaded their weights."""
        self._setup = load, passes
        for post in self._posts:
            post.gang.call("load", *self._setup, setup=True)
        self._tend(items)
        while not (any(p.idle for p in self._posts) and all(p.idle for p in self._placed())):
            self._tend(items)

    def map(
        self,
        work: Work,
        items: Sequence[T],
        on_progress: Callable[[list[tuple[T, int]]], None],
        lanes: Sequence[int] = (),  # of each item, if they need different weights
    ) -> Iterator[tuple[T, Any]]:
        """Each item with the leader's result. `on_progress` gets the rows done of those begun."""
        shared = ray.put(work)
        self._queue, self._failures, left = Lanes(lanes or [0] * len(items)), Counter(), len(items)
        for post in self._posts:
            post.lane = None
        while left:
            ended = []
            for post in (post for post in self._posts if post.idle):
                if post.items:
                    ended.append((items[post.items.popleft()], post.gang.results[0]))
                lane = post.lane
                if self._deal(post):
                    current, upcoming, *_ = [*(items[n] for n in post.items), None]
                    loads = bool(lanes) and post.lane != lane
                    post.gang.call("run", shared, current, upcoming, setup=loads)
                    post.idle = False
            left -= len(ended)
            if left:
                self._tend(left)
            yield from ended
            on_progress([(items[p.items[0]], p.gang.rows_done) for p in self._posts if p.items])

    def _deal(self, post: _Post) -> bool:
        """Whether the gang has an item to do. It gets one to read ahead, if others can spare it."""
        if not post.items and (lane := self._lane_for(post)) is not None:
            post.lane = lane
            post.items.append(self._queue.take(lane))
        if post.items and post.lane is not None and self._queue.left(post.lane) >= len(self._posts):
            post.items.append(self._queue.take(post.lane))
        return bool(post.items)

    def _lane_for(self, post: _Post) -> int | None:
        return self._queue.choose(post.lane, {other.lane for other in self._posts})

    def _tend(self, items: int) -> None:
        """Keep the right number of gangs, and wait a moment for one of them to end a call."""
        self._grow(items)
        self._poll()
        calls = [call for post in self._posts for call in post.gang.waiting]
        idle = (post for post in self._posts if post.idle)
        if calls and not any(post.items or self._lane_for(post) is not None for post in idle):
            ray.wait(calls, timeout=0.25)
            self._poll()

    def _poll(self) -> None:
        for post in list(self._posts):
            started = bool(post.gang.seats)
            try:
                post.idle = post.gang.poll()
            except GangFailure as failure:
                self._disband(post, failure)
                continue
            if post.gang.seats and not started:
                self._note_seating(post.gang)
            if post.idle:
                del self._failures[None]

    def _disband(self, post: _Post, failure: GangFailure) -> None:
        post.gang.close()
        self._posts.remove(post)
        self._queue.put_back(post.items)
        blamed = post.items[0] if post.items else None
        self._failures[blamed] += 1
        # One lost node can end many gangs at once.
        if self._failures[blamed] >= TRIES * (1 if post.items else self._most):
            raise RunError(f"Gave up after {self._failures[blamed]} tries. {failure}") from failure
        log.warning("%s. Rebuilding the gang.", str(failure).rstrip("."))
        # Idle gangs that were lost with it must not use up the item's other tries.
        for other in (other for other in self._posts if other.idle and not other.items):
            other.gang.call("pulse")
            other.idle = False
        self.rebuilt += 1
        self._counted = 0

    def _grow(self, items: int) -> None:
        now, wanted = time.monotonic(), self._resources
        if now - self._counted > RECOUNT_S:
            self._room, self._counted = self._shape.gangs_on(list(live_nodes().values())), now
        if wanted.actors != "auto":
            gangs = wanted.actors // self._shape.actors
        else:  # a gang that cannot be placed yet is what makes an autoscaler add nodes
            gangs = max(1, self._room + wanted.wait)
        while len(self._posts) < min(gangs, items):
            self._posts.append(_Post(Gang(self._shape, wanted.timeout_s)))
            if self._setup:
                self._posts[-1].gang.call("load", *self._setup, setup=True)
        self._most = max(self._most, len(self._posts))
        self._mind_waiting(now)

    def _mind_waiting(self, now: float) -> None:
        if self._placed():
            self._waiting_since, self._said_waiting = 0.0, False
            return
        if not self._waiting_since:
            self._waiting_since, self._said_waiting = now, False
        waited = now - self._waiting_since
        if not (self._room or self._resources.wait) and waited > SAY_WAITING_S:
            raise RunError(
                f"The nodes that are left have no room for {self._shape}. "
                "Set `resources.wait: true` to wait for new ones."
            )
        if not self._said_waiting and (waited > SAY_WAITING_S or not self._room):
            why = "other work holds them" if self._room else "the cluster has to scale up"
            log.info("Waiting for the resources of %s: %s.", self._shape, why)
            self._said_waiting = True

    def _placed(self) -> list[_Post]:
        return [post for post in self._posts if post.gang.placed]

    def _note_seating(self, gang: Gang) -> None:
        if any(seat.gpu and seat.device == "cpu" for seat in gang.seats):
            log.warning("Ray assigned a GPU that torch cannot use, so the model runs on the CPU.")
        shares = np.array_split(range(self._members), len(gang.seats))
        actors = [
            {"members": share.tolist(), **asdict(seat)}
            for seat, share in zip(gang.seats, shares, strict=True)
        ]
        self.seatings.append({"backend": gang.backend, "actors": actors})

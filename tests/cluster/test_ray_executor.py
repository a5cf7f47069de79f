"""The Ray executor's bookkeeping, on gangs that stand in for actors and fail on demand."""

from contextlib import closing
from itertools import groupby
from types import SimpleNamespace

import pytest

from raybatch import RunError
from raybatch.cluster import ray_executor
from raybatch.cluster.gang import GangFailure
from raybatch.cluster.shape import Node
from raybatch.config.schema import Resources


@pytest.fixture
def gangs(monkeypatch):
    """The gangs started on a cluster of eight GPUs. A dead one fails at its next call."""
    started = []

    class Gang:
        placed, workers, waiting, rows_done, dead, called = True, (), (), 0, False, False

        def __init__(self, shape, timeout_s):
            started.append(self)

        def call(self, method, *arguments, setup=False):
            self.called, self.results = True, arguments[1:2]

        def poll(self):
            if self.called and self.dead:
                raise GangFailure("lost")
            self.called = False
            return True

        def close(self):
            pass

    monkeypatch.setattr(ray_executor, "Gang", Gang)
    monkeypatch.setattr(ray_executor, "live_nodes", lambda: {"a": Node(8, 4), "b": Node(8, 4)})
    monkeypatch.setattr(ray_executor, "ray", SimpleNamespace(put=lambda work: work))
    return SimpleNamespace(started=started, kind=Gang)


def test_idle_gangs_on_a_lost_node_do_not_use_up_a_shards_tries(gangs):
    with closing(ray_executor.RayExecutor(1, Resources())) as executor:
        executor.load(None, frozenset(), tasks=8)
        for gang in gangs.started[:4]:
            gang.dead = True
        assert list(executor.infer(None, ["shard"], lambda _: None)) == [("shard", "shard")]


def test_a_start_that_always_fails_is_tried_three_times_however_large_the_cluster(gangs):
    gangs.kind.dead = True
    with (
        closing(ray_executor.RayExecutor(1, Resources())) as executor,
        pytest.raises(RunError, match="after 3 tries"),
    ):
        executor.load(None, frozenset(), tasks=1)


def queues_of_each_gang(gangs, monkeypatch, queues, actors):
    seen, call = {}, gangs.kind.call

    def watched(self, method, *arguments, setup=False):
        if method == "run":
            seen.setdefault(self, []).append(arguments[1])
        call(self, method, *arguments, setup=setup)

    monkeypatch.setattr(gangs.kind, "call", watched)
    with closing(ray_executor.RayExecutor(1, Resources(actors=actors))) as executor:
        executor.load(None, frozenset(), tasks=len(queues))
        assert (
            sorted(item for item, _ in executor.infer(None, queues, lambda _: 0, queues)) == queues
        )
    return [[queue for queue, _ in groupby(items)] for items in seen.values()]


def test_each_model_goes_to_one_gang_which_takes_it_through_all_its_shards(gangs, monkeypatch):
    visits = queues_of_each_gang(gangs, monkeypatch, sorted([*range(7)] * 5), actors=3)
    assert len(visits) == 3
    assert sorted(queue for queues in visits for queue in queues) == list(range(7))


def test_gangs_that_would_be_idle_share_a_model_with_many_shards(gangs, monkeypatch):
    visits = queues_of_each_gang(gangs, monkeypatch, [0] * 100 + [1] * 100, actors=8)
    assert len(visits) == 8

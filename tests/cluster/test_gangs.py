"""Gangs of real actors, on a two-node cluster with logical GPUs, while things go wrong."""

import os
import signal
from pathlib import Path

import pytest

import raybatch
from raybatch.cluster import ray_executor
from raybatch.cluster.session import session
from raybatch.pipeline.shard_work import ShardWork
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.scores import SCORES
from tests.jobs import assert_same, locally, scores
from tests.servers import two_nodes

pytestmark = pytest.mark.slow

ENSEMBLE_SCORES = [name for name, score in SCORES.items() if score.needs == (ENSEMBLE,)]


@pytest.fixture(scope="module")
def cluster():
    with two_nodes(cpus=1, gpus=1) as nodes, session(nodes.address):
        yield nodes


@pytest.fixture
def job(job, tiny_members, tmp_path):
    """Three members on two GPUs. What one process makes of the job is in `packed`."""
    job |= {"ensemble": {"members": tiny_members}, "scores": ["md_enc", *ENSEMBLE_SCORES]}
    raybatch.run(locally(job), tmp_path / "packed")
    return job


def sabotage(monkeypatch, marks, faults):
    """In mid-shard the second actor meets each of `faults` in turn, one in each of its lives."""

    class Sabotaged(ShardWork):
        def run(self, shard, worker):
            turn = len(list(Path(marks).glob("fault*")))
            if not worker.is_leader and shard.task.role == "datasets.new" and turn < len(faults):
                import torch.distributed as dist

                exchange, calls = dist.all_to_all_single, iter(range(3))

                def faulty(*arguments, **options):
                    if next(calls, None) is None:
                        Path(marks, f"fault{turn}").touch()
                        if faults[turn] == "raise":
                            raise ArithmeticError("a broken kernel")
                        os.kill(os.getpid(), getattr(signal, faults[turn]))
                    return exchange(*arguments, **options)

                dist.all_to_all_single = faulty
            return super().run(shard, worker)

    monkeypatch.setattr("raybatch.pipeline.infer.ShardWork", Sabotaged)


def test_a_gang_across_two_nodes_gives_the_scores_of_packed_members(cluster, job, tmp_path):
    report = raybatch.run(job | {"resources": {"verify": True}})
    [gang] = report["cluster"]["gangs"]
    assert gang["backend"] == "gloo"
    assert [actor["members"] for actor in gang["actors"]] == [[0, 1], [2]]
    assert len({actor["node"] for actor in gang["actors"]}) == 2
    assert report["cluster"]["agreement"]["difference"] < 1e-4
    assert_same(scores(job["output"]), scores(tmp_path / "packed"))


def test_a_member_that_is_killed_or_raises_changes_no_result(cluster, job, tmp_path, monkeypatch):
    sabotage(monkeypatch, tmp_path, ["SIGKILL", "raise"])
    assert raybatch.run(job)["cluster"]["rebuilt"] == 2
    assert_same(scores(job["output"]), scores(tmp_path / "packed"))


def test_a_frozen_member_is_noticed_and_tries_are_bounded(cluster, job, tmp_path, monkeypatch):
    monkeypatch.setattr(ray_executor, "TRIES", 2)
    monkeypatch.setattr("raybatch.cluster.gang.SETUP_FACTOR", 60)
    sabotage(monkeypatch, tmp_path, ["SIGSTOP", "raise"])
    with pytest.raises(raybatch.RunError, match=r"after 2 tries. Actor 1 .* a broken kernel"):
        raybatch.run(job | {"resources": {"timeout_s": 5}})
    [log] = Path(job["output"], "logs").iterdir()
    assert "in faulty" in log.read_text(), "the actor's own traceback"


def test_a_gang_that_can_never_be_placed_is_refused(cluster, job):
    with pytest.raises(raybatch.JobError, match=r"3 actors with a GPU each.* has 2 GPUs"):
        raybatch.run(job | {"resources": {"members_per_actor": 1}})


def test_a_path_that_only_the_driver_sees_is_refused_before_any_actor_starts(
    cluster, job, monkeypatch
):
    monkeypatch.setattr("raybatch.cluster.ray_executor.Gang", None)
    with Path(job["fit"]["path"]).open("rb") as file:
        # Each process has its own /proc/self, and no worker has so many files open.
        descriptor = os.dup2(file.fileno(), 900)
        link = Path(job["output"]).with_name("private.parquet")
        link.symlink_to(f"/proc/self/fd/{descriptor}")
        with pytest.raises(raybatch.JobError, match=f"cannot see {link}"):
            raybatch.run(job | {"fit": str(link)})
    os.close(descriptor)

"""One real cluster that grows, loses nodes and actors, and runs a job that lives in object storage.

A process takes seconds to import torch, so only the last two tests give their actors models.
"""

import logging
import os
import runpy
import signal
import sys
import time
import traceback
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

import raybatch
from raybatch import JobError, RunError, checkpoints, files
from raybatch.cluster import gang, ray_executor, tasks, versions
from raybatch.cluster.actor import Actor
from raybatch.cluster.ray_executor import RayExecutor
from raybatch.cluster.session import session
from raybatch.cluster.tasks import run_tasks
from raybatch.cluster.training import side_by_side
from raybatch.cluster.worker import Worker
from raybatch.config.schema import Resources
from raybatch.models.spec import Spread
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.scores import SCORES
from raybatch.train.run import train
from tests.jobs import assert_same, locally, scores, sentences
from tests.logs import write_rows
from tests.servers import one_node, s3_server
from tests.training import CHECKS, PROMPT, ROWS, loss_by_teacher_forcing

pytestmark = pytest.mark.slow

WORKER = {"num_cpus": 1, "num_gpus": 1}  # the GPU is only logical


@contextmanager
def when_logged(words, act):
    class Listener(logging.Handler):
        def emit(self, record):
            if words in record.getMessage():
                act(record)

    log = logging.getLogger("raybatch")
    log.setLevel(logging.INFO)
    with patch.object(log, "handlers", [Listener()]):
        yield


@contextmanager
def without_models(members, tasks=2, **resources):
    """A loaded executor whose actors are the real ones, less torch."""

    def choose_device(wanted):
        if wanted == "gpu":
            raise JobError("torch cannot use a GPU")
        return "cpu"

    @ray.remote(concurrency_groups={"watch": 1})
    class WithoutTorch(Actor.__ray_actor_class__):
        def start(self, threads, wanted):
            sys.modules["raybatch.engine.engine"] = SimpleNamespace()
            sys.modules["raybatch.models.device"] = SimpleNamespace(
                choose_device=choose_device, native_precision=lambda _: "float32", use_threads=int
            )
            sys.modules["raybatch.models.memory"] = SimpleNamespace(share_allocated=lambda _: 0)
            sys.modules["raybatch.models.kernels"] = SimpleNamespace(
                available=lambda: False, compiler_fault=lambda: None
            )
            return super().start(threads, wanted)

        def join(self, leader, rank, size, *_):
            self._spread = Spread(rank, size)

        def load(self, *_):
            self._worker = Worker(None, "cpu", self._beat, spread=self._spread)

    executor = RayExecutor(members, Resources(**resources))
    with patch.object(gang, "Actor", WithoutTorch), closing(executor):
        executor.load(None, frozenset(), tasks)
        yield executor


def work_of(run):
    return SimpleNamespace(read=lambda task, _: task, run=run, complete=lambda result, _: result)


def nodes_of_gangs(summary):
    return [{actor["node"] for actor in started["actors"]} for started in summary["gangs"]]


@pytest.fixture(scope="module")
def cluster():
    """A head with no CPU. One worker joins when training waits, and one when a gang does."""
    with pytest.MonkeyPatch.context() as environment, s3_server() as s3:
        environment.delenv("XDG_CACHE_HOME", raising=False)
        with one_node(cpus=0) as nodes, session(nodes.address):
            environment.setenv("XDG_CACHE_HOME", str(nodes.home / ".cache"))
            with pytest.raises(JobError) as hasty:
                side_by_side(print, [0], print, wait=False)
            with (
                when_logged("Waiting for the autoscaler", lambda _: nodes.add_node(**WORKER)),
                pytest.raises(RunError) as patient,
            ):
                side_by_side(lambda seed, *_: 1 / seed, [0], print, wait=True)
            with (
                when_logged("the cluster has to scale up", lambda _: nodes.add_node(**WORKER)),
                without_models(2, wait=True) as executor,
            ):
                waited = executor.summary()
            yield SimpleNamespace(
                nodes=nodes, bucket=s3.bucket, hasty=hasty, patient=patient, waited=waited
            )


def test_training_is_refused_on_a_cluster_with_no_worker(cluster):
    assert cluster.hasty.match("add --wait")


def test_training_that_waits_gets_a_worker_and_its_failure_is_told_with_its_seed(cluster):
    assert cluster.patient.match("seed 0 failed: ZeroDivisionError")


def test_a_gang_waits_until_the_cluster_has_grown_to_a_gpu_for_each_member(cluster):
    [started] = cluster.waited["gangs"]
    assert [(a["members"], a["gpu"]) for a in started["actors"]] == [([0], "0"), ([1], "0")]
    assert len(nodes_of_gangs(cluster.waited)[0]) == 2


def test_light_tasks_stay_off_nodes_that_offer_no_cpu(cluster):
    used = set(run_tasks(lambda _: ray.get_runtime_context().get_node_id(), range(12)))
    assert used == {node.node_id for node in cluster.nodes.workers}


def test_a_task_is_tried_again_after_a_store_error_and_only_so_often(cluster, tmp_path):
    def flaky(failures):
        with (tmp_path / str(failures)).open("a") as tries:
            tries.write("x")
            if tries.tell() <= failures:
                raise OSError("AWS Error SLOW_DOWN")
            return tries.tell()

    assert list(run_tasks(flaky, [0, 3])) == [1, 4]
    with pytest.raises(RunError, match="SLOW_DOWN"):
        list(run_tasks(flaky, [4]))


def test_a_node_with_other_libraries_gets_no_light_task(cluster, monkeypatch):
    ours = versions.installed_versions() | {"numpy": "1.0"}
    monkeypatch.setattr(versions, "installed_versions", lambda: ours)
    with pytest.raises(JobError, match=r"numpy [\d.]+, not 1\.0"):
        tasks.check_visible([])
    monkeypatch.setattr(tasks, "_checked", set())  # as if the node had just joined
    with pytest.raises(JobError, match="numpy"):
        next(run_tasks(str, [1]))


def test_a_path_that_only_the_driver_sees_is_refused_before_any_actor_starts(
    cluster, job, monkeypatch
):
    monkeypatch.setattr(ray_executor, "Gang", None)
    with Path(job["fit"]["path"]).open("rb") as file:
        # Each process has its own /proc/self, and no worker has so many files open.
        descriptor = os.dup2(file.fileno(), 900)
        link = Path(job["output"]).with_name("private.parquet")
        link.symlink_to(f"/proc/self/fd/{descriptor}")
        with pytest.raises(JobError, match=rf"^The node .* cannot see {link}\. Corpora"):
            raybatch.run(job | {"fit": str(link)})
    os.close(descriptor)


def test_a_gang_that_can_never_be_placed_is_refused(cluster):
    with pytest.raises(JobError, match=r"3 actors with a GPU each.* has 2 GPUs"):
        RayExecutor(3, Resources(members_per_actor=1))


def test_an_actors_refusal_is_passed_on_and_not_tried_again(cluster):
    with (
        pytest.raises(JobError, match=r"^torch cannot use a GPU$"),
        without_models(1, device="gpu", actors=1),
    ):
        pass


def test_actors_take_the_switch_of_the_kernels_from_the_driver(cluster, monkeypatch):
    monkeypatch.setenv("RAYBATCH_KERNELS", "0")  # the cluster started without it
    with without_models(1, tasks=1) as executor:
        work = work_of(lambda *_: os.environ.get("RAYBATCH_KERNELS"))
        assert dict(executor.infer(work, [0], lambda _: None)) == {0: "0"}


def test_two_gangs_share_the_tasks(cluster):
    with without_models(1) as executor:
        pids = dict(executor.infer(work_of(lambda *_: os.getpid()), range(6), lambda _: None))
    assert sorted(pids) == list(range(6))
    assert len(set(pids.values())) == len(executor.summary()["gangs"]) == 2


def test_members_that_raise_or_freeze_are_noticed_and_tries_are_bounded(
    cluster, tmp_path, monkeypatch
):
    def faulty(task, worker):
        if worker.is_leader:
            return
        if (tmp_path / "raised").exists():
            os.kill(os.getpid(), signal.SIGSTOP)
        (tmp_path / "raised").touch()
        raise ArithmeticError("a broken kernel")

    monkeypatch.setattr(ray_executor, "TRIES", 2)
    monkeypatch.setattr(gang, "SETUP_FACTOR", 100)
    warnings = []
    with (
        when_logged("Rebuilding the gang", warnings.append),
        without_models(2, timeout_s=3) as executor,
        pytest.raises(RunError, match=r"after 2 tries. Actor 1 .* made no progress for 3 s"),
    ):
        list(executor.infer(work_of(faulty), ["shard"], lambda _: None))
    [warning] = warnings
    assert "ArithmeticError: a broken kernel" in warning.getMessage()
    assert "in faulty" in "".join(traceback.format_exception(*warning.exc_info))


def test_a_gang_that_loses_a_node_goes_on_with_one_that_joins(cluster, tmp_path):
    def square(task, worker):
        while task == 3 and not (tmp_path / "lost").exists():
            time.sleep(0.05)
        return task**2

    nodes, results = cluster.nodes, []
    with without_models(2) as executor:
        for result in executor.infer(work_of(square), range(6), lambda _: None):
            results.append(result)
            if len(results) == 2:
                lost, joined = nodes.workers[0], nodes.add_node(**WORKER)
                nodes.remove_node(lost)
                (tmp_path / "lost").touch()

    assert sorted(results) == [(n, n * n) for n in range(6)]
    # The joined node is in a rebuilt gang, or was in time to get a smaller gang of its own.
    before, *later = nodes_of_gangs(executor.summary())
    after = set().union(*later)
    assert lost.node_id[:8] in before - after and after - before == {joined.node_id[:8]}


def test_a_spare_gpu_gets_a_smaller_gang_and_each_actor_its_gpus_share_of_the_cores(
    cluster, tmp_path
):
    def gang_size(task, worker):
        """The whole gang waits for the smaller one, which starts later and might get no task."""
        started, deadline = tmp_path / "started", time.monotonic() + 60
        if not worker.in_gang:
            started.touch()
        while not started.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return 2 if worker.in_gang else 1

    node = cluster.nodes.add_node(num_cpus=4, num_gpus=1)
    try:
        with without_models(2, tasks=12) as executor:
            sizes = dict(executor.infer(work_of(gang_size), range(12), lambda _: None))
    finally:
        cluster.nodes.cluster.remove_node(node)  # gracefully, so that Ray knows at once

    assert (sorted(sizes), set(sizes.values())) == (list(range(12)), {1, 2})
    actors = [actor for started in executor.summary()["gangs"] for actor in started["actors"]]
    assert sorted(actor["members"] for actor in actors) == [[0], [0, 1], [1]]
    assert sorted(actor["cores"] for actor in actors) == [1, 1, 4]


def test_each_training_task_has_a_gpu_and_no_more_run_than_fit(cluster):
    def work(seed, threads, report):
        place = (ray.get_runtime_context().get_node_id(), *ray.get_gpu_ids())
        report((place, 1))
        time.sleep(2)
        report((place, -1))

    heard = []
    side_by_side(work, range(3), lambda _, event: heard.append(event), wait=False)

    places = {place for place, _ in heard}
    assert len(heard) == 6
    assert [len(place) for place in places] == [2, 2]
    for place in places:
        changes = [change for where, change in heard if where == place]
        assert changes == [1, -1] * (len(changes) // 2)


def test_members_are_trained_on_the_cluster_and_published_to_object_storage(
    cluster, tiny_members, tmp_path
):
    data, checks = write_rows(tmp_path / "a.jsonl", ROWS), write_rows(tmp_path / "b.jsonl", CHECKS)
    given = "seq2seq", tiny_members[0], data, f"{cluster.bucket}/members"
    (member,), (again,) = (
        train(*given, seeds=1, epochs=1, prompt=PROMPT, validation=checks) for _ in "12"
    )

    assert (member.reused, again.reused) == (False, True)
    assert member.path == f"{cluster.bucket}/members/seed0"
    copy = checkpoints.resolve(member.path).fetch().location
    assert member.validation_loss[1] == pytest.approx(loss_by_teacher_forcing(copy, CHECKS), 1e-4)


def test_the_example_scores_rows_within_ray_data(cluster, tmp_path):
    """The calibration rows' losses are 0.1 to 3.9, so a row's p-value follows from its own."""

    def logs(losses):
        texts = [f"loss {loss}" for loss in losses]
        return pa.table({"text": texts, "logprobs": [[-loss] for loss in losses]})

    calibration = {"table": logs([n / 10 for n in range(1, 40)]), "logprobs": "logprobs"}
    job = {"calibration": calibration, "datasets": {"logs": calibration}, "flag": {"rate": 0.1}}
    raybatch.run(locally(job), tmp_path / "out")
    pq.write_table(logs([1.0, 3.85, 5.0]), tmp_path / "logs.parquet")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "ray_data.py"))
    example["main"](*(str(tmp_path / name) for name in ("out/detector", "logs.parquet", "to")))
    flagged = pq.read_table(tmp_path / "to").sort_by("text")
    assert flagged["text"].to_pylist() == ["loss 3.85", "loss 5.0"]
    assert flagged["p_value"].to_pylist() == pytest.approx([2 / 40, 1 / 40])


def kill_a_member_once(monkeypatch, mark):
    """The second actor dies within the third exchange of the first shard that has so many."""
    infer = RayExecutor.infer

    def sabotaged(executor, work, shards, *others):
        def run(shard, worker):
            if worker.is_leader or mark.exists() or shards == [0]:  # that is the verification
                return work.run(shard, worker)
            import torch.distributed as dist

            exchange, calls = dist.all_to_all_single, iter(range(2))

            def faulty(*arguments, **options):
                if next(calls, None) is None:
                    mark.touch()
                    os.kill(os.getpid(), signal.SIGKILL)
                return exchange(*arguments, **options)

            with patch.object(dist, "all_to_all_single", faulty):
                return work.run(shard, worker)

        faulty_work = SimpleNamespace(read=work.read, run=run, complete=work.complete)
        return infer(executor, faulty_work, shards, *others)

    monkeypatch.setattr(RayExecutor, "infer", sabotaged)


def test_an_ensemble_on_s3_and_two_nodes_survives_a_kill_and_gives_the_scores_of_one_process(
    cluster, job, tiny_members, tmp_path, monkeypatch
):
    def upload(path, name):
        files.publish(f"{cluster.bucket}/{name}", Path(path).read_bytes())
        return f"{cluster.bucket}/{name}"

    def stored_scores():
        filesystem, path = files.locate(f"{cluster.bucket}/out/scores/new")
        return pq.read_table(path, filesystem=filesystem)

    of_ensemble = [name for name, score in SCORES.items() if score.needs == (ENSEMBLE,)]
    job |= {"ensemble": {"members": tiny_members}, "scores": ["md_enc", *of_ensemble]}
    job["shard_rows"] = 120
    raybatch.run(locally(job))
    expected = scores(job["output"])
    for path in Path(tiny_members[0]).iterdir():
        upload(path, f"model/{path.name}")
    monday = upload(tmp_path / "new.parquet", "logs/monday.parquet")
    job |= {
        "model": job["model"] | {"name": f"{cluster.bucket}/model"},
        "fit": upload(job["fit"]["path"], "fit.parquet"),
        "calibration": upload(job["calibration"]["path"], "dev.parquet"),
        "datasets": {"new": f"{cluster.bucket}/logs/"},
        "output": f"{cluster.bucket}/out",
    }
    kill_a_member_once(monkeypatch, tmp_path / "killed")

    summary = raybatch.run(job | {"resources": {"verify": True}})["cluster"]

    assert_same(stored_scores(), expected)
    assert summary["rebuilt"] == 1 and (tmp_path / "killed").exists()
    assert summary["agreement"]["difference"] < 1e-4
    assert [len(nodes) for nodes in nodes_of_gangs(summary)] == [2, 2]
    assert summary["gangs"][0]["backend"] == "gloo"
    assert [actor["members"] for actor in summary["gangs"][0]["actors"]] == [[0, 1], [2]]

    files.move(monday, f"{cluster.bucket}/logs/archive.parquet")
    report = raybatch.run(job, reclaim=True)
    assert (report["datasets"]["new"]["reused"], report["cluster"]["gangs"]) == (40, [])
    assert_same(stored_scores(), expected)
    detector = raybatch.Detector.load(f"{cluster.bucket}/out/detector")
    assert_same(detector.score(sentences(40, 3)), expected)
    opened = raybatch.open(f"{cluster.bucket}/out")
    assert (opened.report["run"], len(opened.rows())) == (report["run"], 40)

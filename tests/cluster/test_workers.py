"""A head with no CPUs, and a worker that joins it: what runs where, and who is refused."""

import logging
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from click.testing import CliRunner

from raybatch import JobError, RunError
from raybatch.cli.train import train
from raybatch.cluster import tasks, versions
from raybatch.cluster.ray_executor import RayExecutor
from raybatch.cluster.session import session
from raybatch.cluster.tasks import run_tasks
from raybatch.config.schema import Resources
from tests.jobs import sentences, write
from tests.servers import two_nodes
from tests.tiny_pretrained import save_language_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """`train` is run without `--wait` and with it. The worker joins when it says that it waits."""
    folder, joined = tmp_path_factory.mktemp("waiting"), []
    given = ["--kind", "lm", "--model", save_language_model(folder / "lm"), "-o", folder / "out"]
    given += ["--data", write(folder / "rows.parquet", sentences(20, 1))]

    class Autoscaler(logging.Handler):
        def emit(self, record):
            if "Waiting for the autoscaler" in record.getMessage():
                joined.append(nodes.add_node(num_cpus=1, num_gpus=1))

    log = logging.getLogger("raybatch")
    with two_nodes(cpus=0) as nodes, session(nodes.address), pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "handlers", [Autoscaler()])
        log.setLevel(logging.INFO)
        hasty, patient = (CliRunner().invoke(train, [*given, *w]) for w in ([], ["--wait"]))
        yield SimpleNamespace(hasty=hasty, patient=patient, worker=joined[0], out=folder / "out")


def test_training_is_refused_without_a_worker_unless_it_waits_for_one(cluster):
    assert isinstance(cluster.hasty.exception, JobError)
    assert "add --wait" in str(cluster.hasty.exception)
    assert cluster.patient.exit_code == 0
    assert (cluster.out / "seed0" / "model.safetensors").is_file()


def test_light_tasks_stay_off_nodes_that_offer_no_cpu(cluster):
    def node(_):
        import ray

        return ray.get_runtime_context().get_node_id()

    assert set(run_tasks(node, range(12))) == {cluster.worker.node_id}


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


def test_a_path_that_a_node_cannot_see_is_named(cluster, tmp_path):
    with pytest.raises(JobError, match=r"^The node .* cannot see .*absent\. Corpora"):
        tasks.check_visible([str(tmp_path), str(tmp_path / "absent")])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a node whose GPU is only logical")
def test_an_actor_refuses_a_gpu_that_torch_cannot_use(cluster):
    executor = RayExecutor(1, Resources(device="gpu"))
    with closing(executor), pytest.raises(JobError, match="cannot use a GPU"):
        executor.native_precision()

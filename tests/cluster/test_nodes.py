"""Clusters that grow and shrink under a job, and a job that lives in object storage."""

import logging
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raybatch
from raybatch import files
from raybatch.cluster.ray_executor import RayExecutor
from raybatch.cluster.session import session
from tests.jobs import assert_same, locally, scores, sentences, write
from tests.servers import s3_server, two_nodes

pytestmark = pytest.mark.slow


def test_a_job_waits_for_nodes_uses_those_that_join_and_survives_a_lost_one(
    job, tmp_path, monkeypatch
):
    write(tmp_path / "new.parquet", sentences(128, 3))
    job |= {
        "ensemble": {"dropout": 2},
        "scores": ["pe_t_mi", "msp"],
        "calibration": None,
        "flag": None,
        "fit": None,
    }
    raybatch.run(locally(job), tmp_path / "undisturbed")
    joined, step = [], RayExecutor._step

    class Autoscaler(logging.Handler):
        def emit(self, record):
            if "the cluster has to scale up" in record.getMessage():
                joined.append(nodes.add_node(num_cpus=2, num_gpus=2))

    def lose_the_first_node_in_mid_job(self, tasks):
        if tasks <= 5 and len(joined) == 1:
            joined.append(nodes.add_node(num_cpus=2, num_gpus=2))
            nodes.remove_node(joined[0])
        step(self, tasks)

    log = logging.getLogger("raybatch")
    monkeypatch.setattr(log, "handlers", [Autoscaler()])
    log.setLevel(logging.INFO)
    monkeypatch.setattr(RayExecutor, "_step", lose_the_first_node_in_mid_job)
    with two_nodes(cpus=0) as nodes:
        report = raybatch.run(job | {"resources": {"wait": True}}, address=nodes.address)

    before, after = (gang["actors"] for gang in report["cluster"]["gangs"])
    assert before[0]["node"] != after[0]["node"]
    assert {actor["gpu"] for actor in before} == {actor["gpu"] for actor in after} == {"0", "1"}
    assert_same(scores(job["output"]), scores(tmp_path / "undisturbed"))


@pytest.fixture
def s3_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with s3_server() as s3, two_nodes() as nodes, session(nodes.address):
        yield s3


def test_a_job_wholly_on_s3_runs_on_two_gangs_and_its_rerun_reuses_everything(
    s3_cluster, job, tmp_path
):
    bucket, job["shard_rows"] = s3_cluster.bucket, 40
    raybatch.run(locally(job))

    def upload(path, name):
        files.publish(f"{bucket}/{name}", Path(path).read_bytes())
        return f"{bucket}/{name}"

    def stored_scores():
        filesystem, path = files.locate(f"{bucket}/out/scores/new")
        return pq.read_table(path, filesystem=filesystem)

    for path in Path(job["model"]["name"]).iterdir():
        upload(path, f"model/{path.name}")
    upload(tmp_path / "new.parquet", "logs/monday.parquet")
    remote = job | {
        "model": job["model"] | {"name": f"{bucket}/model"},
        "fit": upload(job["fit"]["path"], "fit.parquet"),
        "calibration": upload(job["calibration"]["path"], "dev.parquet"),
        "datasets": {"new": f"{bucket}/logs/"},
        "output": f"{bucket}/out",
    }
    assert len(raybatch.run(remote)["cluster"]["gangs"]) == 2
    assert_same(stored_scores(), scores(job["output"]))

    files.move(f"{bucket}/logs/monday.parquet", f"{bucket}/logs/archive.parquet")
    report = raybatch.run(remote, reclaim=True)
    assert (report["datasets"]["new"]["reused"], report["cluster"]["gangs"]) == (40, [])
    assert_same(stored_scores(), scores(job["output"]))
    detector = raybatch.Detector.load(f"{bucket}/out/detector")
    assert_same(detector.score(sentences(40, 3)), scores(job["output"]))

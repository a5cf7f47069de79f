import json
import os
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml
from ray.job_submission import JobSubmissionClient

from raybatch.cluster import bundle as bundling
from raybatch.cluster.bundle import bundle
from raybatch.cluster.submit import Submission, submit
from raybatch.config import load_job
from raybatch.corpus import find_files
from raybatch.errors import JobError, RunError
from tests.logs import LOGGED, logged_rows, write_rows
from tests.servers import closed_port, two_nodes
from tests.tiny import save_tiny


def write(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(path)


@pytest.fixture
def job_file(tmp_path):
    """Writes a job, with these keys changed, whose corpora lie beside it."""
    folder = tmp_path / "project" / "jobs"
    write(folder / "fit.jsonl", [f"parcel number {n}" for n in range(40)])
    write(folder / "rows" / "a.jsonl", ["where is it", "thank you", " "])

    def write_job(**changes):
        job = {
            "model": "some/model",
            "fit": "fit.jsonl",
            "datasets": {"rows": "rows"},
            "output": str(tmp_path / "out"),
        }
        (folder / "job.yaml").write_text(yaml.safe_dump(job | changes))
        return str(folder / "job.yaml")

    return write_job


def arrive(packed, folder):
    """The job as the cluster reads it."""
    packed.write(folder / "bundle.zip")
    with zipfile.ZipFile(folder / "bundle.zip") as archive:
        archive.extractall(folder / "cluster")
    return load_job(folder / "cluster" / "job.json")


def test_relative_files_travel_and_nothing_else_does(job_file, tmp_path, monkeypatch):
    project = tmp_path / "project"
    write(project / "logs" / "day1" / "a.jsonl", ["one"])
    write(project / "logs" / "day2" / "a.jsonl", ["two"])
    write(project / "logs" / "day2" / "unasked.jsonl", ["secret"])
    write(project / "model" / "config.json", [])
    write(project / "model" / ".env", ["secret"])
    write(tmp_path / "fit.jsonl", ["typed"])
    monkeypatch.chdir(tmp_path)
    path = job_file(model="../model", datasets={"logs": "../logs/*/a.jsonl"})

    job = arrive(bundle(path, ["calibration=fit.jsonl", "generation.beams=2"]), tmp_path)

    def texts(corpus):
        found = find_files(corpus.path)
        assert all(file.path.startswith(f"{tmp_path}/cluster/") for file in found)
        lines = {file.name: Path(file.path).read_text().splitlines() for file in found}
        return {name: json.loads(rows[0])["text"] for name, rows in lines.items()}

    assert texts(job.datasets["logs"]) == {"day1/a.jsonl": "one", "day2/a.jsonl": "two"}
    assert texts(job.fit) == {"fit.jsonl": "parcel number 0"}
    assert texts(job.calibration) == {"fit.jsonl": "typed"}
    assert [file.name for file in Path(job.model.name).iterdir()] == ["config.json"]
    assert job.generation.beams == 2
    assert not any("secret" in f.read_text() for f in tmp_path.glob("cluster/files/**/*.*"))
    assert (tmp_path / "cluster" / "raybatch" / "__main__.py").is_file()


@pytest.mark.parametrize("data", ["/mnt/corpora", "s3://bucket/corpora"])
def test_hub_ids_absolute_paths_and_uris_are_the_clusters(job_file, tmp_path, data):
    path = job_file(data=data, datasets={"rows": ["/mnt/a.jsonl", "s3://other/b/"]})

    job = arrive(bundle(path, output="s3://bucket/out"), tmp_path)

    assert (job.model.name, job.output) == ("some/model", "s3://bucket/out")
    assert job.fit.path == [f"{data}/fit.jsonl"]
    assert job.datasets["rows"].path == ["/mnt/a.jsonl", "s3://other/b/"]
    assert not (tmp_path / "cluster" / "files").exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output": "runs/x"}, "'runs/x' is relative"),
        ({"output": None}, "output: there is none"),
        ({"fit": "gone.jsonl"}, "fit.path: .*gone.jsonl"),
        ({"model": "./gone"}, "model.name: There is no .*gone"),
        ({"scors": ["msp"]}, "unknown key 'scors'"),
    ],
)
def test_a_wrong_job_is_refused_before_anything_is_sent(job_file, changes, message):
    with pytest.raises(JobError, match=message):
        bundle(job_file(**changes))


def test_a_file_with_no_extension_travels_if_its_format_is_given(job_file, tmp_path):
    path = Path(job_file(datasets={"new": {"path": "export", "format": "text"}}))
    path.with_name("export").write_text("a row")
    assert "export" in [file.name for file in bundle(str(path)).contents.values()]


def test_files_too_large_to_travel_are_named(job_file, monkeypatch):
    monkeypatch.setattr(bundling, "MAX_BYTES", 100)
    with pytest.raises(JobError, match=r"largest, .*fit\.jsonl"):
        bundle(job_file())


@pytest.mark.slow
def test_an_address_that_is_no_job_server_is_explained(job_file, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    packed = bundle(job_file())
    with closed_port() as port:
        with pytest.raises(JobError, match="not a job server's URL"):
            submit(packed, f"127.0.0.1:{port}")
        with pytest.raises(RunError, match=r"No job server answers .* refused"):
            submit(packed, f"http://127.0.0.1:{port}")
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(RunError, match="timed out"):
        submit(packed, f"http://127.0.0.1:{mute.getsockname()[1]}")


@pytest.mark.slow
class TestOnACluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def nodes():
        with two_nodes(job_server=True) as nodes:
            yield nodes

    @pytest.fixture(scope="class")
    @staticmethod
    def model(tmp_path_factory):
        return save_tiny(tmp_path_factory.mktemp("model"))

    @pytest.fixture
    def command(self, nodes, model, job_file):
        start = [sys.executable, "-m", "raybatch", "submit", "--address", nodes.url]
        return lambda *more, **changes: [*start, job_file(model=model, **changes), *more]

    def test_a_good_job_runs_and_no_secret_is_sent(self, nodes, command, tmp_path):
        with closed_port() as port:
            env = os.environ | {"HF_TOKEN": "hunter2", "RAY_ADDRESS": f"http://127.0.0.1:{port}"}
            done = subprocess.run(command(), env=env, capture_output=True, text=True)

        assert done.returncode == 0, done.stderr
        scores = pq.read_table(tmp_path / "out" / "scores" / "rows")
        assert [score is None for score in scores["ood"].to_pylist()] == [False, False, True]
        assert str(tmp_path / "out") in done.stderr, "the job's own log"
        assert "WebSocket" not in done.stderr
        record = repr(JobSubmissionClient(nodes.url).get_job_info(done.stdout.strip()))
        assert "hunter2" not in record
        assert nodes.env["RAY_AUTH_TOKEN"] not in record

    def test_a_job_that_fails_on_the_cluster_exits_1(self, command, tmp_path):
        blank = write(tmp_path / "blank.jsonl", [" ", ""])
        doomed = command(datasets={"blank": blank}, fit=None, scores="msp", precision="float32")
        done = subprocess.run(doomed, capture_output=True, text=True)

        assert done.returncode == 1, done.stderr
        assert json.loads((tmp_path / "out" / "manifest.json").read_text())["state"] == "failed"

    def test_a_job_whose_alert_fires_exits_3(self, command, tmp_path):
        logs = {"path": write_rows(tmp_path / "logs.jsonl", logged_rows(3, 0)), **LOGGED}
        alerted = command(
            "--set", "model=null", "--set", "alert.min_rows=4", fit=None, datasets={"logs": logs}
        )
        done = subprocess.run(alerted, capture_output=True, text=True)

        assert done.returncode == 3, done.stderr

    def test_a_file_that_the_cluster_lacks_exits_2(self, command):
        done = subprocess.run(command(fit="/no/such.jsonl"), capture_output=True, text=True)

        assert done.returncode == 2
        assert "/no/such.jsonl" in done.stderr

    @pytest.mark.parametrize("token", ["wrong", None])
    def test_a_wrong_or_missing_token_exits_2(self, command, token, tmp_path):
        env = os.environ | {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": token}
        env = {name: value for name, value in env.items() if value is not None}
        done = subprocess.run(command(), env=env, capture_output=True, text=True)

        assert done.returncode == 2
        assert "Set RAY_AUTH_TOKEN" in done.stderr

    @pytest.mark.parametrize(("options", "status"), [(["--no-wait"], 0), ([], 130)])
    def test_a_job_left_running_can_be_stopped_as_told(self, nodes, command, options, status):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen(command(*options), text=True, **pipes) as client:
            job = client.stdout.readline().strip()
            if not options:
                client.stderr.readline()
                client.send_signal(signal.SIGTERM)  # taken as Ctrl-C is
            hint = client.stderr.read()

        assert client.returncode == status
        assert f"ray job stop --address {nodes.url} {job}" in hint
        server = JobSubmissionClient(nodes.url)
        assert server.stop_job(job)
        with pytest.raises(RunError, match="was stopped"):
            Submission(server, job).follow(print)

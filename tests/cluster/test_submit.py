import json
import os
import signal
import socket
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import yaml
from ray.job_submission import JobStatus, JobSubmissionClient

from raybatch.cluster import bundle as bundling
from raybatch.cluster import ray_compat
from raybatch.cluster.bundle import bundle
from raybatch.cluster.session import session
from raybatch.cluster.submit import Submission, submit
from raybatch.config import load_job
from raybatch.corpus import find_files
from raybatch.errors import JobError, RunError
from tests.cluster.test_session import program
from tests.servers import closed_port, two_nodes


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


def test_the_modules_of_custom_scores_travel_and_no_others(job_file, tmp_path):
    folder = Path(job_file(custom_scores={"a": "checks:a", "b": "only_on_the_cluster:b"})).parent
    for name, source in {"checks": "import limits", "limits": "", "keys": "secret = 1"}.items():
        (folder / f"{name}.py").write_text(source)
    job = arrive(bundle(str(folder / "job.yaml")), tmp_path)
    assert Path(job.code).is_relative_to(tmp_path / "cluster")
    assert sorted(path.name for path in Path(job.code).iterdir()) == ["checks.py", "limits.py"]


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


def test_an_address_that_is_no_job_server_is_explained(job_file, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    monkeypatch.setattr(ray_compat, "CONNECT_TIMEOUT_S", 0.5)
    packed = bundle(job_file())
    with closed_port() as port:
        with pytest.raises(JobError, match="not a job server's URL"):
            submit(packed, f"127.0.0.1:{port}")
        with pytest.raises(RunError, match=r"No job server answers .* refused"):
            submit(packed, f"http://127.0.0.1:{port}")
    with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(RunError, match="timed out"):
        submit(packed, f"http://127.0.0.1:{mute.getsockname()[1]}")


@pytest.mark.parametrize(("code", "status"), [(1, 1), (3, 3), (-signal.SIGKILL, 137)])
def test_the_status_of_a_job_that_fails_or_alerts_is_its_drivers(code, status):
    async def log(_):
        yield "a line"

    info, shown = SimpleNamespace(status=JobStatus.FAILED, driver_exit_code=code), []
    client = SimpleNamespace(tail_job_logs=log, get_job_info=lambda _: info)
    assert (Submission(client, "job").follow(shown.append), shown) == (status, ["a line"])


@pytest.mark.slow
class TestOnACluster:
    """Submitting to a cluster that is up, and joining it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def nodes():
        with two_nodes(job_server=True) as nodes:
            yield nodes

    @pytest.fixture
    def command(self, nodes, tiny_members, job_file):
        start = [sys.executable, "-m", "raybatch", "submit", "--address", nodes.url]
        return lambda *more, **changes: [*start, job_file(model=tiny_members[0], **changes), *more]

    def test_a_good_job_runs_and_no_secret_is_sent(self, nodes, command, tmp_path):
        with closed_port() as port:
            env = os.environ | {"HF_TOKEN": "hunter2", "RAY_ADDRESS": f"http://127.0.0.1:{port}"}
            keys = {"scores": ["md_enc", "size"], "custom_scores": {"size": "checks:size"}}
            small = command("--set", "resources.actors=1", **keys)
            (tmp_path / "project" / "jobs" / "checks.py").write_text(
                "def size(rows): return [len(text) for text in rows['text'].to_pylist()]"
            )
            done = subprocess.run(small, env=env, capture_output=True, text=True)

        assert done.returncode == 0, done.stderr
        scores = pq.read_table(tmp_path / "out" / "scores" / "rows")
        assert [score is None for score in scores["md_enc"].to_pylist()] == [False, False, True]
        assert scores["size"].to_pylist() == [11, 9, None]
        assert str(tmp_path / "out") in done.stderr, "the job's own log"
        assert "WebSocket" not in done.stderr
        record = repr(JobSubmissionClient(nodes.url).get_job_info(done.stdout.strip()))
        assert "hunter2" not in record
        assert nodes.env["RAY_AUTH_TOKEN"] not in record

    def test_a_file_that_the_cluster_lacks_exits_2(self, command):
        done = subprocess.run(command(fit="/no/such.jsonl"), capture_output=True, text=True)

        assert done.returncode == 2
        assert "/no/such.jsonl" in done.stderr

    @pytest.mark.parametrize("token", ["wrong", None])
    def test_a_wrong_or_missing_token_is_named(self, nodes, job_file, token, tmp_path):
        with pytest.MonkeyPatch.context() as stranger:
            stranger.setenv("HOME", str(tmp_path))
            stranger.delenv("RAY_AUTH_TOKEN")
            if token:
                stranger.setenv("RAY_AUTH_TOKEN", token)
            with pytest.raises(JobError, match="Set RAY_AUTH_TOKEN"):
                submit(bundle(job_file()), nodes.url)
            with pytest.raises(JobError, match="Set RAY_AUTH_TOKEN"), session(nodes.address):
                pass
        ray_compat.reload_settings()

    def test_joining_brings_the_package_to_the_workers(self, nodes, tmp_path):
        body = """
            @ray.remote
            def package():
                import raybatch
                return raybatch.__file__

            with session("auto"):
                print(json.dumps([len(ray.nodes()), ray.get(package.remote())]))
        """
        env = os.environ | {"RAY_ADDRESS": nodes.address}
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # a user would not know to set it
        output = subprocess.check_output(program(body), cwd=tmp_path, env=env)

        count, imported = json.loads(output)
        assert count == 2
        assert "py_modules_files" in imported

    def test_a_machine_that_is_no_node_is_pointed_to_submit(self, nodes, monkeypatch):
        monkeypatch.setattr(ray_compat.services, "find_node_ids", set)
        with pytest.raises(JobError, match="not a node of the cluster"), session(nodes.address):
            pass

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

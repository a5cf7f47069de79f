import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray

from raybatch.cluster import ray_compat
from raybatch.cluster.session import session
from raybatch.errors import JobError, RunError
from tests.servers import closed_port, two_nodes

pytestmark = pytest.mark.slow

# Ray is imported first on purpose: a calling program may have done so.
PRELUDE = "import json, os, sys, time, ray\nfrom raybatch.cluster.session import session\n"


def program(body):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(body)]


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def test_a_private_ray_is_silent_and_leaves_the_callers_world_as_it_was(tmp_path):
    body = """
        @ray.remote
        def home():
            print("chatter")
            return os.environ["HOME"]

        @ray.remote(max_retries=0)
        def die():
            os._exit(1)

        before, homes = dict(os.environ), []
        for _ in range(2):
            with session(None):
                homes += [ray.get(home.remote()), os.environ["HOME"]]
                ray.wait([die.remote()])
                time.sleep(0.5)  # for Ray's notice of the death
        print(json.dumps([homes, dict(os.environ) == before, ray.is_initialized()]))
    """
    with closed_port() as port:
        env = os.environ | {"HOME": str(tmp_path), "RAY_ADDRESS": f"127.0.0.1:{port}"}
        done = subprocess.run(program(body), env=env, capture_output=True, text=True, check=True)

    assert json.loads(done.stdout) == [[str(tmp_path)] * 4, True, False]
    assert done.stderr == ""
    assert not (tmp_path / ".ray").exists()


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_private_ray_uses_no_address_but_loopback(tmp_path):
    trace = tmp_path / "trace"
    tracer = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,bind", "-o", trace]
    body = "with session(None): ray.get(ray.remote(lambda: 1).remote())"
    subprocess.run(tracer + program(body), check=True)

    calls = [line for line in trace.read_text().splitlines() if "AF_INET" in line]
    assert calls
    assert [call for call in calls if '127.0.0.1"' not in call and '"::1"' not in call] == []


def test_a_private_ray_refuses_a_client_with_another_token():
    with session(None):
        address = ray.get_runtime_context().gcs_address
        with session(None):
            pass
        assert ray.is_initialized(), "an inner session must leave the outer one open"
        env = os.environ | {"RAY_AUTH_TOKEN": "another"}
        body = f"with session({address!r}): pass"
        done = subprocess.run(program(body), env=env, capture_output=True, text=True)

    assert "JobError: The token" in done.stderr


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGKILL)],
    ids=["Ctrl-C", "SIGTERM", "SIGKILL"],
)
def test_a_private_ray_is_gone_after_a_signal(send, number):
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # off in a background shell

        @ray.remote
        class Busy:
            def work(self, seconds):
                time.sleep(seconds)

        with session(None):
            actor = Busy.remote()
            ray.get(actor.work.remote(0))
            print(ray.nodes()[0]["RayletSocketName"], flush=True)
            ray.get(actor.work.remote(600))
    """
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(program(body), text=True, start_new_session=True, **pipes) as driver:
        folder = Path(driver.stdout.readline().strip()).parents[2]
        family = psutil.Process(driver.pid).children(recursive=True)
        assert folder.is_dir()
        assert "raylet" in [process.name() for process in alive(family)]
        send(driver.pid, number)

    assert driver.returncode != 0
    assert eventually(lambda: not alive(family)), alive(family)
    assert eventually(lambda: not folder.exists())


@pytest.mark.parametrize("address", ["head", "head:port", "ftp://head:21", ":6379", "[::1"])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(JobError, match="host:port"), session(address):
        pass


def test_a_job_servers_url_points_to_submit():
    with closed_port() as port, pytest.raises(JobError, match="raybatch submit"):
        session(f"http://127.0.0.1:{port}").__enter__()


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "ray://127.0.0.1:{}", "auto"])
def test_an_address_where_nothing_answers_is_named(form, monkeypatch):
    with closed_port() as port:
        monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
        with pytest.raises(RunError, match=f"No Ray cluster answers at .*{port}"):
            session(form.format(port)).__enter__()


def test_a_server_that_is_not_ray_is_told_apart(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "any")
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(RunError, match="not a Ray head"),
    ):
        session(f"127.0.0.1:{other.getsockname()[1]}").__enter__()


class TestJoining:
    @pytest.fixture(scope="class")
    @staticmethod
    def nodes():
        with two_nodes() as nodes:
            yield nodes

    @pytest.mark.parametrize("form", ["{}", "auto"])
    def test_the_package_is_brought_to_the_workers(self, nodes, form, tmp_path):
        body = f"""
            @ray.remote
            def package():
                import raybatch
                return raybatch.__file__

            with session({form.format(nodes.address)!r}):
                print(json.dumps([len(ray.nodes()), ray.get(package.remote())]))
        """
        env = os.environ | {"RAY_ADDRESS": nodes.address}
        del env["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]  # a user would not know to set it
        output = subprocess.check_output(program(body), cwd=tmp_path, env=env)

        count, imported = json.loads(output)
        assert count == 2
        assert "py_modules_files" in imported

    @pytest.mark.parametrize("token", ["wrong", None])
    def test_a_wrong_or_missing_token_is_named(self, nodes, token, monkeypatch, tmp_path):
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.delenv("RAY_AUTH_TOKEN")
        if token:
            monkeypatch.setenv("RAY_AUTH_TOKEN", token)
        body = f"with session({nodes.address!r}): pass"
        done = subprocess.run(program(body), capture_output=True, text=True)

        assert "JobError" in done.stderr
        assert "Set RAY_AUTH_TOKEN" in done.stderr

    def test_a_machine_that_is_no_node_is_pointed_to_submit(self, nodes, monkeypatch):
        monkeypatch.setattr(ray_compat.services, "find_node_ids", set)
        with pytest.raises(JobError, match="not a node of the cluster"), session(nodes.address):
            pass

import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import asdict

import pytest

from raybatch import JobError, RunError, files
from raybatch.store import lease
from raybatch.store.lease import Claim, Lease
from raybatch.store.output import Output


def leave_claim(folder, host, pid=1, age=0, namespace=None):
    claim = Claim(
        host,
        namespace or lease.pid_namespace(),
        pid,
        process_started=0,
        renewed=time.time() - age,
        activity="",
    )
    files.publish_json(f"{folder}/other.json", asdict(claim))


def test_a_dead_runs_claim_on_this_host_is_taken_at_once(tmp_path):
    with subprocess.Popen([sys.executable, "-c", ""]) as ended:
        ended.wait()
    leave_claim(tmp_path, socket.gethostname(), ended.pid)
    with Lease(str(tmp_path), "out") as ours:
        assert list(lease.read_claims(str(tmp_path))) == [ours.path]
    assert not list(tmp_path.iterdir())


def test_another_hosts_claim_holds_until_it_expires(tmp_path):
    leave_claim(tmp_path, "elsewhere", age=5)
    with pytest.raises(JobError, match="process 1 on elsewhere"), Lease(str(tmp_path), "out"):
        pass
    leave_claim(tmp_path, "elsewhere", age=lease.EXPIRY_S + 1)
    with Lease(str(tmp_path), "out") as ours:
        assert list(lease.read_claims(str(tmp_path))) == [ours.path]


def test_a_claim_from_a_container_with_this_hosts_name_holds(tmp_path):
    leave_claim(tmp_path, socket.gethostname(), namespace="another")
    with pytest.raises(JobError, match="in use"), Lease(str(tmp_path), "out"):
        pass


def test_runs_that_start_together_never_hold_the_folder_together(tmp_path):
    holders, most = [], []

    def attempt(_):
        try:
            with Lease(str(tmp_path), "out") as held:
                holders.append(held)
                time.sleep(0.1)
                most.append(len(holders))
                holders.remove(held)
        except JobError:
            most.append(0)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(attempt, range(6)))
    assert max(most) == 1


def test_a_run_whose_claim_was_taken_stops(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 0.2)
    with Lease(str(tmp_path), "out") as ours, pytest.raises(RunError, match="another run took it"):
        files.remove(ours.path)
        for _ in range(200):
            ours.check()
            time.sleep(0.05)


@pytest.mark.parametrize("second_ends_first", [False, True])
def test_a_takeover_in_the_middle_of_a_renewal_leaves_one_holder(
    tmp_path, monkeypatch, second_ends_first
):
    monkeypatch.setattr(lease, "RENEW_S", 0.01)
    paused, resumed, publish = threading.Event(), threading.Event(), files.publish_json

    def pausing(path, value):
        if path == first.path:
            paused.set()
            resumed.wait(20)
        publish(path, value)

    with Lease(str(tmp_path), "out") as first, ExitStack() as stack:
        monkeypatch.setattr(files, "publish_json", pausing)
        assert paused.wait(20)
        publish(first.path, files.read_json(first.path) | {"host": "elsewhere", "renewed": 0})
        second = stack.enter_context(Lease(str(tmp_path), "out"))
        if second_ends_first:
            stack.close()
        resumed.set()
        with pytest.raises(RunError, match="another run took it"):
            for _ in range(200):
                first.check()
                time.sleep(0.01)
        second.check()


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_run_that_slept_past_the_expiry_looks_before_it_goes_on(tmp_path, monkeypatch, has_rival):
    monkeypatch.setattr(lease, "RENEW_S", 1000)
    with Lease(str(tmp_path), "out") as ours:
        later = time.time() + lease.EXPIRY_S + 1
        monkeypatch.setattr(time, "time", lambda: later)
        if has_rival:  # it has found our claim expired, and is about to delete it
            leave_claim(tmp_path, "elsewhere")
        with pytest.raises(RunError) if has_rival else nullcontext():
            ours.check()
        assert ours.is_lost() == has_rival


def test_a_damaged_claim_holds_until_it_expires(tmp_path):
    (tmp_path / "other.json").write_text('{"host": ')
    with pytest.raises(JobError, match="Retry"), Lease(str(tmp_path), "out"):
        pass
    os.utime(tmp_path / "other.json", (1, 1))
    with Lease(str(tmp_path), "out") as ours:
        assert list(lease.read_claims(str(tmp_path))) == [ours.path]


def test_a_run_that_fails_on_waking_leaves_its_successor_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_S", 1000)
    output = Output(str(tmp_path))
    with pytest.raises(FileNotFoundError), output.open():
        for claim in (tmp_path / ".claims").iterdir():
            claim.unlink()
        output.record(run="successor")
        (tmp_path / "work/successor").mkdir(parents=True)
        monkeypatch.setattr(lease, "EXPIRY_S", 0)
        raise FileNotFoundError
    assert (tmp_path / "work/successor").exists()
    assert output.manifest()["state"] == "running"

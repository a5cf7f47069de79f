import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest

from raybatch import JobError, RunError, files
from raybatch.store import lease
from raybatch.store.lease import Claim, Lease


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

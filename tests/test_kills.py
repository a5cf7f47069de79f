"""The real command, under each executor, ended by signals at several points."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

import raybatch
from raybatch.store.output import Output
from tests.faults import nights
from tests.jobs import assert_same, command, finish, locally, scores, sentences, write

pytestmark = pytest.mark.slow


def end_when(arguments, reached, number):
    """Signal the command once `reached()`. Returns its status and log once Ray has gone too."""
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, process_group=0) as run:
        while not reached():
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.02)
        family = psutil.Process(run.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(run.pid, number)
        log = run.communicate(timeout=90)[1]
    alive = psutil.wait_procs(family, timeout=60)[1]
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []
    return run.returncode, log


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_after_kills_and_ctrl_c_the_same_command_gives_an_undisturbed_runs_output(
    job, tmp_path, executor
):
    write(tmp_path / "new.parquet", sentences(720, 3))
    raybatch.run(locally(job | {"shard_rows": 1000}), tmp_path / "undisturbed")
    output, arguments = Path(job["output"]), command(job, "--set", f"resources.executor={executor}")

    def parts():
        return len(list(output.glob("scores/new/*.parquet")))

    end_when(arguments, lambda: any(output.glob("store/*/*.arrow")), signal.SIGKILL)  # in the fit
    assert Output(str(output)).status().holder is None
    if executor == "local":  # Ray is slow to start, and is killed at random below
        end_when(arguments, lambda: parts() >= 5, signal.SIGKILL)
    status, log = end_when(arguments, lambda: parts() >= 12, signal.SIGINT)
    assert status == 130
    assert "Traceback" not in log
    finished = parts()

    assert finish(arguments).returncode == 0
    assert_same(scores(output), scores(tmp_path / "undisturbed"))
    computed = json.loads((output / "report.json").read_text())["datasets"]["new"]["computed"]
    assert 0 < computed <= 720 - 16 * finished


def test_nights_of_random_edits_and_kills_end_as_fresh_runs_do(tmp_path, tiny_members):
    executors = ["local"] * 6 + ["ray"]
    assert list(nights(tmp_path, tiny_members[0], executors, seed=0)) == executors

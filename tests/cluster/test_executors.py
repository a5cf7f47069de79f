"""The choice of executor, and that either one finishes the other's work."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import raybatch
from raybatch.cluster import executor
from raybatch.config.schema import Resources
from raybatch.engine.engine import Engine
from tests.jobs import assert_same, command, finish, locally, scores, sentences, write
from tests.models.targets import compiled_for


@pytest.mark.parametrize(
    ("cores", "gpus", "members", "wanted", "is_small", "on_ray"),
    [
        (4, 0, 1, {}, False, False),
        (16, 0, 1, {}, False, True),
        (16, 0, 1, {}, True, False),
        (16, 0, 1, {"actors": 1}, False, False),
        (2, 0, 1, {"actors": 2}, True, True),
        (2, 0, 3, {}, False, False),
        (2, 0, 3, {"members_per_actor": 1}, True, True),
        (16, 1, 5, {}, False, False),
        (16, 2, 1, {}, True, True),
        (16, 8, 1, {"executor": "local"}, False, False),
        (1, 0, 1, {"executor": "ray"}, True, True),
    ],
)
def test_ray_is_for_more_than_one_actor(
    monkeypatch, cores, gpus, members, wanted, is_small, on_ray
):
    monkeypatch.setattr(executor, "usable_cores", lambda: cores)
    monkeypatch.setattr(executor, "visible_gpus", lambda: gpus)
    assert executor.uses_ray(Resources(**wanted), None, members, is_small=is_small) == on_ray


def test_without_ray_a_machine_with_many_gpus_runs_one_process(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(executor, "visible_gpus", lambda: 8)
    assert not executor.uses_ray(Resources(), None, 1, is_small=False)
    with pytest.raises(raybatch.JobError, match="needs Ray, which is not installed"):
        executor.uses_ray(Resources(actors=2), None, 1, is_small=False)


def test_an_address_means_ray_and_cannot_be_local(job):
    assert executor.uses_ray(Resources(), "auto", 1, is_small=True)
    with pytest.raises(raybatch.JobError, match="is local, and the run is given a cluster"):
        raybatch.run(locally(job), address="auto")


def test_a_local_run_leaves_the_callers_threads_as_they_were(job):
    own = torch.get_num_threads()
    report = raybatch.run(job | {"resources": {"cpus_per_actor": own + 1, "executor": "local"}})
    assert torch.get_num_threads() == own
    assert report["cluster"]["executor"] == "local"
    assert report["cluster"]["gangs"][0]["actors"][0]["members"] == [0]


@pytest.mark.parametrize("switch", ["1", "0"])
def test_a_run_notes_a_missing_compiler_unless_the_kernels_are_off(job, monkeypatch, switch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("RAYBATCH_KERNELS", switch)
    with compiled_for("native"):
        notes = raybatch.run(locally(job) | {"scores": ["md_enc"]})["notes"]
    told = [note for note in notes if "more slowly" in note and "no-such-compiler" in note]
    assert len(told) == int(switch)


def test_a_model_that_raises_fails_a_local_run_with_its_cause(job, monkeypatch):
    monkeypatch.setattr(Engine, "_run_batch", lambda *_: 1 / 0)
    with pytest.raises(raybatch.RunError, match="ZeroDivisionError"):
        raybatch.run(job)


@pytest.mark.slow
def test_a_local_run_imports_no_ray_or_peft_and_its_unchanged_rerun_no_torch(job):
    program = "import sys, raybatch; raybatch.run(sys.argv[1]); print(*sys.modules)"
    first, second = (
        set(finish([sys.executable, "-c", program, command(job)[4]]).stdout.split()) for _ in "12"
    )
    assert "torch" in first and not first & {"ray", "peft", "openai", "rouge_score"}
    assert "raybatch" in second and not second & {"torch", "ray", "sklearn"}


@pytest.mark.slow
def test_each_executor_gives_the_others_numbers_and_resumes_its_run(job, tmp_path):
    raybatch.run(locally(job))
    write(tmp_path / "new.parquet", sentences(100, 3))
    report = raybatch.run(job | {"resources": {"executor": "ray"}})
    assert (report["cluster"]["executor"], report["datasets"]["new"]["computed"]) == ("ray", 60)
    raybatch.run(locally(job), tmp_path / "local")
    assert_same(scores(job["output"]), scores(tmp_path / "local"))
    shutil.rmtree(Path(job["output"], "scores"))
    assert raybatch.run(locally(job))["datasets"]["new"]["computed"] == 0
    assert_same(scores(job["output"]), scores(tmp_path / "local"))

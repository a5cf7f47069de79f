import json
import logging
import os
import shutil
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from raybatch import checkpoints, files
from raybatch.cli.train import train as train_command
from raybatch.cluster.session import session
from raybatch.cluster.training import side_by_side
from raybatch.errors import JobError, RunError
from raybatch.models.spec import Weights
from raybatch.train.examples import hold_out
from raybatch.train.loop import fine_tune
from raybatch.train.members import MemberFolder, MemberSettings
from raybatch.train.run import train
from raybatch.train.spec import Example, TrainingSpec, Validated
from tests.servers import s3_server, two_nodes
from tests.tiny import save_tiny

pytestmark = pytest.mark.slow

PROMPT = "say: {text}"
ROWS = [{"text": f"item {n}", "reference": "ok" + "!" * (n % 3)} for n in range(40)]
CHECKS = [{"text": "item 77", "reference": "ok"}, {"text": "a {text}", "reference": "ok!!!!!"}]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def loss_by_teacher_forcing(folder, rows):
    """One row at a time, with no padding and none of our code."""
    model, tokenizer = (a.from_pretrained(folder) for a in (AutoModelForSeq2SeqLM, AutoTokenizer))
    losses = []
    for row in rows:
        pair = tokenizer("say: " + row["text"], text_target=row["reference"], return_tensors="pt")
        with torch.no_grad():
            log_p = model(input_ids=pair.input_ids, labels=pair.labels).logits[0].log_softmax(-1)
        losses += [-float(log_p[place, token]) for place, token in enumerate(pair.labels[0])]
    return sum(losses) / len(losses)


@pytest.fixture(scope="module")
def given_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("given")
    return {
        "model": save_tiny(folder / "model"),
        "data": write(folder / "data.jsonl", [*ROWS, {"text": " "}, {"text": "no reference"}]),
        "validation": write(folder / "checks.jsonl", CHECKS),
    }


@pytest.fixture(scope="module")
def run(given_files):
    usual = {"kind": "seq2seq", "seeds": 2, "epochs": 2, "prompt": PROMPT, "learning_rate": 0.01}
    return lambda output, **changes: train(output=output, **usual | given_files | changes)


@pytest.fixture
def no_ray(monkeypatch):
    monkeypatch.setattr("raybatch.cluster.session.session", lambda _: pytest.fail("Ray started"))


@pytest.fixture(scope="module")
def trained(run, tmp_path_factory):
    output = tmp_path_factory.mktemp("members")
    return output, run(output)


def test_reported_losses_are_those_of_the_base_and_of_the_published_member(trained, given_files):
    output, members = trained

    assert [member.path for member in members] == [f"{output}/seed0", f"{output}/seed1"]
    for member in members:
        before, middle, after = member.validation_loss
        assert before == pytest.approx(loss_by_teacher_forcing(given_files["model"], CHECKS), 1e-4)
        assert after == pytest.approx(loss_by_teacher_forcing(member.path, CHECKS), 1e-4)
        assert after < middle < before


def test_members_differ_and_hold_no_pickle(trained):
    output, _ = trained
    first, second = (load_file(output / f"seed{n}" / "model.safetensors") for n in range(2))
    record = json.loads((output / "seed1" / "training.json").read_text())

    assert not torch.equal(first["shared.weight"], second["shared.weight"])
    assert {Path(name).suffix for name in record["files"]} == {".json", ".safetensors"}
    assert (record["format"], record["seed"], record["rows"]) == (1, 1, 40)


def test_a_rerun_with_nothing_to_do_starts_no_ray_and_says_so(trained, given_files, no_ray, caplog):
    output, members = trained
    options = [f"--{name}={value}" for name, value in given_files.items()]
    options += ["--kind=seq2seq", "--seeds=2", "--epochs=2", "--learning-rate=0.01"]
    logging.getLogger("raybatch").addHandler(caplog.handler)
    try:
        result = CliRunner().invoke(train_command, [*options, "--prompt", PROMPT, "-o", output])
    finally:
        logging.getLogger("raybatch").removeHandler(caplog.handler)

    assert result.stdout.count("(reused)") == 2
    assert f"{members[1].validation_loss[-1]:.4f}" in result.stdout
    assert "leaving out 2 of the rows" in caplog.text


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"epochs": 3}, "epochs"),
        ({"rows": 30}, "data"),
        ({"prompt": "{text}"}, "prompt"),
        ({"learning_rate": 0.02}, "learning_rate"),
        ({"max_tokens": 20}, "max_tokens"),
    ],
)
def test_a_member_trained_otherwise_is_refused(trained, run, no_ray, changes, named):
    with pytest.raises(JobError, match=rf"seed0 was trained otherwise \(what differs: {named}\)"):
        run(trained[0], **changes)


def test_a_member_of_another_base_is_refused(trained, run, no_ray, tmp_path):
    with pytest.raises(JobError, match="what differs: model"):
        run(trained[0], model=save_tiny(tmp_path, seed=1))


def test_a_rerun_trains_only_the_unfinished_member_and_gets_the_same(trained, run, tmp_path):
    output = shutil.copytree(trained[0], tmp_path / "members")
    (output / "seed1" / "training.json").unlink()
    (output / "seed1" / "stale.bin").touch()
    untouched = files.stamp(str(output / "seed0" / "model.safetensors"))

    members = run(output)

    assert [member.reused for member in members] == [True, False]
    assert members[1].validation_loss == pytest.approx(trained[1][1].validation_loss, rel=1e-3)
    assert files.stamp(str(output / "seed0" / "model.safetensors")) == untouched
    assert not (output / "seed1" / "stale.bin").exists()


def test_a_folder_that_training_did_not_write_is_left_alone(run, no_ray, tmp_path):
    save_tiny(tmp_path / "seed1")
    with pytest.raises(JobError, match="seed1 holds files that `raybatch train` did not write"):
        run(tmp_path)
    assert os.listdir(tmp_path) == ["seed1"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "poem"}, "--kind poem"),
        ({"seeds": 0}, "--seeds 0"),
        ({"learning_rate": float("nan")}, "--learning-rate nan"),
        ({"prompt": "say"}, "--prompt"),
        ({"data": "/no/such.jsonl"}, "/no/such.jsonl"),
        ({"reference": "answer"}, "answer"),
        ({"model": "./no-such-model"}, "no model at"),
        ({"max_tokens": 3}, "no room for the text"),
        ({"rows": 1, "validation": None}, "too few"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(run, no_ray, tmp_path, changes, message):
    with pytest.raises(JobError, match=message):
        run(tmp_path, **changes)
    assert not any(tmp_path.iterdir())


def test_an_output_that_is_a_file_is_refused(run, no_ray, given_files):
    with pytest.raises(JobError, match="Cannot use the output folder"):
        run(given_files["data"])


def test_a_half_published_member_is_no_model(trained, tmp_path, monkeypatch):
    saved = shutil.copytree(trained[0] / "seed0", tmp_path / "saved")
    (saved / "training.json").unlink()
    member_settings = MemberSettings("seq2seq", "m", "d", "v", PROMPT, 1, 0.1, 1, None)
    folder, publish = MemberFolder(str(tmp_path / "seed0"), 0, member_settings), files.publish

    def fail_at_the_tokenizer(path, content):
        if path.endswith("tokenizer.json"):
            raise OSError("disk full")
        publish(path, content)

    folder.claim("run")
    monkeypatch.setattr(files, "publish", fail_at_the_tokenizer)
    with pytest.raises(OSError, match="disk full"):
        folder.publish(saved, [Validated(0, 1.0)], {})

    assert folder.finished() is None
    with pytest.raises(JobError, match="no model"):
        checkpoints.resolve(folder.path)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.text("abc", max_size=4), min_size=2).filter(lambda texts: len(set(texts)) > 1))
def test_holding_out_keeps_every_row_and_no_text_on_both_sides(texts):
    training, validation = hold_out([Example(text, text + "!") for text in texts])

    assert training and validation
    assert not {e.text for e in training} & {e.text for e in validation}
    assert sorted(e.text for e in training + validation) == sorted(texts)
    assert all(e.target == e.text + "!" for e in validation)


def tune(model, folder, learning_rate):
    examples = [Example(row["text"], row["reference"]) for row in ROWS]
    spec = TrainingSpec("seq2seq", examples, examples, PROMPT, 1, learning_rate, 8, None)
    threads = torch.get_num_threads()
    return fine_tune(Weights(model), spec, 0, folder, threads=threads, report=lambda _: None)


def test_bart_learns_too(tmp_path):
    before, after = tune(save_tiny(tmp_path / "bart", "bart"), tmp_path / "out", 0.01)

    assert after.loss == pytest.approx(loss_by_teacher_forcing(tmp_path / "out", ROWS), rel=1e-4)
    assert after.loss < before.loss


def test_a_run_that_diverges_saves_nothing(given_files, tmp_path):
    with pytest.raises(RunError, match="diverged"):
        tune(given_files["model"], tmp_path, 1e37)
    assert not any(tmp_path.iterdir())


class TestOnACluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def s3():
        with s3_server() as s3, two_nodes(gpus=1) as nodes, session(nodes.address):
            yield s3

    def test_members_are_published_to_object_storage(self, s3, run, trained):
        (member,) = run(f"{s3.bucket}/members", seeds=1)
        (again,) = run(f"{s3.bucket}/members", seeds=1)

        assert member.validation_loss == pytest.approx(trained[1][0].validation_loss, rel=1e-3)
        assert (member.reused, again.reused) == (False, True)
        assert checkpoints.resolve(member.path).name == f"{s3.bucket}/members/seed0"

    def test_each_task_has_a_gpu_and_no_more_run_than_fit(self, s3):
        def work(seed, threads, report):
            import time

            import ray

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

    def test_a_tasks_failure_is_told_with_its_seed(self, s3):
        with pytest.raises(RunError, match="seed 0 failed: ZeroDivisionError"):
            side_by_side(lambda seed, *_: 1 / seed, [0], print, wait=False)

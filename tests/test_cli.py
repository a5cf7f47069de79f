"""The command line, as a user meets it."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from raybatch.cli import main
from tests.jobs import assert_same, command, numbers, scores, write
from tests.logs import write_rows
from tests.tiny import save_tiny


def test_run_prints_results_to_stdout_and_progress_to_stderr(cli, job):
    job["datasets"]["new"]["domain"] = "in"
    job["datasets"]["[red]mixed"] = {"permute": "new"}
    result = cli(*command(job)[3:])
    row = json.loads(Path(job["output"], "report.json").read_text())["detection"][0]
    assert result.exit_code == 0
    figures = f"{row['auroc']:.3f} ± {row['auroc_std']:.3f} {row['tpr1']:.2f}"
    assert figures in " ".join(result.stdout.split())
    assert "[red]mixed" in result.stdout
    assert "Scoring: 80/80 rows" in result.stderr
    assert "State: done" in cli("status", job["output"]).stdout


def test_an_alert_exits_3_with_the_scores_written(cli, job, tmp_path):
    write(tmp_path / "new.parquet", numbers(10, 0))
    result = cli(*command(job, "--set", "alert.flagged_share=0.5")[3:])
    assert (result.exit_code, len(scores(job["output"]))) == (3, 10)
    assert re.search(r"ALERT: \d+ of \d+ rows of new \(100.0%\) are flagged", result.stdout)


def test_score_needs_no_job_file_and_its_detector_repeats_it(cli, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fitted = ("--model", job["model"]["name"], "--fit", "fit.parquet", "--set", "flag.rate=0.1")
    assert cli("score", "new.parquet", *fitted, "-o", "first").exit_code == 0
    assert cli("score", "new.parquet", "--detector", "first/detector", "-o", "next").exit_code == 0
    assert_same(scores("next", "corpus"), scores("first", "corpus"))


def test_plan_prints_passes_rows_and_actors(cli, job):
    words = " ".join(cli(*command(job, verb="plan")[3:]).stdout.split())
    assert "decoder every row: nothing is stored yet msp" in words
    assert "new 40 40 0 0" in words
    assert "Actors: 1" in words
    assert not Path(job["output"]).exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("datasets.new.path=/no/such.csv", "/no/such.csv"),
        ("fit.text=body", "body"),
        ("model.name=./no-model", "no model at"),
        ("model.name=not/a/model", "not/a/model is not a folder"),
        ("score=[msp]", "'scores'"),
        ("generation.lenght_penalty=2", "`length_penalty`"),
        ("scores=[mps]", "'msp'"),
        ("scores=[pe_t_mi]", "needs an ensemble"),
        ("ensemble.dropout=1", "at least two members"),
        ("fit=null", "md_enc is fitted on in-domain rows"),
        ("flag.score=nsp", "add it to `scores`"),
        ("datasets.new.keep=[id]", "its own column `id`"),
        ("output=null", "no output folder"),
    ],
)
def test_a_mistake_exits_2_with_one_message_before_any_model_loads(
    cli, job, monkeypatch, change, cause
):
    monkeypatch.setattr("raybatch.cluster.local_executor.LocalExecutor.load", None)
    result = cli(*command(job, "--set", change)[3:])
    assert (result.exit_code, result.stdout) == (2, "")
    [message] = result.stderr.splitlines()
    assert cause in message
    assert not Path(job["output"]).exists()


def test_an_unknown_generation_key_is_refused_on_a_rerun_too(cli, job):
    job["scores"] = ["md_enc"]
    assert cli(*command(job)[3:]).exit_code == 0
    assert cli(*command(job, "--set", "generation.max_new_tokns=3")[3:]).exit_code == 2


def test_members_with_different_vocabularies_exit_2(cli, job, tmp_path, monkeypatch):
    monkeypatch.setattr("raybatch.cluster.local_executor.LocalExecutor.load", None)
    other = save_tiny(tmp_path / "other", vocab_size=200)
    job |= {"ensemble": {"members": [job["model"]["name"], other]}, "scores": ["pe_t_mi"]}
    result = cli(*command(job)[3:])
    assert result.exit_code == 2
    assert other in result.stderr
    assert "different vocabularies" in result.stderr


@pytest.mark.parametrize("group", [(), ("oov",)])
def test_help_cuts_no_sentence_short_at_80_columns(group):
    def help_of(*names):
        printed = CliRunner().invoke(main, [*names, "--help"], terminal_width=80).stdout
        assert max(map(len, printed.splitlines())) <= 80
        return "".join(printed.split())  # a line may end at a hyphen

    for name, subcommand in (main.commands[group[0]] if group else main).commands.items():
        assert "".join(subcommand.help.partition("\n\n")[0].split()) in help_of(*group)
        for text in (subcommand.help, *(getattr(p, "help", None) or "" for p in subcommand.params)):
            assert "".join(text.split()) in help_of(*group, name)


def test_a_night_whose_file_has_not_come_is_not_taken_for_a_wrong_job(cli, tmp_path):
    rows = [{"text": "a", "lp": [-1.0]}]
    write_rows(tmp_path / "2026-03-01.jsonl", rows)
    job = {"datasets": {"logs": {"path": "{date}.jsonl", "logprobs": "lp"}}, "output": "out"}
    (tmp_path / "job.json").write_text(json.dumps(job))
    run = partial(cli, "run", str(tmp_path / "job.json"), "--date")
    assert "Check the corpus's `path`" in run("2026-03-02").stderr  # it has never been right
    assert run("2026-03-01").exit_code == 0
    result = run("2026-03-02")
    assert result.exit_code == 2 and "No rows of logs have arrived for 2026-03-02" in result.stderr
    assert "have arrived for 2026-03-02" in cli("status", str(tmp_path / "out")).stdout
    write_rows(tmp_path / "2026-03-02.jsonl", rows)
    assert run("2026-03-02").exit_code == 0

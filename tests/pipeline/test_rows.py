"""`raybatch rows` and `raybatch accept`, on jobs that need no model."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raybatch
from raybatch.pipeline import rows as rows_module
from raybatch.store import accepted, sorting
from raybatch.store.output import Output
from tests import test_cli
from tests.jobs import numbers, scores, sentences, write
from tests.logs import write_rows

cli = test_cli.cli

AWKWARD = ["=1+1", "+a", "-b", "@c", "\td", "\re", "'=f", "'g", 'h,"i"\nj', "\x1b[2Jk\u2028l"]


def logged(values, first=0):
    """Each text spells its row's `output_nll`, so a text with another's score shows."""
    return [{"id": first + n, "text": f"nll {v}", "lp": [-v]} for n, v in enumerate(values)]


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    write_rows("logs/a.jsonl", [*logged([0.5, 8, 0.25]), {"id": 3, "text": None}])
    write_rows("logs/b.jsonl", logged([4, 0.125, 16], 10))
    return {
        "calibration": {"table": logged(np.arange(1, 100) / 100), "logprobs": "lp"},
        "datasets": {"logs": {"path": "logs", "logprobs": "lp"}},
        "shard_rows": 2,
        "output": "out",
    }


@pytest.fixture
def exported(cli):
    def export(*options):
        result = cli("rows", "out", *options, "-o", "rows.parquet")
        assert result.exit_code == 0, result.stderr
        return pq.read_table("rows.parquet").to_pylist(), result.stderr

    return export


def column(rows, name):
    return [row[name] for row in rows]


def texts_given(rows):
    assert all(
        row["text"] in (None, f"nll {row['output_nll']:g}") for row in rows if not row["error"]
    )
    return [row["output_nll"] for row in rows if row["text"]]


def test_rows_come_most_unusual_first_with_errors_last_and_the_options_combine(logs, exported):
    raybatch.run(logs)
    rows, said = exported()
    assert column(rows, "id") == [12, 1, 10, 0, 2, 11, 3] and "Warning" not in said
    assert list(rows[0])[:3] == ["id", "text", "reason"] and rows[0]["reason"]
    assert texts_given(rows) == [16, 8, 4, 0.5, 0.25, 0.125]
    write_rows("logs/c.jsonl", logged([2, 0.75, 32], 20))
    raybatch.run(logs)
    assert texts_given(exported("--new")[0]) == [32, 2, 0.75]
    assert texts_given(exported("--flagged", "--new")[0]) == [32, 2]
    assert texts_given(exported("--flagged", "--top", "3")[0]) == [32, 16, 8]


@pytest.mark.parametrize("most", [None, 70])
def test_the_merge_of_runs_is_a_stable_sort(tmp_path, most):
    ranks = np.random.default_rng(0).choice([-1, 0, 2.5, 7, np.inf], 300)
    table = pa.table({"rank": ranks, "position": np.arange(300.0)})
    with patch.multiple(sorting, RUN_BYTES=5000, BATCH_BYTES=64, MOST_RUNS=3):
        tables = (table[n : n + 7] for n in range(0, 300, 7))
        found = pa.concat_tables(sorting.sorted_rows(tables, str(tmp_path), most))
    assert found["position"].to_pylist() == np.argsort(ranks, kind="stable")[:most].tolist()


def test_a_changed_corpus_gives_only_the_texts_that_it_can_prove(logs, exported):
    raybatch.run(logs)
    write_rows("logs/a.jsonl", logged([99, 0.25, 0.5, 98]))  # edited, moved and appended
    rows, said = exported()
    assert texts_given(rows) == [16, 4, 0.5, 0.25, 0.125] and "has changed" in said
    Path("logs/b.jsonl").rename("logs/z.jsonl")
    Path("logs/broken.parquet").write_text("half written")
    assert texts_given(exported()[0]) == [16, 4, 0.5, 0.25, 0.125]
    shutil.rmtree("logs")
    rows, said = exported()
    assert (texts_given(rows), len(rows)) == ([], 7) and "null in 7 of 7 rows" in said


def test_sampled_topped_up_and_permuted_datasets_of_unlike_types_share_one_file(logs, exported):
    own = logs["datasets"]["logs"]
    write_rows("c.jsonl", [row | {"id": "x", "reason": "mine"} for row in logged([64])])
    write_rows("d.jsonl", [row | {"reason": "spare"} for row in logged([5, 6, 7, 9, 10, 11])])
    logs["datasets"] = {
        "some": own | {"sample": 5, "domain": "in"},
        "first": own | {"rows": 2, "keep": ["text"]},
        "topped": own | {"path": "c.jsonl", "top_up": "d.jsonl", "keep": ["reason"]},
        "mixed": {"permute": "first"},
        "held": {"table": logged([3]), "logprobs": "lp"},
    }
    report = raybatch.run(logs)
    rows, said = exported()
    assert len(rows) == sum(figures["rows"] for figures in report["datasets"].values())
    assert {row["dataset"] for row in rows if not (row["text"] or row["error"])} == {"held"}
    assert texts_given(rows)[0] == 64 and "table in memory" in said and "changed" not in said
    assert (rows[0]["id"], rows[0]["kept_reason"], rows[0]["kept_text"]) == ("x", "mine", None)
    write_rows("logs/0.jsonl", logged(range(40, 60)))  # another sample, and other first rows
    assert texts_given(exported()[0]) == texts_given(rows)


def test_a_folder_without_arrivals_pairs_by_position_while_the_files_are_unchanged(logs, exported):
    raybatch.run(logs)
    shutil.rmtree("out/arrivals")
    write_rows("logs/0.jsonl", logged([7]))
    assert texts_given(exported("--new")[0]) == [16, 8, 4, 0.5, 0.25, 0.125]
    write_rows("logs/b.jsonl", logged([16, 4, 0.125], 10))
    rows, said = exported()
    assert texts_given(rows) == [] and "Run the job again" in said


def test_a_run_that_starts_meanwhile_is_not_turned_away_and_no_file_appears(logs, cli):
    raybatch.run(logs)
    schema_of = rows_module.score_schema

    def run_meanwhile(*arguments):
        Path("logs/b.jsonl").unlink()
        raybatch.run(logs)
        return schema_of(*arguments)

    with patch.object(rows_module, "score_schema", run_meanwhile):
        result = cli("rows", "out", "-o", "rows.csv")
    assert result.exit_code == 2 and "in use by another run" in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["logs", "out"]


def test_text_stays_text_in_a_spreadsheet_and_a_terminal_and_is_accepted_as_it_was(logs, cli):
    write_rows("logs/a.jsonl", [{"text": t, "id": t, "lp": [-99], "n": -1.5} for t in AWKWARD])
    logs["datasets"]["logs"]["keep"] = ["n"]
    raybatch.run(logs)
    cli("rows", "out", "--top", "10", "-o", "rows.csv")
    with Path("rows.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    cells = [f"'{text}" for text in AWKWARD[:7]] + AWKWARD[7:]
    assert column(rows, "text") == column(rows, "id") == cells and rows[0]["n"] == "-1.5"
    cli("rows", "out", "--top", "10", "-o", "rows.jsonl")
    lines = Path("rows.jsonl").read_text().splitlines()
    assert column(map(json.loads, lines), "text") == AWKWARD
    shown = cli("rows", "out").stdout
    assert r"text: \x1b[2Jk\u2028l" in shown and r'text: h,"i"\nj' in shown

    shutil.move("logs", "away")
    assert "Accepted 10 rows" in cli("accept", "out", "--rows", "rows.csv").stdout
    assert sorted(column(accepted.accepted_rows(Output("out")), "text")) == sorted(AWKWARD)
    shutil.move("away", "logs")
    assert "accepted before" in cli("accept", "out", "--rows", "rows.jsonl").stdout
    assert raybatch.run(logs)["datasets"]["logs"]["flagged"] == 2


@pytest.mark.parametrize("kept", [["id"], ["text"], None])
def test_accepted_rows_have_their_messages_and_answers_whatever_the_file_kept(logs, cli, kept):
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
    row = {"id": 7, "request": {"messages": chat}, "answer": "=hi", "lp": [-9]}
    write_rows("chats.jsonl", [row])
    logs["calibration"]["table"] = [row | {"answer": "a"} for row in logs["calibration"]["table"]]
    logs["calibration"]["output"] = "answer"
    logs["datasets"]["logs"] |= {
        "path": "chats.jsonl",
        "text": "request.messages",
        "output": "answer",
    }
    raybatch.run(logs)
    cli("rows", "out", "-o", "rows.csv")
    if kept:
        [row] = csv.DictReader(Path("rows.csv").read_text().splitlines())
        Path("rows.csv").write_text(f"{kept[0]}\n{row[kept[0]]}\n")
    else:
        Path("chats.jsonl").unlink()
    assert cli("accept", "out", "--rows", "rows.csv").exit_code == 0
    assert accepted.accepted_rows(Output("out")) == [{"text": chat, "output": "=hi"}]


def test_another_corpus_with_the_same_ids_is_accepted_by_its_own_texts(logs, cli):
    raybatch.run(logs)
    cli("accept", "out", "--rows", write_rows("other.jsonl", [{"id": 1, "text": "mine"}]))
    assert accepted.accepted_rows(Output("out")) == [{"text": "mine"}]


def test_mistakes_are_refused_and_change_nothing(logs, cli):
    raybatch.run(logs)
    raybatch.run({"detector": "out/detector", "datasets": logs["datasets"]}, "saved")
    assert "nll 16" in cli("rows", "saved").stdout
    write_rows("logs/b.jsonl", logged([5], 10))
    for name, row in {"unknown": {"id": 77}, "gone": {"id": 12}, "other": {"name": 1}}.items():
        write_rows(f"{name}.jsonl", [row])
    for arguments, words in {
        "rows out --dataset nope": "only 'logs'",
        "rows out -o rows.xlsx": ".csv, .jsonl or .parquet",
        "rows out -o logs/a.jsonl": "files that a run reads",
        "rows nowhere": "No run",
        "accept nowhere --undo": "No run",
        "accept out": "Give one of",
        "accept out --group 1": "no group 1",
        "accept out --rows unknown.jsonl": "has the id '77'",
        "accept out --rows gone.jsonl": "has changed",
        "accept out --rows other.jsonl": "`text` or `id`",
        "accept out --undo": "no accepted rows",
        "accept saved --rows gone.jsonl": "names a `detector`",
    }.items():
        result = cli(*arguments.split())
        assert result.exit_code == 2 and words in result.stderr, arguments
    with Output(str(Path("out").absolute())).lease():
        assert "in use" in cli("accept", "out", "--rows", "logs/a.jsonl").stderr
    assert not (Path("out/accepted").exists() or Path("nowhere").exists())


def test_a_group_is_exported_sampled_accepted_and_taken_back(job, tmp_path, cli, model_calls):
    job |= {"scores": ["ood"], "shard_rows": 256}
    job["calibration"]["path"] = write(tmp_path / "dev.parquet", sentences(199, 2))
    job["datasets"]["new"]["keep"] = {"group": "id"}
    write(tmp_path / "new.parquet", sentences(100, 3) + numbers(60, 0))
    [group], out = raybatch.run(job)["groups"]["new"], job["output"]
    cli("rows", out, "--group", str(group["id"]), "-o", str(tmp_path / "rows.parquet"))
    texts = pq.read_table(tmp_path / "rows.parquet")["text"].to_pylist()
    assert len(texts) == group["rows"] and set(numbers(60, 0)) <= set(texts)

    with patch.object(accepted, "MOST_ROWS", 25):
        assert "a sample of 25" in cli("accept", out, "--group", str(group["id"])).stderr
    assert "as acceptance 2" in cli("accept", out, "--group", str(group["id"])).stdout
    assert sorted(column(accepted.accepted_rows(Output(out)), "text")) == sorted(texts)
    model_calls.clear()
    raybatch.run(job)
    assert model_calls == [] and not any(scores(out)["flagged"][100:].to_pylist())
    assert "acceptance 2" in cli("accept", out, "--undo").stdout
    listed = cli("accept", out, "--list").stdout
    assert listed.count("undone") == listed.count("in force") == 1
    assert "acceptance 1" in cli("accept", out, "--undo", "1").stdout


def test_a_closed_pipe_is_no_traceback_and_neither_torch_nor_ray_is_imported(logs):
    write_rows("logs/a.jsonl", logged(np.arange(3000) / 100))
    raybatch.run(logs | {"shard_rows": 1024})
    script = "import sys; sys.modules.update(ray=None, transformers=None); import raybatch.__main__"
    command = [sys.executable, "-X", "importtime", "-c", script, "rows", "out"]
    with (
        Path("errors").open("w") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        assert process.stdout.readline().startswith("id 2999")
        process.stdout.close()
    lines = Path("errors").read_text().splitlines()
    assert all(line.startswith("import time") and not line.endswith(" torch") for line in lines)

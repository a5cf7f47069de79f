"""`raybatch rows` and `raybatch accept`, on jobs that need no model."""

import csv
import datetime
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
from raybatch.commands import rows as rows_module
from raybatch.opening import editing
from raybatch.store import accepted
from raybatch.store.editing import delete_rows
from raybatch.store.tables import ACCEPTED
from tests.commands import support
from tests.commands.support import accepted_rows, column, drop_first_texts, exported, folder, logged
from tests.jobs import numbers, scores, sentences, write
from tests.logs import write_rows
from tests.servers import s3_server
from tests.workbooks import write_workbook

logs = support.logs

AWKWARD = ["=1+1", "+a", "-b", "@c", "\td", "\re", "'=f", "'g", 'h,"i"\nj', "\x1b[2Jk\u2028l"]


def texts_given(rows):
    assert all(
        row["text"] in (None, f"nll {row['output_nll']:g}") for row in rows if not row["error"]
    )
    return [row["output_nll"] for row in rows if row["text"]]


def test_rows_come_most_unusual_first_with_errors_last_and_the_options_combine(logs, cli):
    raybatch.run(logs)
    rows, said = exported(cli)
    assert column(rows, "id") == [12, 1, 10, 0, 2, 11, 3] and "Warning" not in said
    assert list(rows[0])[:3] == ["id", "text", "reason"] and rows[0]["reason"]
    assert texts_given(rows) == [16, 8, 4, 0.5, 0.25, 0.125]
    write_rows("logs/c.jsonl", logged([2, 0.75, 32], 20))
    raybatch.run(logs)
    assert texts_given(exported(cli, "--new")[0]) == [32, 2, 0.75]
    assert texts_given(exported(cli, "--flagged", "--new")[0]) == [32, 2]
    assert texts_given(exported(cli, "--flagged", "--top", "3")[0]) == [32, 16, 8]


def test_the_commands_need_no_corpus_and_see_the_last_commit_after_a_failed_run(logs, cli):
    raybatch.run(logs)
    before = exported(cli)
    write_rows("logs/a.jsonl", logged([99]))
    with (
        patch("raybatch.pipeline.commit.draw_page", side_effect=OSError("The disk is full")),
        pytest.raises(raybatch.RunError),
    ):
        raybatch.run(logs)
    shutil.rmtree("logs")
    assert exported(cli) == before
    assert (
        json.loads(cli("compare", "out", "out", "--json").stdout)["datasets"]["logs"]["rows"] == 7
    )
    said = cli("accept", "out", "--rows", write_rows("ids.jsonl", [{"id": 12}, {"id": 3}])).stderr
    assert accepted_rows() == [{"text": "nll 16"}] and "1 row that could not be scored" in said


def test_the_commands_work_on_s3(logs, cli):
    with s3_server() as s3:
        raybatch.run(logs | {"output": (out := f"{s3.bucket}/out"), "shard_rows": 128})
        assert texts_given(exported(cli, "--top", "2", out=out)[0]) == [16, 8]
        cli("rows", out, "--flagged", "-o", listed := f"{s3.bucket}/flagged.csv")
        assert "Accepted 3 rows" in cli("accept", out, "--rows", listed).stdout
        assert "in force" in cli("accept", out, "--list").stdout
        assert "0 rows" in cli("compare", out, out, "-o", f"{s3.bucket}/differing.csv").stderr


def test_rows_that_have_left_are_retained_with_their_texts_until_those_expire(logs, cli):
    raybatch.run(logs, date="2026-01-01")
    assert "has no retained scores" in cli("rows", "out", "--retained").stderr
    Path("logs/b.jsonl").unlink()
    raybatch.run(logs, date="2026-01-09")
    rows, said = exported(cli, "--retained")
    assert list(rows[0])[:5] == ["dataset", "date", "id", "text", "reason"]
    assert texts_given(rows) == [16, 4, 0.125] and rows[0]["reason"] and "Warning" not in said
    assert texts_given(exported(cli, "--retained", "--flagged", "--top", "9")[0]) == [16, 4]
    assert "only 'logs'" in cli("rows", "out", "--retained", "--dataset", "nope").stderr

    write_rows("logs/a.jsonl", logged([0.5]))
    raybatch.run(logs | {"retain": {"store_days": 5}}, date="2026-01-10")
    rows, said = exported(cli, "--retained")
    assert [(row["id"], row["date"].day) for row in rows[:3]] == [(12, 1), (1, 9), (10, 1)]
    assert texts_given(rows) == [8, 0.25] and rows[0]["reason"] is None
    assert said.count("null in 3 of 6 rows") == 1 and "next run" not in said


def test_kept_columns_keep_their_types_and_values_whatever_their_names(logs, cli):
    kept = {
        'a"b': pa.array([1, 2], pa.timestamp("ns", "Asia/Tokyo")),
        "rank": pa.array([{"k": [1]}, None]),
        "group": pa.array([datetime.date.min, None]),
    }
    table = pa.table({"text": ["low", "high"], "lp": [[-1.0], [-2.0]], **kept})
    logs["datasets"]["logs"] = {"table": table, "logprobs": "lp", "keep": list(kept)}
    raybatch.run(logs)
    assert cli("rows", "out", "-o", "rows.parquet").exit_code == 0
    names = ["text", *kept]
    assert pq.read_table("rows.parquet").select(names) == table.select(names).take([1, 0])


def test_sampled_topped_up_and_permuted_datasets_of_unlike_types_share_one_file(logs, cli):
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
    rows, said = exported(cli)
    assert len(rows) == sum(figures["rows"] for figures in report["datasets"].values())
    assert all(row["text"] or row["error"] for row in rows)
    assert texts_given(rows)[0] == 64 and "mixed are given as they were before" in said
    assert (rows[0]["id"], rows[0]["kept_reason"], rows[0]["kept_text"]) == ("x", "mine", None)
    assert texts_given(exported(cli, "--dataset", "held")[0]) == [3]


def test_a_text_that_is_not_stored_is_null_and_its_row_cannot_be_accepted_by_id(logs, cli):
    raybatch.run(logs)
    drop_first_texts()
    rows, said = exported(cli)
    assert texts_given(rows) == [16, 4, 0.25, 0.125]
    assert said.count("null in 2 of 7 rows") == 1 and "the same corpus fills it in" in said
    result = cli("accept", "out", "--rows", write_rows("ids.jsonl", [{"id": 1}, {"id": 12}]))
    assert result.exit_code == 2 and "Run the job again" in result.stderr and not accepted_rows()


def test_a_reader_neither_waits_for_a_run_nor_turns_it_away(logs, cli):
    raybatch.run(logs)
    with folder().open():
        assert len(exported(cli)[0]) == 7 and cli("compare", "out", "out").exit_code == 0
    Path("rows.parquet").unlink()
    selected_rows = rows_module.selected_rows

    def run_meanwhile(*arguments):
        with Path("logs/b.jsonl").open("a") as file:
            print(json.dumps(logged([7], 13)[0]), file=file)
        raybatch.run(logs)
        return selected_rows(*arguments)

    with patch.object(rows_module, "selected_rows", run_meanwhile):
        result = cli("rows", "out", "-o", "rows.csv")
    assert result.exit_code == 2 and "Retry the same command" in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["logs", "out"]


def test_text_stays_text_in_a_spreadsheet_and_a_terminal_and_is_accepted_as_it_was(logs, cli):
    write_rows("logs/a.jsonl", [{"text": t, "id": t, "lp": [-99], "n": -1.5} for t in AWKWARD])
    logs["datasets"]["logs"]["keep"] = ["n"]
    raybatch.run(logs)
    cli("rows", "out", "--top", "10", "-o", "rows.csv")
    with Path("rows.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    cells = [f"'{text}" for text in AWKWARD[:7]] + AWKWARD[7:]
    assert column(rows, "text") == column(rows, "id") == cells and rows[0]["n"] == "-1.5"
    cli("rows", "out", "--top", "10", "-o", "rows.jsonl")
    lines = Path("rows.jsonl").read_text().splitlines()
    assert column(map(json.loads, lines), "text") == AWKWARD
    shown = cli("rows", "out").stdout
    assert r"text: \x1b[2Jk\u2028l" in shown and r'text: h,"i"\nj' in shown

    assert "Accepted 10 rows" in cli("accept", "out", "--rows", "rows.csv").stdout
    assert sorted(column(accepted_rows(), "text")) == sorted(AWKWARD)
    assert "accepted before" in cli("accept", "out", "--rows", "rows.jsonl").stdout
    assert raybatch.run(logs)["datasets"]["logs"]["flagged"] == 2


def test_a_formula_behind_white_space_stays_text_and_is_accepted_as_it_was(logs, cli):
    before = [" ", "\n", "\r\n", " \t ", "\xa0", "\u3000", "\u2028", "\ufeff", "\x01", "' ", " '"]
    formulas = [f"{start}=1+1" for start in before] + [" -2", "\n@a", " +b", "\uff1d1+1"]
    texts = [*formulas, " a=1", "\nb", "' c"]
    write_rows("logs/a.jsonl", [{"text": t, "id": t, "lp": [-99]} for t in texts])
    raybatch.run(logs)
    cli("rows", "out", "--top", str(len(texts)), "-o", "rows.csv")
    with Path("rows.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    cells = [f"'{text}" for text in formulas] + texts[len(formulas) :]
    assert column(rows, "text") == column(rows, "id") == cells

    cli("accept", "out", "--rows", "rows.csv")
    assert sorted(column(accepted_rows(), "text")) == sorted(texts)


def test_rows_come_back_from_a_spreadsheet_that_has_changed_their_texts(logs, cli):
    texts = ["café", "日本語", "中文字", "007", "=1+1"]
    rows = [{"text": t, "id": f"{n:02}", "lp": [-99 - n]} for n, t in enumerate(texts)]
    write_rows("logs/a.jsonl", rows)
    raybatch.run(logs)
    cli("rows", "out", "--top", "5", "-o", "rows.csv")
    saved = Path("rows.csv").read_bytes()
    assert saved.startswith(b"\xef\xbb\xbfid,")
    text = saved.decode("utf-8-sig")
    Path("misread.csv").write_text(saved[3:].decode("cp1252", "replace").replace("007", "7"))
    Path("ansi.csv").write_bytes(text.replace("007", "7").encode("cp1252", "replace"))
    cells = list(csv.reader(text.splitlines()))
    write_workbook("rows.xlsx", {"strings_to_numbers": True}, rows=cells)
    bare = [[cell.encode().decode("cp1252", "ignore") for cell in row[:2]] for row in cells]
    write_workbook("bare.xlsx", rows=bare)
    for path in ("misread.csv", "ansi.csv", "rows.xlsx", "bare.xlsx"):
        assert "Accepted 5 rows" in cli("accept", "out", "--rows", path).stdout
        assert sorted(column(accepted_rows(), "text")) == sorted(texts), path
        cli("accept", "out", "--undo")
    # Another night's row has another score and another text under the same id.
    write_rows("other.jsonl", [{"id": "01", "text": "한국어", "output_nll": 100.5}])
    cli("accept", "out", "--rows", "other.jsonl")
    assert accepted_rows() == [{"text": "한국어"}]
    assert cli("forget", "out", "--ids", "bare.xlsx").exit_code == 0
    assert not set(texts) & set(column(exported(cli)[0], "text"))


def test_a_text_too_long_for_excel_is_written_whole_with_a_warning(logs, cli):
    write_rows("logs/a.jsonl", [{"text": (text := "é, " * 11_000 + "."), "id": 0, "lp": [-99]}])
    raybatch.run(logs)
    assert "Excel" not in cli("rows", "out", "--slice", "id=12", "-o", "rows.csv").stderr
    assert "33,001 characters" in cli("rows", "out", "--top", "1", "-o", "rows.csv").stderr
    cli("accept", "out", "--rows", "rows.csv")
    assert accepted_rows() == [{"text": text}]


def test_accepted_rows_have_their_messages_and_answers_whatever_the_file_kept(logs, cli):
    chat = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]
    row = {"id": 7, "request": {"messages": chat}, "answer": "=hi", "lp": [-9]}
    logs["calibration"]["table"] = [row | {"answer": "a"} for row in logs["calibration"]["table"]]
    logs["calibration"]["output"] = "answer"
    chats = {"path": write_rows("chats.jsonl", [row]), "text": "request.messages"}
    logs["datasets"]["logs"] |= chats | {"output": "answer"}
    raybatch.run(logs)
    cli("rows", "out", "-o", "rows.csv")
    [cells] = csv.DictReader(Path("rows.csv").read_text("utf-8-sig").splitlines())
    for name in ("id", "text"):
        Path(f"{name}.csv").write_text(f"{name}\n{cells[name]}\n")
    foreign = write_rows("other.jsonl", [{"text": "cut", "messages": chat, "output": "=hi"}])
    for path in ("id.csv", "text.csv", "rows.csv", foreign):
        assert cli("accept", "out", "--rows", path).exit_code == 0
        messages = json.dumps(chat, separators=(",", ":"))
        assert accepted_rows() == [{"text": "hello", "messages": messages, "output": "=hi"}]
        cli("accept", "out", "--undo")


def test_a_backup_of_the_accepted_rows_is_restored_exactly(logs, cli):
    raybatch.run(logs)
    rows = [{"text": "nll 8", "text_pair": "=b", "output": "c"}, {"text": "nll  16", "output": "d"}]
    for row in rows:
        with editing(folder(), "testing") as catalog:
            accepted.accept(catalog, [row], None, None)
    shutil.copytree("out/accepted", "backup")
    shutil.rmtree("out")
    raybatch.run(logs)
    assert "Accepted 2 rows" in cli("accept", "out", "--rows", "backup/").stdout
    assert sorted(accepted_rows(), key=lambda row: row["output"]) == rows


def test_an_acceptance_that_has_lost_all_its_rows_is_listed_as_forgotten(logs, cli):
    raybatch.run(logs)
    assert "No rows have been accepted" in cli("accept", "out", "--list").stdout
    cli("accept", "out", "--rows", write_rows("ids.jsonl", [{"id": 1}]))
    with editing(folder(), "testing") as catalog:
        delete_rows(catalog, ACCEPTED, dict.fromkeys(catalog.files(ACCEPTED), np.arange(1)), map)
    assert "a file forgotten 0" in " ".join(cli("accept", "out", "--list").stdout.split())


def test_another_corpus_with_the_same_ids_is_accepted_by_its_own_texts(logs, cli):
    raybatch.run(logs)
    cli("accept", "out", "--rows", write_rows("other.jsonl", [{"id": 1, "text": "mine"}]))
    assert accepted_rows() == [{"text": "mine"}]


def test_mistakes_are_refused_and_change_nothing(logs, cli):
    write_rows("logs/c.jsonl", logged([5], 12))
    raybatch.run(logs)
    raybatch.run({"detector": "out/detector", "datasets": logs["datasets"]}, "saved")
    assert "nll 16" in cli("rows", "saved").stdout
    for name, row in {"unknown": {"id": 77}, "twice": {"id": 12}, "other": {"name": 1}}.items():
        write_rows(f"{name}.jsonl", [row])
    for arguments, words in {
        "rows out --dataset nope": "only 'logs'",
        "rows out -o rows.xlsx": ".csv, .jsonl or .parquet",
        "rows out -o logs/a.jsonl": "files that a run reads",
        "rows out -o out/rows/a.csv": "files that a run reads",
        "rows out --retained --new": "not with --retained",
        "accept nowhere --list": "No run",
        "rows nowhere": "No run",
        "accept nowhere --undo": "No run",
        "accept out": "Give one of",
        "accept out --group 1": "no group 1",
        "accept out --rows unknown.jsonl": "has the id '77'",
        "accept out --rows twice.jsonl": "Rows that differ have the id",
        "accept out --rows other.jsonl": "`text` or `id`",
        "accept out --undo": "no accepted rows",
        "accept saved --rows twice.jsonl": "names a `detector`",
    }.items():
        result = cli(*arguments.split())
        assert result.exit_code == 2 and words in result.stderr, arguments
    with folder().lease():
        assert "in use" in cli("accept", "out", "--rows", "logs/a.jsonl").stderr
    assert not (Path("out/accepted").exists() or Path("nowhere").exists())
    next(Path("out/rows/logs").iterdir()).write_text("damaged")
    assert "checksum. Run the job again" in cli("rows", "out").stderr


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
    assert sorted(column(accepted_rows(out), "text")) == sorted(texts)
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

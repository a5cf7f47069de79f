import json

import pyarrow.parquet as pq
import pytest

from raybatch.oov import Vocabulary
from tests.oov.mock import oov


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Vocabulary(known="î", oov="íñ").save("v.json")
    (tmp_path / "in.csv").write_text("id,text,tag\n7,el día,a\n07,,b\n8,año aîo,c\n9,plain,d\n")


def write(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def lines(path, *columns):
    return [tuple(json.loads(line)[c] for c in columns) for line in path.read_text().splitlines()]


def patch(*options):
    return oov("patch", "in.csv", "--vocabulary", "v.json", *options)


def test_every_row_is_kept_and_what_could_not_be_patched_is_counted():
    result = patch("-o", "p.parquet", "--keep", "tag")
    assert result.exit_code == 0
    assert "4 rows, 1 patched, 1 with characters left unpatched, 1 failed" in result.stdout
    assert "No substitute was free for ñ" in result.stderr
    assert pq.read_table("p.parquet").to_pydict() == {
        "id": ["7", "07", "8", "9"],
        "text": ["el dîa", None, "año aîo", "plain"],
        "original": ["el día", None, "año aîo", "plain"],
        "unpatched": ["", None, "ñ", ""],
        "error": [None, "the text is blank", None, None],
        "tag": ["a", "b", "c", "d"],
    }


@pytest.mark.parametrize("patched", ["p.parquet", "p.jsonl"])
def test_each_reply_is_restored_by_its_own_row(tmp_path, patched):
    patch("-o", patched)
    write(tmp_path / "r.jsonl", [{"id": n, "reply": "dîa"} for n in ("9", "7", "7", "07", "1")])
    result = oov("restore", "r.jsonl", "--text", "reply", "--patched", patched, "-o", "out.jsonl")
    assert "5 rows, 2 changed, 2 failed" in result.stdout
    assert lines(tmp_path / "out.jsonl", "id", "text", "error") == [
        ("9", "dîa", None),
        ("7", "día", None),
        ("7", "día", None),
        ("07", None, "its patched row has an error"),
        ("1", None, "no patched row has its id"),
    ]


def test_rows_with_one_id_are_paired_in_turn(tmp_path):
    (tmp_path / "in.csv").write_text("id,text\n1,día\n1,dña\n")
    patch("-o", "p.jsonl")
    oov("restore", "p.jsonl", "--patched", "p.jsonl", "-o", "out.jsonl")
    assert lines(tmp_path / "out.jsonl", "text") == [("día",), ("dña",)]


def test_replies_without_ids_are_paired_by_position(tmp_path):
    patch("-o", "p.parquet")
    (tmp_path / "r.txt").write_text("un dîa\nb\nc\ndîa\n")
    arguments = ["restore", "r.txt", "--patched", "p.parquet", "-o", "out.jsonl"]
    failed = oov(*arguments)
    assert failed.exit_code == 1
    assert "--by-position" in failed.stderr
    assert oov(*arguments, "--by-position").exit_code == 0
    assert lines(tmp_path / "out.jsonl", "text") == [("un día",), (None,), ("c",), ("dîa",)]


@pytest.mark.parametrize("count", [3, 5])
def test_pairing_by_position_needs_as_many_replies_as_rows(tmp_path, count):
    patch("-o", "p.parquet")
    (tmp_path / "r.txt").write_text("dîa\n" * count)
    result = oov("restore", "r.txt", "--patched", "p.parquet", "-o", "out.jsonl", "--by-position")
    assert result.exit_code == 2
    assert f"r.txt has {count} and p.parquet has 4" in result.stderr


def test_a_kept_column_whose_name_is_taken_gets_a_prefix(tmp_path):
    patch("-o", "p.jsonl", "--text", "tag", "--keep", "text")
    assert lines(tmp_path / "p.jsonl", "text", "keep.text")[0] == ("a", "el día")


def test_characters_that_were_never_probed_are_warned_of():
    Vocabulary(known="adeilnpî", oov="íñ").save("v.json")
    warning = patch("-o", "p.jsonl").stderr
    assert "1 of the corpus's characters, such as o," in warning
    assert "--chars in.csv --text text" in warning
    Vocabulary(known="adeilnopî", oov="íñ").save("v.json")
    assert "--chars" not in patch("-o", "p.jsonl").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "p.csv"], ".parquet or .jsonl"),
        (["-o", "in.csv"], "overwrite the input"),
        (["-o", "in.csv/p.jsonl"], "Cannot write"),
        (["-o", "."], "is a folder"),
        (["-o", "p.jsonl", "--text", "body"], "no column 'body'"),
    ],
)
def test_a_mistake_is_one_message_and_writes_nothing(tmp_path, options, message):
    result = patch(*options)
    assert result.exit_code == 2
    assert message in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"in.csv", "v.json"}


def test_an_edited_patched_file_is_refused(tmp_path):
    write(tmp_path / "p.jsonl", [{"id": 7, "text": "Say: dîa", "original": "día"}])
    result = oov("restore", "in.csv", "--patched", "p.jsonl", "-o", "out.jsonl")
    assert result.exit_code == 2
    assert "row 7" in result.stderr


def test_a_file_that_patch_did_not_write_is_refused():
    result = oov("restore", "in.csv", "--patched", "in.csv", "-o", "out.jsonl")
    assert result.exit_code == 2
    assert "as `raybatch oov patch` wrote it" in result.stderr

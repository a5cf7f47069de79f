import json

import pytest

from raybatch.corpus import json_records, limits
from raybatch.errors import JobError
from tests.corpus.support import load, pairs, put

A, B = '{"id": 1, "text": "a"}', '{"id": 2, "text": "b"}'
SHAPES = {
    "lines.jsonl": f"\ufeff{A}\r\n\r\n  \r\n\ufeff{B}",
    "lines.json": f"{A}\n{B}\n",
    "array.json": f"[{A},{B}]",
    "array.jsonl": f"[\n{A},\n{B}\n]",
    "wrapped.json": f'{{\n"version": 1,\n"data": [\n{A},\n{B}\n]}}',
    "columns.json": '{"id": [1, 2], "text": ["a", "b"]}',
    "pandas.json": '{"id": {"0": 1, "1": 2}, "text": {"0": "a", "1": "b"}}',
    "case.jsonl": '{"ID": 1, "Text": "a"}\n{"ID": 2, "text": "b"}',
}


@pytest.mark.parametrize("name", SHAPES)
def test_every_common_shape_gives_the_same_rows(tmp_path, name):
    assert pairs(load(put(tmp_path / name, SHAPES[name]))) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"id": 5, "text": "cut', "a.jsonl line 2 is not valid JSON"),
        pytest.param("[" * 100_000, "a.jsonl line 2 is not valid JSON", id="deep"),
        ("[1, 2]", "a.jsonl line 2 is not a JSON object"),
        ('{"id": 5}', "the text is null"),
        ('{"id": 5, "text": ["a"]}', "the text is not a string"),
        (r'{"id": 5, "text": "\ud83d"}', "the text holds half of a surrogate pair"),
    ],
)
def test_a_bad_line_is_an_error_row_among_good_ones(tmp_path, line, reason):
    table = load(put(tmp_path / "a.jsonl", f"{A}\n{line}\n{B}\n"))
    assert table["text"].to_pylist() == ["a", None, "b"]
    assert table["error"][1].as_py().startswith(reason)


@pytest.mark.parametrize("block", [1, 2, 3, 7])
def test_an_array_reads_the_same_wherever_the_blocks_end(tmp_path, monkeypatch, block):
    monkeypatch.setattr(json_records, "_BLOCK", block)
    path = put(tmp_path / "a.json", ' [ "a]" , 12.5e-3,{"text": "b,\\"c"}, 100000 , "d" ] ')
    assert load(path)["text"].to_pylist() == ["a]", None, 'b,"c', None, "d"]


@pytest.mark.parametrize(
    "content", [f"[{A}, {B}", f"[{A} {B}]", f"[{A}][{B}]", '[{"text": "cu', '{"text": ["a"]']
)
def test_a_broken_document_is_refused(tmp_path, content):
    with pytest.raises(JobError, match=r"a\.json is not valid as JSON"):
        load(put(tmp_path / "a.json", content))


def test_a_file_with_no_object_is_refused(tmp_path):
    with pytest.raises(JobError, match="does not start with JSON objects"):
        load(put(tmp_path / "a.jsonl", "id,text\n1,a\n"))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([7, "07"], ["7", "07"]),
        ([1, 2**70], ["1", "1180591620717411303424"]),
        ([1, 0.5], [1.0, 0.5]),
        ([True, None], [True, None]),
        ([["a"], []], [["a"], []]),
        ([{"a": 1}, {"b": "é"}], ['{"a": 1}', '{"b": "é"}']),
    ],
)
def test_a_key_gets_a_type_that_loses_nothing(tmp_path, values, expected):
    path = put(tmp_path / "a.json", json.dumps([{"text": "a", "x": x} for x in values]))
    assert load(path, keep=("x",))["keep.x"].to_pylist() == expected


@pytest.mark.parametrize("late", ['"7"', "1.5", "true"])
def test_a_type_that_changes_after_the_head_is_refused_by_row(tmp_path, monkeypatch, late):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 50)
    path = put(tmp_path / "a.jsonl", f"{A}\n" * 20 + f'{{"id": {late}, "text": "z"}}')
    with pytest.raises(JobError, match=f"row 21 has {late} for 'id'"):
        load(path)


def test_a_kept_key_that_first_appears_after_the_head_is_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 50)
    put(tmp_path / "a.jsonl", '{"id": 0, "text": "a", "x": "early"}')
    put(tmp_path / "b.jsonl", f"{A}\n" * 20 + '{"id": 9, "text": "z", "x": "late"}')
    assert load(tmp_path, keep=("x",))["keep.x"].to_pylist() == ["early", *[None] * 20, "late"]


def test_nan_is_a_missing_value(tmp_path):
    path = put(tmp_path / "a.jsonl", '{"id": 1, "text": NaN}\n{"id": NaN, "text": "b"}\n')
    table = load(path)
    assert (pairs(table), str(table["id"].type)) == ([(1, None), (None, "b")], "int64")

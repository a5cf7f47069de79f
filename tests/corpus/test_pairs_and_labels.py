import pytest

from raybatch.corpus import limits
from raybatch.errors import JobError
from tests.corpus.support import FORMATS, load, put, write

BOTH = {"text_pair": "text_pair", "label": "label"}
OPTIONAL = BOTH | {"optional": frozenset(BOTH)}


@pytest.mark.parametrize("extension", FORMATS)
def test_a_blank_pair_or_label_is_null_and_no_error(tmp_path, extension):
    columns = {"text": list("abcd"), "second": ["x", "", None, " "], "label": [0, 10, None, -1]}

    table = load(write(tmp_path / f"a.{extension}", columns), text_pair="second", label="label")

    assert table["text_pair"].to_pylist() == ["x", None, None, None]
    assert table["label"].to_pylist() == ["0", "10", None, "-1"]
    assert table["error"].null_count == 4


@pytest.mark.parametrize("extension", ["parquet", "jsonl"])
@pytest.mark.parametrize(
    ("labels", "texts"),
    [([True, False], ["true", "false"]), (["007", "NA"],) * 2, ([0.5, None], ["0.5", None])],
)
def test_labels_of_any_plain_type_become_text(tmp_path, extension, labels, texts):
    path = write(tmp_path / f"a.{extension}", {"text": ["a", "b"], "label": labels})

    assert load(path, label="label")["label"].to_pylist() == texts


def test_optional_columns_are_null_for_the_files_that_lack_them(tmp_path):
    write(tmp_path / "a.csv", {"text": ["a"], "text_pair": ["b"]})
    put(tmp_path / "b.txt", "c\n")
    write(tmp_path / "label=spam" / "c.parquet", {"text": ["d"]})

    table = load(tmp_path, **OPTIONAL)

    assert table["text_pair"].to_pylist() == ["b", None, None]
    assert table["label"].to_pylist() == [None, None, "spam"]
    with pytest.raises(JobError, match=r"a.csv has no column 'label'"):
        load(tmp_path, **BOTH)


def test_an_optional_json_key_may_first_appear_after_the_head(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 20)
    path = put(tmp_path / "a.jsonl", '{"text": "a"}\n' * 20 + '{"text": "b", "text_pair": "c"}\n')

    assert load(path, **OPTIONAL)["text_pair"].to_pylist() == [None] * 20 + ["c"]


def test_a_pair_that_is_too_long_or_no_string_makes_an_error_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "TEXT_BYTES", 5)
    rows = [f'{{"text": "a", "text_pair": {pair}}}\n' for pair in ('"123456"', '["x"]', '"12345"')]

    table = load(put(tmp_path / "a.jsonl", "".join(rows)), text_pair="text_pair")

    assert table["text_pair"].to_pylist() == [None, None, "12345"]
    assert table["error"].to_pylist() == [
        "the text_pair is longer than 5 bytes",
        "the text_pair is not a string but a list",
        None,
    ]


def test_lists_of_labels_are_refused(tmp_path):
    path = write(tmp_path / "a.parquet", {"text": ["a"], "label": [["x", "y"]]})
    with pytest.raises(JobError, match="the column 'label' holds list"):
        load(path, label="label")

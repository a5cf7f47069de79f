import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deltalake import write_deltalake
from pyarrow import parquet

from raybatch.corpus import limits
from raybatch.errors import JobError
from tests.corpus.support import load, load_table, pairs, put, put_lines, put_parquet, write

ROWS = [
    {"a": {"n": 1, "items": [{"say": "one"}, {"say": "uno"}]}},
    {"a": {"n": 2, "items": []}},
    {"a": None},
    {"a": {"n": 4, "items": [{"say": "four"}]}},
]
AS_TEXT = {"a": [json.dumps(row["a"]) for row in ROWS]}


def _delta(folder, **layout):
    write_deltalake(folder, pa.Table.from_pylist(ROWS))
    return load(folder, **layout)


SOURCES = {
    "jsonl": lambda d, **k: load(put_lines(d / "a.jsonl", ROWS), **k),
    "json": lambda d, **k: load(put(d / "a.json", json.dumps(ROWS)), **k),
    "columns": lambda d, **k: load(put(d / "a.json", pd.DataFrame(ROWS).to_json()), **k),
    "parquet": lambda d, **k: load(put_parquet(d / "a.parquet", ROWS), **k),
    "delta": _delta,
    "dicts": lambda d, **k: load_table(ROWS, **k),
    "pandas": lambda d, **k: load_table(pa.Table.from_pylist(ROWS).to_pandas(), **k),
    "polars": lambda d, **k: load_table(pl.DataFrame(ROWS), **k),
    "csv text": lambda d, **k: load(write(d / "a.csv", AS_TEXT), **k),
    "parquet text": lambda d, **k: load(write(d / "a.parquet", AS_TEXT), **k),
    "jsonl text": lambda d, **k: load(write(d / "a.jsonl", AS_TEXT), **k),
    "pandas text": lambda d, **k: load_table(pd.DataFrame(AS_TEXT), **k),
}


@pytest.mark.parametrize("source", SOURCES)
def test_a_row_that_lacks_the_path_is_marked_and_no_other(tmp_path, source):
    last = "a.items.-1.say"
    table = SOURCES[source](
        tmp_path, text="a.items.0.say", id="A.N", label="a.n", reference=last, keep=(last,)
    )
    assert table["text"].to_pylist() == ["one", None, None, "four"]
    assert table["error"].to_pylist() == [None, "the text is null", "the text is null", None]
    assert [n and float(n) for n in table["id"].to_pylist()] == [1, 2, None, 4]
    assert table["label"].to_pylist() == ["1", "2", None, "4"]
    assert table["reference"].to_pylist() == [["uno"], None, None, ["four"]]
    assert table[f"keep.{last}"].to_pylist() == ["uno", None, None, "four"]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("layout", "there"),
    [
        ({"text": "a.itmes.0"}, "'a' has the fields 'n', 'items'. Set `text`"),
        ({"text": "a.items.say"}, "'a.items' is a list"),
        ({"text": "a.items.0.say", "output": "a.items.2.say"}, "the longest has 2. Set `output`"),
        ({"text": "a.items.0.say", "keep": ("a.n.x",)}, "'a.n' has no fields. Set `keep`"),
        ({"text": "b.say"}, "no column 'b.say'. Its columns are 'a'"),
    ],
)
def test_a_path_that_no_row_has_is_refused_with_what_is_there(tmp_path, source, layout, there):
    with pytest.raises(JobError, match=there):
        SOURCES[source](tmp_path, **layout)


@pytest.mark.parametrize("writer", [put_lines, put_parquet, None])
def test_a_name_that_has_the_dot_wins(tmp_path, writer):
    rows = [{"a": {"b": {"c": "no"}, "d": "no", "e.f": "inner"}, "a.b": {"c": "yes"}, "a.d": "own"}]
    layout = {"text": "a.b.c", "id": "a.d", "text_pair": "a.e.f"}
    path = tmp_path / ("a.jsonl" if writer is put_lines else "a.parquet")
    table = load(writer(path, rows), **layout) if writer else load_table(rows, **layout)
    assert (pairs(table), table["text_pair"].to_pylist()) == ([("own", "yes")], ["inner"])


def test_a_path_leads_through_maps_whose_keys_may_have_dots(tmp_path):
    def maps(kind, key, value):
        return pa.array([{key: value}, {}], pa.map_(pa.string(), kind))

    columns = {
        "tags": maps(pa.string(), "gen_ai.prompt", "a lid"),
        "counts": maps(pa.int32(), "gen_ai.tokens", 7),
        "parts": maps(pa.list_(pa.string()), "x.y", ["z"]),
    }
    path = tmp_path / "a.parquet"
    parquet.write_table(pa.table(columns), path)
    table = load(path, text="tags.gen_ai.prompt", id="counts.gen_ai.tokens", label="parts.x.y.0")
    assert (pairs(table), table["label"].to_pylist()) == ([(7, "a lid"), (None, None)], ["z", None])
    with pytest.raises(JobError, match=r"'counts' has the fields 'gen_ai\.tokens'"):
        load(path, text="tags.gen_ai.prompt", id="counts.n")


@pytest.mark.parametrize("as_text", [False, True])
def test_a_nested_key_takes_its_type_from_late_rows_too(tmp_path, monkeypatch, as_text):
    monkeypatch.setattr(limits, "HEAD_CHARACTERS", 50)
    usage = [{"n": 5}] * 30 + [{"n": 5.5}]
    rows = [{"text": "a", "usage": json.dumps(u) if as_text else u} for u in usage]
    kept = load(put_lines(tmp_path / "a.jsonl", rows), keep=("usage.n",))["keep.usage.n"]
    assert kept.to_pylist() == [5.0] * 30 + [5.5]


def test_only_the_columns_that_paths_start_at_are_read(tmp_path, monkeypatch):
    asked, batches = [], parquet.ParquetFile.iter_batches

    def spy(self, rows, groups, names, **options):
        asked.extend(names)
        return batches(self, rows, groups, names, **options)

    monkeypatch.setattr(parquet.ParquetFile, "iter_batches", spy)
    load(put_parquet(tmp_path / "a.parquet", [ROWS[0] | {"b": "x"}]), text="a.items.0.say")
    assert set(asked) == {"a"}


def test_a_file_with_no_rows_has_every_item_of_a_list(tmp_path):
    parquet.write_table(pa.Table.from_pylist(ROWS)[:0], tmp_path / "a.parquet")
    assert len(load(tmp_path, text="a.items.0.say")) == 0

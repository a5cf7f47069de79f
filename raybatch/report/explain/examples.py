"""The most unusual rows: chosen in each file, and merged over a dataset."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.corpus.layout import KEEP
from raybatch.report.explain.unsupported import sentence_texts, sentences_of
from raybatch.report.schema import SliceName
from raybatch.scores import is_of_answer, ranking
from raybatch.text import EXCERPT_CHARACTERS, shortened

FLAGGED_AN_EXAMPLE = 20  # flagged rows that are listed, for each of `report.examples`
MOST_FLAGGED = 2000  # that are listed, over all datasets
MOST_SAMPLES = 3  # of a row
ANSWER_CHARACTERS = 8000  # of an answer or a sample that is listed for review
# What the report says of an example comes from these columns, and from those of numbers.
_TEXTS = ("text", "text_pair", "prediction")
_AS_STORED = ("key", "flagged", "truncated", "group", "doubtful", "vector", "new")


def shown(rows: pa.Table) -> pa.Table:
    """Stored rows as examples: their scores, with texts and ids that are short enough to show."""
    numbers = (
        f.name for f in rows.schema if f.type == pa.float64() and not f.name.startswith(KEEP)
    )
    columns = {name: rows[name] for name in (*numbers, *_AS_STORED) if name in rows.column_names}
    columns["id"] = shown_ids(rows["id"])
    texts = {name: rows[name] for name in _TEXTS if name in rows.column_names}
    if "excerpt" in rows.column_names:
        texts["text"] = pc.coalesce(rows["text"], rows["excerpt"])
    if "passage" in rows.column_names:
        texts["text"] = pc.coalesce(rows["passage"], texts["text"])
        if "text_pair" in texts:  # a passage is taken from both
            texts["text_pair"] = pc.if_else(rows["passage"].is_null(), texts["text_pair"], None)
    columns |= {name: _shortened(values.to_pylist()) for name, values in texts.items()}
    if "output" in rows.column_names:
        columns["output"] = _shortened(rows["output"].to_pylist(), ANSWER_CHARACTERS)
    if "lost" in rows.column_names:
        columns["lost"] = _lost_in_sight(rows["lost"], columns)
    if "best_evidence" in rows.column_names:
        parts = rows["unsupported"], sentence_texts(rows), rows["best_evidence"]
        columns["unsupported"] = _as_json(map(sentences_of, *(part.to_pylist() for part in parts)))
    if "samples" in rows.column_names:
        samples = (texts or [] for texts in rows["samples"].to_pylist())
        columns["samples"] = _as_json(
            [shortened(text, ANSWER_CHARACTERS) for text in s[:MOST_SAMPLES]] for s in samples
        )
    return pa.table(columns)


def of_answers(rows: pa.Table) -> list[str]:
    """Those of the rows' columns that the table of flagged rows has no use for."""
    return [name for name in ("output", "samples", "best_evidence") if name in rows.column_names]


def most_flagged(examples: int, datasets: int = 1) -> int:
    """How many flagged rows of one dataset are listed."""
    return max(examples, min(FLAGGED_AN_EXAMPLE * examples, MOST_FLAGGED // datasets))


def shown_ids(ids: pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """As integers or short texts, which JSON can hold."""
    return ids if pa.types.is_integer(ids.type) else _shortened(_ids(ids.combine_chunks()))


def merge(tables: Sequence[pa.Table | None], by: Sequence[str], count: int) -> pa.Table | None:
    if not (present := [table for table in tables if table is not None]):
        return None
    rows = pa.concat_tables(present, promote_options="default")
    return rows.take(highest(rows, by, count))


def merge_flagged(tables: Sequence[pa.Table | None], score: str, count: int) -> pa.Table | None:
    if not (present := [table for table in tables if table]):
        return None
    return first_flagged(pa.concat_tables(present, promote_options="default"), score, count)


def has_rows_of(listed: pa.Table, slices: Iterable[SliceName]) -> bool:
    """Whether each slice has a listed row. A repeated text is listed under one of its slices."""
    held = {item for row in listed["slices"].to_pylist() for item in json.loads(row).items()}
    return all((one["column"], one["value"]) in held for one in slices)


def with_rows_of_slices(
    listed: pa.Table, of_slices: Sequence[pa.Table], score: str, count: int
) -> pa.Table:
    """The last of the `listed` flagged rows give way to the rows `of_slices` that they lack."""
    rows = pa.concat_tables([*of_slices, listed], promote_options="default")
    places: dict[tuple[bytes, str], int] = {}
    for place, row in enumerate(rows.select(["key", "slices"]).to_pylist()):
        places.setdefault((row["key"], row["slices"]), place)
    rows = rows.take(list(places.values())[:count])
    return rows.take(_new_and_unusual_first(rows, score))


def first_flagged(rows: pa.Table, score: str, count: int) -> pa.Table:
    """Of flagged rows with a column `new`: the new ones first, and then the most unusual."""
    return rows.take(_distinct(_new_and_unusual_first(rows, score), rows["key"], count))


def _new_and_unusual_first(rows: pa.Table, score: str) -> np.ndarray:
    return np.lexsort((-ranking(score, rows), ~rows["new"].to_numpy()))


def unusualness(score: str, rows: pa.Table) -> np.ndarray:
    """The score, but accepted and common rows come last, however high it is for them."""
    values = ranking(score, rows)
    if "p_value" in rows.column_names and not is_of_answer(score):
        values[(rows["p_value"].to_numpy() == 1) & ~np.isnan(values)] = -np.inf
    return values


def most_unusual(values: np.ndarray, keys: pa.ChunkedArray, count: int) -> np.ndarray:
    """Positions, highest value first. A text that is repeated takes one place."""
    scored = np.count_nonzero(~np.isnan(values))  # NaN sorts last
    return _distinct(np.argsort(-values, kind="stable")[:scored], keys, count)


def highest(rows: pa.Table, by: Sequence[str], count: int) -> np.ndarray:
    """The positions of the highest rows by any of the scores, in the table's order."""
    chosen = [most_unusual(unusualness(score, rows), rows["key"], count) for score in by]
    return np.unique(np.concatenate(chosen))


def _distinct(order: np.ndarray, keys: pa.ChunkedArray, count: int) -> np.ndarray:
    """A row whose key is not known has no text to show, and is passed over."""
    first_of: dict[bytes, int] = {}
    for position in order.tolist():
        if len(first_of) == count:
            break
        if (key := keys[position].as_py()) is not None:
            first_of.setdefault(key, position)
    return np.array(list(first_of.values()), np.int64)


def _ids(ids: pa.Array) -> list[Any]:
    try:
        return ids.to_pylist()
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, and end in 9999
        spelled = (ids[n : n + 1].to_string(skip_new_lines=True) for n in range(len(ids)))
        valid = ids.is_valid().to_pylist()
        return [s.strip("[]") if ok else None for s, ok in zip(spelled, valid, strict=True)]


def _as_json(lists: Iterable[list[Any]]) -> pa.Array:
    return pa.array([json.dumps(items) if items else None for items in lists], pa.string())


def _shortened(values: list[Any], characters: int = EXCERPT_CHARACTERS) -> pa.Array:
    texts = [None if value is None else shortened(str(value), characters) for value in values]
    return pa.array(texts, pa.string())


def _lost_in_sight(lost: pa.ChunkedArray, columns: dict[str, pa.Array]) -> pa.Array:
    """Only the lost characters that the shortened texts still hold, so that they are bounded."""
    inputs = [columns[name].to_pylist() for name in ("text", "text_pair") if name in columns]
    kept = [
        "".join(sorted(set(characters or "") & set("".join(filter(None, texts)))))
        for characters, *texts in zip(lost.to_pylist(), *inputs, strict=True)
    ]
    return pa.array(kept, pa.string())

"""The most unusual rows: chosen in each shard, merged over a dataset, and explained."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch.report.context import ReportContext, percentiles
from raybatch.report.doubtful import doubtful_tokens
from raybatch.report.schema import Example
from raybatch.runners.answer import Answer
from raybatch.scores import ranking
from raybatch.text import shortened

CHARACTERS = 400  # kept of each text
_TEXTS = ("text", "text_pair", "output", "prediction")


def of_shard(
    rows: pa.Table, scores: pa.Table, by: Sequence[str], count: int, answers: Answer | None = None
) -> pa.Table:
    """The shard's examples: their columns of `scores`, with their keys and shortened texts.

    They are the highest by each of the scores `by`. `answers` are of the rows that have no error.
    """
    numbers = [field.name for field in scores.schema if pa.types.is_float64(field.type)]
    chosen = _highest(scores, rows["key"], by, count)
    among_scored = np.cumsum(scores["error"].is_null().to_numpy())[chosen] - 1
    rows, scores = rows.take(chosen), scores.take(chosen)
    columns = {name: scores[name] for name in (*numbers, "flagged", "truncated")}
    columns |= {"key": rows["key"], "id": shown_ids(rows["id"].combine_chunks())}
    for name, table in zip(_TEXTS, (rows, rows, scores, scores), strict=True):
        if name in table.column_names:
            columns[name] = _shortened(table[name].to_pylist())
    if "lost" in scores.column_names:
        columns["lost"] = _lost_in_sight(scores["lost"], columns)
    if answers:
        found = (json.dumps(doubtful_tokens(answers, row)) for row in among_scored)
        columns["doubtful"] = pa.array(found, pa.string())
    return pa.table(columns)


def shown_ids(ids: pa.Array) -> pa.Array:
    """As integers or short texts, which JSON can hold."""
    return ids if pa.types.is_integer(ids.type) else _shortened(_ids(ids))


def merge(tables: Sequence[pa.Table | None], by: Sequence[str], count: int) -> pa.Table | None:
    if not (present := [table for table in tables if table is not None]):
        return None
    rows = pa.concat_tables(present, promote_options="default")
    return rows.take(_highest(rows, rows["key"], by, count))


def explain(examples: pa.Table, context: ReportContext, score: str, count: int) -> list[Example]:
    """The highest examples by `score`, as the report gives them."""
    examples = examples.take(_most_unusual(ranking(score, examples), examples["key"], count))
    columns = [*context.scores, *context.flag_parts]
    values = {name: ranking(name, examples) for name in columns}
    standings = {
        name: percentiles(values[name], calibration)
        for name in columns
        if len(calibration := context.calibration_of(name))
    }
    return [
        Example(
            id=row.get("id"),
            text=row.get("text"),
            text_pair=row.get("text_pair"),
            output=row.get("output"),
            lost=row.get("lost"),
            truncated=row.get("truncated"),
            flagged=row.get("flagged"),
            p_value=row.get("p_value"),
            signal=_signal({part: values[part][place] for part in context.flag_parts}, context),
            scores={name: row[name] if math.isfinite(row[name]) else None for name in columns},
            percentiles={name: float(found[place]) for name, found in standings.items()},
        )
        | _of_answer(row)
        for place, row in enumerate(examples.to_pylist())
    ]


def _of_answer(row: dict[str, Any]) -> Any:
    found = {name: row[name] for name in ("prediction", "confidence") if name in row}
    return found | ({"doubtful": json.loads(row["doubtful"])} if "doubtful" in row else {})


def _highest(table: pa.Table, keys: pa.ChunkedArray, by: Sequence[str], count: int) -> np.ndarray:
    """The positions of the highest rows by any of the scores, in the table's order."""
    return np.unique(np.concatenate([_most_unusual(ranking(s, table), keys, count) for s in by]))


def _most_unusual(values: np.ndarray, keys: pa.ChunkedArray, count: int) -> np.ndarray:
    """Positions, highest value first. A text that is repeated takes one place."""
    first_of: dict[bytes, int] = {}
    scored = np.count_nonzero(~np.isnan(values))  # NaN sorts last
    for position in np.argsort(-values, kind="stable")[:scored].tolist():
        if len(first_of) == count:
            break
        first_of.setdefault(keys[position].as_py(), position)
    return np.array(list(first_of.values()), np.int64)


def _ids(ids: pa.Array) -> list[Any]:
    try:
        return ids.to_pylist()
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, and end in 9999
        spelled = (ids[n : n + 1].to_string(skip_new_lines=True) for n in range(len(ids)))
        valid = ids.is_valid().to_pylist()
        return [s.strip("[]") if ok else None for s, ok in zip(spelled, valid, strict=True)]


def _shortened(values: list[Any]) -> pa.Array:
    texts = [None if value is None else shortened(str(value), CHARACTERS) for value in values]
    return pa.array(texts, pa.string())


def _lost_in_sight(lost: pa.ChunkedArray, columns: dict[str, pa.Array]) -> pa.Array:
    """Only the lost characters that the shortened texts still hold, so that they are bounded."""
    inputs = [columns[name].to_pylist() for name in ("text", "text_pair") if name in columns]
    kept = [
        "".join(sorted(set(characters) & set("".join(filter(None, texts)))))
        for characters, *texts in zip(lost.to_pylist(), *inputs, strict=True)
    ]
    return pa.array(kept, pa.string())


def _signal(parts: dict[str, float], context: ReportContext) -> str:
    """The part of the flag's score that finds the row most unusual; else that score itself."""

    def strength(part: str) -> tuple[float, float]:
        calibration = context.calibration_of(part)
        # A strange row is often above every calibration row in several parts: then by how far.
        distance = (parts[part] - calibration.mean()) / (calibration.std() or 1)
        return float(percentiles(np.array(parts[part]), calibration)), float(distance)

    return max(parts, key=strength) if parts and context.calibration_rows else context.flag_score

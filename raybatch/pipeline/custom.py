"""Calling the functions of `custom_scores`, and refusing those that cannot work.

A function may read kept columns, which no row's key covers. So it is no pass: it is called whenever
a shard is scored, and its numbers are stored in `rows`, with the other scores.
"""

import logging
import math
import re
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from decimal import Decimal
from itertools import islice
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from raybatch import corpus
from raybatch.columns import COLUMNS, spread
from raybatch.config.resolved import ResolvedConfig
from raybatch.corpus.layout import KEEP, KEPT_BY, KEPT_TIME, listing
from raybatch.corpus.ratings import KEPT_ANSWER, KEPT_RATING, KEPT_WEIGHT
from raybatch.detector import fitted
from raybatch.errors import JobError
from raybatch.pipeline.logged import NO_OUTPUT
from raybatch.pipeline.shard_work import LoadedShard
from raybatch.pipeline.sources import Source
from raybatch.runners.answer import ANSWER
from raybatch.runners.decoder import DECODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.scores import SCORES, answers, is_custom
from raybatch.scores.custom import VALUES

log = logging.getLogger("raybatch")

ERRORS = "custom_error."  # begins the name of the shard's column that says why a row has no number
TRIED_ROWS = 32
_CONTENT = ("text", "text_pair", "messages", "output", "context", "samples", "logprobs")
_WRITERS = (ENSEMBLE, DECODER, ANSWER)  # of the column `output`, in the order that it takes them
# These stand beside the names of the scores: in a detector, in exports, and in the report's tables.
_RESERVED = {
    *(fitted.GROUPS, fitted.ACCEPTED, fitted.COMMON, fitted.CLASS_MIX, fitted.USAGE),
    *(answers.FILLED_P_ERROR, answers.FILLED_CALIBRATION),
    *("all", "copies", "dataset", "date", "day", "file", "fresh", "input_key", "nearest", "new"),
    *("rank", "reason", "row", "score", "shard", "slices", "terms"),
}


def check_names(names: Iterable[str]) -> None:
    taken = {*SCORES, *_RESERVED, *(column.name for column in COLUMNS)}
    for name in names:
        if name.lower() in taken or not is_custom(name.lower()):
            raise JobError(
                f"custom_scores.{name}: a score or a column has that name already. Choose another, "
                f"such as my_{name}."
            )
        taken.add(name.lower())


def with_custom_scores(shard: LoadedShard, config: ResolvedConfig) -> LoadedShard:
    """With two more columns for each: the numbers, and why a row has none."""
    if not config.custom_scores:
        return shard
    rows, is_readable = shard.rows, shard.rows["error"].is_null()
    given = _as_given(_with_written_output(shard)).filter(is_readable)
    for name, code in config.custom_scores.items():
        with code.loaded() as function:
            results = list(_results(function, given))
        errors = [f"{name} {_fault(r)}" if isinstance(r, BaseException) else None for r in results]
        values = [None if error else r for r, error in zip(results, errors, strict=True)]
        rows = rows.append_column(VALUES + name, spread(pa.array(values, "f8"), is_readable))
        rows = rows.append_column(ERRORS + name, spread(pa.array(errors, "str"), is_readable))
    return replace(shard, rows=rows)


def try_functions(config: ResolvedConfig, corpora: Mapping[str, list[Source]]) -> None:
    """Refuse a function that cannot be imported, or that fails on the first rows of all corpora.

    Answers that `model` has yet to write are stood in for by the texts.
    """
    if not config.custom_scores:
        return
    heads = {role: _head(sources[0], config) for role, sources in corpora.items() if sources}
    heads = {role: rows for role, rows in heads.items() if rows}
    for name, code in config.custom_scores.items():
        with code.loaded() as function:
            failures = {role: _failure(function, rows) for role, rows in heads.items()}
        watched = [failures[role] for role in failures if role.startswith("datasets")]
        is_hopeless = all(failures.values()) or (watched and all(map(_lacking_column, watched)))
        for role, failure in failures.items():
            if failure is None or isinstance(failure, _NotFinite):
                continue
            message = f"custom_scores.{name}: on the first rows of {role}, it {_fault(failure)}."
            if _lacking_column(failure):
                message += (
                    f" They have {listing(heads[role].column_names)}. Name that corpus's `output`, "
                    "or more of its columns under `keep`."
                )
            if not (is_hopeless or isinstance(failure, _WrongShape)):
                log.warning("%s", message)
                continue
            is_explained = isinstance(failure, _BadResult) or _lacking_column(failure)
            quoted = "" if is_explained else str(failure)
            error = JobError(message + f" It said: {quoted}" * bool(quoted))
            error.quoted = quoted
            raise error


class _BadResult(ValueError):
    """Its message holds nothing of a row."""


class _WrongShape(_BadResult):
    pass


class _NotFinite(_BadResult):
    """The way in which a function says that a row has no score."""


def _head(source: Source, config: ResolvedConfig) -> pa.Table:
    batches = corpus.read(source.files[:1], source.layout, source.schema, rows=TRIED_ROWS)
    rows = pa.Table.from_batches(islice(batches, 1), source.schema)
    if "output" not in rows.column_names and config.passes.intersection(_WRITERS):
        rows = rows.append_column("output", rows["text"])
    return _as_given(rows).filter(rows["error"].is_null())


def _failure(function: Callable[..., Any], rows: pa.Table) -> BaseException | None:
    """Why it gives none of the rows a number, or not one for each."""
    try:
        _numbers(function, rows)
    except _WrongShape as error:
        return error
    except (Exception, SystemExit):  # noqa: BLE001 (`_results` meets it again, and finds its rows)
        pass
    results = list(_results(function, rows))
    errors = [result for result in results if isinstance(result, BaseException)]
    return errors[0] if len(errors) == len(results) else None


def _with_written_output(shard: LoadedShard) -> pa.Table:
    """With the answers of `model`, if the corpus names none and some score has it write them."""
    rows = shard.rows
    writer = next((name for name in _WRITERS if name in shard.results), None)
    if writer is None or NO_OUTPUT in rows.column_names or "output" in rows.column_names:
        return rows
    return rows.append_column("output", shard.stored_texts(writer, "output"))


def _as_given(rows: pa.Table) -> pa.Table:
    """The table that a function gets."""
    ours = {KEEP + name for name in (KEPT_TIME, KEPT_ANSWER, KEPT_RATING, KEPT_WEIGHT)}
    columns = {name: rows[name] for name in _CONTENT if name in rows.column_names}
    for name in rows.column_names:
        if name.startswith(KEEP) and name not in ours:
            columns.setdefault(name.removeprefix(KEEP).removeprefix(KEPT_BY), rows[name])
    return pa.table(columns)


def _results(function: Callable[..., Any], rows: pa.Table) -> Iterator[float | BaseException]:
    """For each row, in order. They are halved until each one that it fails on is alone."""
    waiting = [rows] if rows else []
    while waiting:
        part = waiting.pop()
        try:
            yield from _numbers(function, part)
        except (Exception, SystemExit) as error:  # noqa: BLE001 (the row is marked with it)
            if len(part) == 1 or _lacking_column(error):
                yield from [error] * len(part)
            else:
                waiting += [part[len(part) // 2 :], part[: len(part) // 2]]


def _numbers(function: Callable[..., Any], rows: pa.Table) -> list[float | BaseException]:
    returned = function(rows)
    for method in ("to_pylist", "tolist", "to_list"):
        if hasattr(returned, method):
            returned = getattr(returned, method)()
            break
    if isinstance(returned, str | bytes | Mapping | set) or not isinstance(returned, Iterable):
        raise _WrongShape(f"returned one `{type(returned).__name__}`, and not a number a row")
    if len(values := list(returned)) != len(rows):
        raise _WrongShape(f"returned {len(values):,} values for {len(rows):,} rows")
    return list(map(_number, values))


def _number(value: Any) -> float | BaseException:
    value = value.as_py() if isinstance(value, pa.Scalar) else value
    if value is not None and not isinstance(value, Real | Decimal | np.bool_):
        return _BadResult(f"returned a value of type `{type(value).__name__}`, and no number")
    if value is None or not math.isfinite(value):
        return _NotFinite("returned a null, NaN or infinity")
    return float(value)


def _fault(error: BaseException) -> str:
    """It is stored, so it leaves out an error's message, which may hold a text or a secret."""
    if isinstance(error, _BadResult):
        return str(error)
    if column := _lacking_column(error):
        return f"reads a column `{column}` that the rows lack"
    frames = (f for f in traceback.walk_tb(error.__traceback__) if f[0].f_globals is not globals())
    place = next((f" at line {n} of {Path(f.f_code.co_filename).name}" for f, n in frames), "")
    return f"raised {type(error).__name__}{place}"


def _lacking_column(error: BaseException | None) -> str | None:
    in_arrows_words = re.search(r'Field "(.*)" does not exist in schema', str(error))
    return in_arrows_words[1] if in_arrows_words and isinstance(error, KeyError) else None

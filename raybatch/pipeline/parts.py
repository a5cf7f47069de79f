"""Giving each row every score that it can have.

A shard is split into parts, whose rows all have the same results. Each part is scored by the
detector less the scores that it cannot have, and the parts are put back in order.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.columns import LOGPROBS_SOURCE, MISSING_REASON
from raybatch.config import Flag
from raybatch.config.resolved import ResolvedConfig
from raybatch.detector.fitted import FittedDetector
from raybatch.pipeline.custom import ERRORS, with_custom_scores
from raybatch.pipeline.logged import NO_LOGPROBS, NO_OUTPUT, without_logprobs
from raybatch.pipeline.shard_work import LoadedShard
from raybatch.runners.answer import ANSWER
from raybatch.scores import SCORES
from raybatch.scores.answers import FILLED_CALIBRATION, FILLED_P_ERROR
from raybatch.scores.rows import Rows

NO_CLASS = "the row has no `label` that is one of the classifier's classes"
# Further columns of a part, from its detector, its shard, its scorable rows and their scores.
MoreColumns = Callable[[FittedDetector, LoadedShard, Rows, pa.Table], dict[str, Any]]


@dataclass(frozen=True)
class Part:
    places: np.ndarray  # of its rows in the whole shard
    shard: LoadedShard  # with only the results that all its rows have
    scores: list[str]  # none for the rows that failed, whose `error` says why
    logprobs_source: str | None  # "log", "model" or neither
    reasons: pa.Array  # why each row lacks a score or a result, or null


def split(shard: LoadedShard, config: ResolvedConfig) -> Iterator[Part]:
    shard = with_custom_scores(shard, config)
    by_pass = {name: shard.errors_of(name) for name in shard.results}
    by_score = _score_errors(shard, config)
    is_logged = np.zeros(len(shard.rows), bool)
    if NO_LOGPROBS in shard.rows.column_names:
        is_logged = shard.rows[NO_LOGPROBS].is_null().to_numpy()
    others = (errors for name, errors in by_pass.items() if name != ANSWER)
    reasons = _first(len(shard.rows), shard.rows["error"], *by_score.values(), *others)
    has = [np.asarray(errors.is_null()) for errors in (*by_score.values(), *by_pass.values())]
    is_scored = np.any(has[: len(by_score)], axis=0) & shard.rows["error"].is_null().to_numpy()
    if not MISSING_REASON.is_given(config):  # type: ignore[misc]
        is_scored &= np.asarray(reasons.is_null())
    patterns = np.packbits(np.column_stack([*has, is_logged]) & is_scored[:, None], axis=1)
    kinds = np.unique(patterns.view(f"V{patterns.shape[1]}").ravel(), return_inverse=True)[1]
    for kind in range(kinds.max(initial=-1) + 1):
        places = np.flatnonzero(kinds == kind)
        rows = shard.rows if len(places) == len(kinds) else shard.rows.take(places)
        if not is_scored[places].any():
            rows = _with_column(rows, "error", reasons.take(places))
            yield Part(places, replace(shard, rows=rows).only(()), [], None, reasons.take(places))
            continue
        first = int(places[0])
        passes = {name for name, errors in by_pass.items() if not errors[first].is_valid}
        source = "log" if is_logged[first] else "model" if ANSWER in passes else None
        part = replace(shard, rows=rows).only(passes - {ANSWER} if source == "log" else passes)
        scores = [name for name, errors in by_score.items() if not errors[first].is_valid]
        yield Part(places, part, scores, source, reasons.take(places))


def by_the_model(shard: LoadedShard) -> LoadedShard | None:
    """The shard with the model's log-probabilities in place of its log's, if it has both."""
    if ANSWER not in shard.results or NO_LOGPROBS not in shard.rows.column_names:
        return None
    return replace(shard, rows=without_logprobs(shard.rows))


def score_rows(
    detector: FittedDetector,
    shard: LoadedShard,
    embeddings: bool = False,
    more: MoreColumns | None = None,
) -> pa.Table:
    """A row of the detector's schema for each of the shard's, with any `more` columns."""
    return shard.placement.score(detector, lambda placed: _scores(placed, shard, embeddings, more))


def _scores(
    detector: FittedDetector, shard: LoadedShard, embeddings: bool, more: MoreColumns | None
) -> pa.Table:
    schema, parts, tables = detector.schema(embeddings), list(split(shard, detector.config)), []
    # A part of no rows comes first, so that every shard has the same columns.
    no_rows = Part(
        np.empty(0, int), replace(shard, rows=shard.rows[:0]), [], None, pa.array([], "str")
    )
    for part in (no_rows, *parts):
        narrowed = _for_part(detector, part) if part.scores else detector
        rows = part.shard.scorable(narrowed.config)
        table = narrowed.table(rows, part.shard.errors(), embeddings)
        for name, values in more(narrowed, part.shard, rows, table).items() if more else ():
            table = table.append_column(name, values)
        source = pa.repeat(pa.scalar(part.logprobs_source, pa.string()), len(table))
        reasons = pc.replace_substring_regex(part.reasons, "(?s): .*", "")  # it may quote the row
        for column, values in ((MISSING_REASON, reasons), (LOGPROBS_SOURCE, source)):
            if part.scores and column.name in schema.names:
                table = _with_column(table, column.name, values)
        tables.append(table)
    table = pa.concat_tables(tables, promote_options="default")
    if len(parts) > 1:
        table = table.take(np.argsort(np.concatenate([part.places for part in parts])))
    return table


def with_logged_output(table: pa.Table, rows: pa.Table) -> pa.Table:
    """The scores of a shard's `rows`, with the answers that the log has for them."""
    return _with_column(table, "output", rows["output"]) if "output" in rows.column_names else table


def _score_errors(shard: LoadedShard, config: ResolvedConfig) -> dict[str, pa.Array]:
    """For each score, why each row cannot have it, or null."""
    rows, errors = shard.rows, dict[str, pa.Array]()
    for name in sorted(config.settings.scores, key=lambda name: SCORES[name].rated):
        evidence = config.answer_evidence(name)
        causes = [shard.errors_of(p) for p in config.stored(config.needs(name)) - {ANSWER}]
        if evidence & {"words", "likeness"} and NO_OUTPUT in rows.column_names:
            causes.append(rows[NO_OUTPUT])
        if "words" in evidence and ANSWER in shard.results and "output" not in rows.column_names:
            causes.append(shard.errors_of(ANSWER))
        if "logprobs" in evidence:
            causes.append(_logprobs_errors(shard))
        if SCORES[name].labels == "of every row":
            causes.append(pc.if_else(shard.true_classes(config).is_null(), NO_CLASS, None))
        if name in config.custom_scores:
            causes.append(rows[ERRORS + name])
        if SCORES[name].rated:  # it reads the other scores
            causes += (errors[other] for other in errors if ANSWER not in SCORES[other].needs)
        errors[name] = _first(len(rows), *causes)
    return {name: errors[name] for name in config.settings.scores}


def _logprobs_errors(shard: LoadedShard) -> pa.Array:
    """Null where the log has them, or the model has given them."""
    if ANSWER not in shard.results:
        return shard.rows[NO_LOGPROBS]
    if NO_LOGPROBS not in shard.rows.column_names:
        return pc.coalesce(shard.errors_of(ANSWER), shard.stored_texts(ANSWER, NO_LOGPROBS))
    return pc.if_else(shard.rows[NO_LOGPROBS].is_valid(), shard.errors_of(ANSWER), None)


def _for_part(detector: FittedDetector, part: Part) -> FittedDetector:
    """With the part's scores. The model's log-probabilities are never judged by a log's."""
    config, calibration = detector.config, dict(detector.calibration)
    lacking = set(config.settings.scores).difference(part.scores)
    fits = {name: fit for name, fit in detector.fits.items() if name not in lacking}
    if part.logprobs_source == "model":
        if FILLED_P_ERROR in fits:
            fits["p_error"] = fits[FILLED_P_ERROR]
        if FILLED_CALIBRATION in fits:
            calibration |= fits[FILLED_CALIBRATION].arrays
    flag = (config.settings.flag or Flag()).model_copy(update={"score": config.flag_score})
    config = config.having(scores=part.scores, flag=flag)
    calibration = calibration if config.flag_score in part.scores else {}
    return replace(detector, config=config, fits=fits, calibration=calibration)


def _first(rows: int, *errors: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Each row's first error."""
    return pc.coalesce(pa.chunked_array([pa.nulls(rows, pa.string())]), *errors).combine_chunks()


def _with_column(table: pa.Table, name: str, values: pa.Array | pa.ChunkedArray) -> pa.Table:
    if name in table.column_names:
        return table.set_column(table.column_names.index(name), name, values)
    return table.append_column(name, values)

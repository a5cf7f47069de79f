"""The columns of a scored row. Each score adds more, and the job may keep some of the corpus's.

To add one, declare it in `COLUMNS`, with `is_given` and `values`. It is then computed, stored,
exported and documented, and if it holds text it expires with the text.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from raybatch.config.resolved import ResolvedConfig
from raybatch.corpus.layout import KEEP
from raybatch.corpus.times import TIME
from raybatch.groups import points
from raybatch.passes import Pass
from raybatch.runners import PASSES
from raybatch.runners.answer import ANSWER
from raybatch.runners.characters import CHARACTERS
from raybatch.runners.classes import CLASSES
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.grounding import GROUNDING
from raybatch.scores.answers import OUTSIDE, WORST_SENTENCE
from raybatch.scores.grounding import best_evidence, unsupported_spans
from raybatch.scores.rows import Rows
from raybatch.text import joined

Values = Callable[[Rows, ResolvedConfig], np.ndarray | None]


@dataclass(frozen=True)
class Column:
    name: str
    type: pa.DataType | None  # None if it has the corpus's type
    description: str
    holds_text: bool = False  # or anything from which the text could be guessed
    is_public: bool = True  # whether `scores/` has it, or only `rows/`
    # Whether a detector with this config gives it. The pipeline adds those that have no such test.
    is_given: Callable[[ResolvedConfig], object] | None = None
    values: Values | None = None  # of the rows that have no error, unless the detector has them


def _of_pass(field: str, *passes: Pass) -> Values:
    """A field of the result of the first of these passes that the rows have."""

    def values(rows: Rows, config: ResolvedConfig) -> np.ndarray | None:
        return next((getattr(rows.results[p], field) for p in passes if p in rows.results), None)

    return values


def _n_tokens(rows: Rows, config: ResolvedConfig) -> np.ndarray | None:
    results = rows.results
    of_inputs = (p for p in PASSES if p in results and not p.reads)
    read = [p for p in of_inputs if p != ANSWER or results[p].n_tokens.any()]
    scoring = [p for p in read if p != CLASSES or p in config.score_passes]
    return results[(scoring or read)[0]].n_tokens if read else None


def _truncated(rows: Rows, config: ResolvedConfig) -> np.ndarray:
    by_pass = (result.truncated for result in rows.results.values())
    return np.any([np.zeros(len(rows.keys), bool), *by_pass], axis=0)


def _prediction(rows: Rows, config: ResolvedConfig) -> np.ndarray | None:
    if CLASSES not in rows.results:
        return None
    log_probability = rows.results[CLASSES].log_probability
    names = config.class_names(log_probability.shape[-1])
    return np.array(names, object)[log_probability.argmax(axis=-1)]


def _confidence(rows: Rows, config: ResolvedConfig) -> np.ndarray | None:
    if CLASSES not in rows.results:
        return None
    return np.exp(rows.results[CLASSES].log_probability.max(axis=-1), dtype=np.float64)


def _unsupported(rows: Rows, config: ResolvedConfig) -> np.ndarray:
    return np.fromiter(map(unsupported_spans, rows.results[GROUNDING].by_row()), object)


def _worst_sentence(rows: Rows, config: ResolvedConfig) -> np.ndarray:
    return np.array([spans[0]["score"] if spans else 0.0 for spans in _unsupported(rows, config)])


def _best_evidence(rows: Rows, config: ResolvedConfig) -> np.ndarray:
    assert rows.content is not None
    claims, contexts = rows.results[GROUNDING].by_row(), rows.content["context"].to_pylist()
    return np.fromiter(map(best_evidence, claims, contexts), object)


def _has_grounding(config: ResolvedConfig) -> bool:
    return GROUNDING in config.passes


def _always(config: ResolvedConfig) -> bool:
    return True


def _may_lack_scores(config: ResolvedConfig) -> bool:
    """Whether a row can lack one thing that the job computes, and have another."""
    needs = {(config.needs(name), config.answer_evidence(name)) for name in config.settings.scores}
    if config.custom_scores and len(config.settings.scores) > 1:
        return True
    return len(needs) > 1 or config.passes != config.score_passes or config.reads_labels


def _private(name: str, kind: pa.DataType, description: str) -> Column:
    return Column(name, kind, description, holds_text=True, is_public=False)


EMBEDDINGS = tuple(
    Column(
        name,
        pa.list_(pa.float32()),
        f"With `embeddings`, the pooled states of the {source}.",
        holds_text=True,
        is_given=lambda config, source=source: source in config.passes | {ENCODER},  # type: ignore[misc]
        values=_of_pass("embedding", source),
    )
    for name, source in (("embedding_enc", ENCODER), ("embedding_dec", DECODER))
)
METRIC_COLUMNS = {
    metric: [Column(metric, pa.float64(), f"With a `reference` and this `metric`, {meaning}.")]
    for metric, meaning in {
        "bleu": "the output's sentence BLEU, from 0 to 100",
        "rouge2": "the output's ROUGE-2 F-measure, from 0 to 100",
        "exact_match": "100 if the output matches a reference, and else 0",
    }.items()
}
BLEU_COUNTS = Column(
    "bleu_counts",
    pa.list_(pa.int32()),
    "With `bleu`, both lengths, then the matched and the total n-grams for n from 1 to 4.",
)
METRIC_COLUMNS["bleu"].append(BLEU_COUNTS)
MISSING_REASON = Column(
    "missing_reason",
    pa.string(),
    "Why the row lacks some of the job's scores or its prediction, if it has the others.",
    is_given=_may_lack_scores,
)
LOGPROBS_SOURCE = Column(
    "logprobs_source",
    pa.string(),
    "Whether the answer's log-probabilities are from the `log` or from the job's `model`.",
    is_given=lambda config: ANSWER in config.passes,
)
COLUMNS = [
    Column("id", None, "The row's id, or else its file name and row number."),
    Column(
        "p_value",
        pa.float64(),
        "Roughly the share of calibration rows that score as high. It is 1 for an accepted row or "
        "a very common in-domain text, and null if there are too few calibration rows.",
        is_given=_always,
    ),
    Column("flagged", pa.bool_(), "Whether `p_value` is at most `flag.rate`.", is_given=_always),
    Column(
        "n_tokens", pa.int32(), "The input's length in tokens.", is_given=_always, values=_n_tokens
    ),
    Column(
        "truncated",
        pa.bool_(),
        "Whether a model left some of the row unread.",
        is_given=_always,
        values=_truncated,
    ),
    Column("error", pa.string(), "Why the row has no scores, or null.", is_given=_always),
    MISSING_REASON,
    LOGPROBS_SOURCE,
    Column(
        "output",
        pa.string(),
        "The logged answer, or else the generated one if a score decodes.",
        holds_text=True,
        is_given=lambda config: config.passes & {ENSEMBLE, DECODER, ANSWER},
        values=_of_pass("output", ENSEMBLE, DECODER, ANSWER),
    ),
    Column(
        "prediction",
        pa.string(),
        "A classifier's most probable class.",
        is_given=lambda config: config.settings.classifier,
        values=_prediction,
    ),
    Column(
        "confidence",
        pa.float64(),
        "The probability of that class.",
        is_given=lambda config: config.settings.classifier,
        values=_confidence,
    ),
    Column(
        OUTSIDE,
        pa.bool_(),
        "With `p_error`, whether the row is unlike all the rated rows.",
        is_given=lambda config: "p_error" in config.settings.scores,
    ),
    Column(
        "unsupported",
        pa.list_(pa.struct({"start": pa.int32(), "end": pa.int32(), "score": pa.float64()})),
        "With a `context`, the answer's doubtful sentences, the least supported first. Each has "
        "its `start` and `end` in characters of `output`, and a `score` from 0.03 to 1.",
        is_given=_has_grounding,
        values=_unsupported,
    ),
    Column(
        WORST_SENTENCE,
        pa.float64(),
        "The highest score in `unsupported`, or 0.",
        is_given=_has_grounding,
        values=_worst_sentence,
    ),
    Column(
        "best_evidence",
        pa.list_(pa.string()),
        "For each of `unsupported`, the sentences of the context that come nearest to it.",
        holds_text=True,
        is_public=False,
        is_given=_has_grounding,
        values=_best_evidence,
    ),
    Column(
        "lost",
        pa.string(),
        "With `oov_rate` or a vocabulary, the row's characters that the tokenizer loses.",
        holds_text=True,
        is_given=lambda config: CHARACTERS in config.passes,
        values=_of_pass("lost", CHARACTERS),
    ),
    Column(
        "unpatched",
        pa.string(),
        "With a vocabulary, the lost characters that had no substitute.",
        holds_text=True,
        is_given=lambda config: config.models.vocabulary,
        values=_of_pass("unpatched", CHARACTERS),
    ),
    *EMBEDDINGS,
    Column("group", pa.int64(), "The id of the row's group, or null."),
    *chain.from_iterable(METRIC_COLUMNS.values()),
    Column("time", TIME, "With the job key `time`, when the row arrived."),
    Column(
        "key",
        pa.binary(16),
        "A hash of the row's content, or null if it could not be read.",
        is_public=False,
    ),
    Column("first_seen", pa.string(), "The run that first held the row.", is_public=False),
    _private("text", pa.string(), "The text. Of a chat, it is the last user message."),
    _private("text_pair", pa.string(), "The second text of a pair."),
    _private("messages", pa.string(), "A chat's messages, as JSON."),
    _private("answer", pa.string(), "The logged answer."),
    _private("context", pa.list_(pa.string()), "The passages that the answer should rest on."),
    _private("samples", pa.list_(pa.string()), "The logged samples."),
    _private("logprobs", pa.list_(pa.float32()), "The answer's logged log-probabilities."),
    _private("excerpt", pa.string(), "The start of a text that is not stored whole."),
    _private("passage", pa.string(), "Of a long row or a chat, the most unfamiliar passage."),
    _private("doubtful", pa.string(), "The answer's least probable tokens, for the report."),
    _private("point_key", pa.uint64(), "One hash of all its words, by which groups spot repeats."),
    _private("vector", points.SCHEMA.field("vector").type, "The vector by which groups are found."),
    _private("words", points.SCHEMA.field("words").type, "A hash of each of its words."),
]
_POINT = {"point_key": "key", "vector": "vector", "words": "words"}
POINT_COLUMNS = tuple(_POINT)
TEXT_COLUMNS = ("text", "text_pair", "excerpt")


def public(rows: pa.Table) -> pa.Table:
    """The public columns of stored rows, under the names that users see."""
    private = {column.name for column in COLUMNS if not column.is_public}
    names = [name for name in rows.column_names if name not in private]
    kept = [name.removeprefix(KEEP) for name in names if name.startswith(KEEP)]
    shown = [n.removeprefix(KEEP) if n.startswith(KEEP) else public_name(n, kept) for n in names]
    return rows.select(names).rename_columns(shown)


def public_name(column: str, kept: Collection[str]) -> str:
    """One of our columns gives way to a kept column of the same name."""
    return public_name(f"raybatch_{column}", kept) if column in kept else column


def without_text(rows: pa.Table) -> pa.Table:
    """The public columns stay, as nulls, so that a dataset's files read as one table."""
    of_text = [c for c in COLUMNS if c.holds_text and c.name in rows.column_names]
    blanked = {c.name: pa.nulls(len(rows), rows[c.name].type) for c in of_text}
    rows = rows.drop_columns([column.name for column in of_text if not column.is_public])
    # What follows a colon may quote the row.
    blanked["error"] = pc.replace_substring_regex(rows["error"], "(?s): .*", "")
    return pa.table([blanked.get(name, rows[name]) for name in rows.column_names], rows.schema)


def as_points(rows: pa.Table) -> pa.Table:
    """Stored rows that have no error, as the search for groups takes them. `key` becomes `row`."""
    return rows.rename_columns([({"key": "row"} | _POINT).get(n, n) for n in rows.column_names])


def shown_texts(rows: pa.Table) -> list[str]:
    """As `joined_texts`, but a long row's or a chat's most unfamiliar passage."""
    passages = rows["passage"].to_pylist() if "passage" in rows.column_names else ()
    return [passage or text for text, passage in zip_longest(joined_texts(rows), passages)]


def joined_texts(rows: pa.Table) -> list[str]:
    """Each row's text with any pair, as reports show it. Empty if the row has none."""
    names = [name for name in TEXT_COLUMNS if name in rows.column_names]
    if all(rows[name].null_count == len(rows) for name in names[1:]):
        return (
            rows[names[0]].cast(pa.string()).fill_null("").to_numpy().tolist()
            if names
            else [""] * len(rows)
        )
    return [joined(*row) for row in zip(*(rows[name].to_pylist() for name in names), strict=True)]


def spread(values: pa.Array | pa.ChunkedArray, has_value: ArrayLike) -> pa.Array | pa.ChunkedArray:
    """The values of some rows, such as the scored ones, as a column with null for the others."""
    has_value = np.asarray(has_value, bool)
    return values.take(pa.array(np.cumsum(has_value) - 1, mask=~has_value))


def as_texts(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Ids as text, so that a column whose type widens with a new file still matches."""
    if pa.types.is_floating(ids.type):
        whole = (v if v is None or not v.is_integer() else int(v) for v in ids.to_pylist())
        return pa.array(["" if value is None else str(value) for value in whole], pa.string())
    try:
        return pc.cast(ids, pa.string()).fill_null("")
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return pa.array(map(repr, ids.to_pylist()), pa.string())

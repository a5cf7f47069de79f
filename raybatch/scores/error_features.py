"""`p_error` learns from these features of a row. Only the order of a feature's values counts.

Those of the log-probabilities follow glass-box quality estimation (Fomicheva et al., 2020).

It reads the text's length, the job's other scores, and each of these that all corpora have:

- `logprobs`: their mean, spread, quantiles, ends, and worst three in a row.
- `words`: lengths, copied and repeated words, numbers and punctuation, in the text and its answer.
- `entropy`: that of each token's distribution, when `model` gives the log-probabilities.
- `agreement`: the overlap of a generated answer with the rest of its beam.
- `likeness`: the cosine and BERTScore of a text and its logged answer, by `sentence_encoder`.
- `context`: `ungrounded`, its worst claims, each of its signs, and `nli_model`'s judgements.
- `samples`: `disagreement`, and each measure that it is made of.
- `classes`: a classifier's confidence, margin and entropy.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

import numpy as np
import regex

from raybatch.claims.claims import Signs
from raybatch.passes import FloatArray, IntArray, Pass, TextArray
from raybatch.runners.answer import ANSWER
from raybatch.runners.classes import CLASSES
from raybatch.runners.consistency import CONSISTENCY
from raybatch.runners.grounding import GROUNDING
from raybatch.runners.likeness import LIKENESS
from raybatch.scores.consistency import disagreement
from raybatch.scores.grounding import SUREST, log_odds, model_log_odds, ungrounded
from raybatch.scores.rows import Rows

Features = dict[str, np.ndarray]  # each [rows]

QUANTILES = (0, 0.1, 0.25, 0.5, 0.75, 0.9, 1)
CHARACTERS = 10_000  # of a text, whose words are compared
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]|[\p{L}\p{M}]+|\p{N}+")
_MARK = regex.compile(r"[\p{P}\p{S}]")


@dataclass(frozen=True)
class Evidence:
    source: Pass
    features: Callable[[Rows], Features]


def features(rows: Rows, evidence: Collection[str]) -> Features:
    """Named `kind.feature`. The job's other scores, and the text's length, are always there."""
    from raybatch.scores import SCORES  # which imports this module

    assert rows.texts is not None
    found: Features = {
        f"scores.{name}": values
        for name, values in rows.scores.items()
        if not SCORES[name].made_from  # such a score only joins other columns
    }
    found.pop("scores.output_nll", None)  # it is the mean log-probability again
    found["text.characters"] = _lengths(rows.texts)
    for kind in evidence:
        found |= {f"{kind}.{n}": values for n, values in EVIDENCE[kind].features(rows).items()}
    if {"logprobs", "words"} <= set(evidence):
        found["words.token_length"] = found["words.characters"] / found["logprobs.tokens"]
    return found


def per_token(packed: TextArray) -> tuple[FloatArray, IntArray]:
    """All rows' values end to end, and how many each has. A row with none gets one 0."""
    filled = [values or bytes(4) for values in packed]
    return np.frombuffer(b"".join(filled), "<f4").astype(float), _lengths(filled) // 4


def means(values: FloatArray, counts: IntArray) -> FloatArray:
    return np.add.reduceat(values, counts.cumsum() - counts, dtype=float) / counts


def _shape(values: FloatArray, counts: IntArray) -> Features:
    """Of each row's values."""
    starts, row = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)
    mean, ordered = means(values, counts), values[np.lexsort((values, row))]
    found = {"mean": mean, "sum": mean * counts, "first": values[starts]}
    found["last"] = values[starts + counts - 1]
    found["deviation"] = np.sqrt(means(np.square(values - mean[row]), counts))
    for share in QUANTILES:
        found[f"q{share:.0%}"] = ordered[starts + np.rint(share * (counts - 1)).astype(int)]
    return found


def _of_logprobs(rows: Rows) -> Features:
    values, counts = per_token(rows.results[ANSWER].log_probabilities)
    starts, row = counts.cumsum() - counts, np.arange(len(counts)).repeat(counts)
    ahead = np.minimum(np.arange(len(values))[:, None] + range(3), (starts + counts - 1)[row, None])
    assert rows.texts is not None
    return _shape(values, counts) | {
        "tokens": counts,
        "tokens_to_text": counts / _lengths(rows.texts),
        "probability": means(np.exp(values), counts),
        "worst_three": np.minimum.reduceat(values[ahead].sum(axis=1), starts),
        **{f"below{p:.0%}": means(values < np.log(p), counts) for p in (0.1, 0.25, 0.5)},
    }


def _of_entropy(rows: Rows) -> Features:
    found = _shape(*per_token(rows.results[ANSWER].entropies))
    return {name: found[name] for name in ("mean", "deviation", "first", "q100%")}


def _of_words(rows: Rows) -> Features:
    assert rows.texts is not None
    answer = rows.results[ANSWER]
    compared = [_compare(*row) for row in zip(rows.texts, answer.output, strict=True)]
    characters = _lengths(answer.output)
    return {name: np.array([row[name] for row in compared]) for name in compared[0]} | {
        "characters": characters,
        "length_ratio": characters / _lengths(rows.texts),
    }


def _compare(text: str, answer: str) -> dict[str, float]:
    text, answer = text[:CHARACTERS], answer[:CHARACTERS]
    given, said = _WORD.findall(text.casefold()), _WORD.findall(answer.casefold())
    known = set(given)
    return {
        "word_ratio": (1 + len(said)) / (1 + len(given)),
        "word_length": len(text) / (1 + len(given)),
        "copied": sum(word in known for word in said) / (1 + len(said)),
        "added_repeats": _repeats(said) - _repeats(given),
        "changed_numbers": sum(word.isdigit() for word in known.symmetric_difference(said)),
        "added_marks": len(_MARK.findall(answer)) - len(_MARK.findall(text)),
        "capitals": sum(map(str.isupper, text)) / (1 + len(given)),
    }


def _repeats(words: list[str]) -> float:
    return 1 - len(set(words)) / len(words) if words else 0


def _of_likeness(rows: Rows) -> Features:
    found = rows.results[LIKENESS]
    return {"cosine": found.cosine, "precision": found.precision, "recall": found.recall}


def _of_classes(rows: Rows) -> Features:
    """Not which class it is: each one's error rate follows the mix of classes, which drifts."""
    classes = rows.results[CLASSES]
    log_p = classes.log_probability.astype(float)
    ordered = np.sort(log_p)
    return {
        "log_odds": ordered[:, -1] - np.logaddexp.reduce(ordered[:, :-1], axis=1),
        "margin": ordered[:, -1] - ordered[:, -2],
        "entropy": -(np.exp(log_p) * log_p).sum(axis=1),
        "truncated": classes.truncated,
    }


def _of_context(rows: Rows) -> Features:
    grounding = rows.results[GROUNDING]
    by_row = list(map(_of_claims, grounding.by_row()))
    named = {name: np.array([row[name] for row in by_row]) for name in by_row[0]}
    return named | {"ungrounded": ungrounded(grounding)}


def _of_claims(claims: np.ndarray) -> dict[str, float]:
    worst = np.sort(np.append(np.logaddexp(0, log_odds(claims)), [0, 0]))
    by_model, signs = model_log_odds(claims), claims["signs"].sum(axis=0, dtype=float)
    return dict(zip(Signs._fields, signs, strict=True)) | {
        "claims": len(claims),
        "worst": worst[-1],
        "second_worst": worst[-2],
        "mean": worst.sum() / max(1, len(claims)),
        "model_sum": by_model.sum(),
        "model_worst": max(by_model, default=np.log(SUREST)),
        "contradiction": np.nan_to_num(claims["contradiction"]).max(initial=0),
    }


def _of_samples(rows: Rows) -> Features:
    samples = rows.results[CONSISTENCY]
    measures = {name: values for name, values in vars(samples).items() if values.dtype.kind == "f"}
    return measures | {"disagreement": disagreement(samples)}


def _lengths(texts: Collection[str | bytes]) -> IntArray:
    return np.array([len(text) for text in texts])


EVIDENCE = {
    "logprobs": Evidence(ANSWER, _of_logprobs),
    "entropy": Evidence(ANSWER, _of_entropy),
    "agreement": Evidence(ANSWER, lambda rows: {"beams": rows.results[ANSWER].agreement}),
    "words": Evidence(ANSWER, _of_words),
    "likeness": Evidence(LIKENESS, _of_likeness),
    "classes": Evidence(CLASSES, _of_classes),
    "context": Evidence(GROUNDING, _of_context),
    "samples": Evidence(CONSISTENCY, _of_samples),
}

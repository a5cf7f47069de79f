"""Why a row is unusual, in a few plain words. None of it takes a model.

A reason describes a row that a score has singled out, and plays no part in flagging it. A rule
belongs here only if `benchmarks.reasons` finds it right nine times in ten. "A new topic" was not,
and neither was the part of a score in which a row stands highest.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np
import pyarrow as pa

from raybatch.detector.forms import GIBBERISH, LANGUAGE, REPETITION, forms_of, is_unspeakable
from raybatch.detector.usage import EDGE, FOREIGN_WORDS, Usage, pair, pairs_of
from raybatch.groups.words import hash_of, words_of
from raybatch.report.context import ReportContext, percentiles
from raybatch.scores import SCORES, describe, ranking
from raybatch.text import excerpt

ORDINARY, SHUFFLED = "nothing unusual", "shuffled words"
ORDINARY_P_VALUE = 0.1  # a row above it that is not flagged needs no explaining
HIGH_ORDER = 0.9  # the percentile of `ood_order` from which a row may be shuffled
ORDER_OVER_VOCABULARY = 2  # standard deviations, which set it apart from another style
MOST_WORDS = 6
_WORDS_IN_ORDER = 24  # that are tried in other orders


@dataclass(frozen=True)
class Reason:
    name: str | None  # None if no rule is sure
    words: Sequence[str] = ()  # that are to blame


def reasons(
    texts: Sequence[str | None], scores: pa.Table, context: ReportContext
) -> list[str | None]:
    """`scores` has the scores of those rows. A row with an error has no reason either."""
    return [reason.name if reason else None for reason in diagnose(texts, scores, context)]


def diagnose(
    texts: Sequence[str | None], scores: pa.Table, context: ReportContext
) -> list[Reason | None]:
    is_scored = ~np.isnan(ranking(context.flag_score, scores))
    diagnoses = [Reason(ORDINARY) if scored else None for scored in is_scored.tolist()]
    usage = None if SCORES[context.flag_score].of_answer else context.usage
    # A score with no parts measures one thing, which is then all that there is to say.
    otherwise = None if context.flag_parts else describe(context.flag_score)
    has_odd_order = _has_odd_order(scores, context)
    for row in np.flatnonzero(is_unusual(scores, context)).tolist():
        text = excerpt(texts[row] or "")
        if context.is_permuted:
            diagnoses[row] = Reason(SHUFFLED)
        elif text and usage:
            diagnoses[row] = _of_text(text, usage, otherwise, has_odd_order=has_odd_order[row])
        else:
            diagnoses[row] = Reason(otherwise)
    return diagnoses


def is_unusual(scores: pa.Table, context: ReportContext) -> np.ndarray:
    """The rows that need explaining."""
    is_ordinary = ranking("p_value", scores) > max(ORDINARY_P_VALUE, context.flag_rate)
    return np.logical_and(~np.isnan(ranking(context.flag_score, scores)), ~is_ordinary)


def signals(scores: pa.Table, context: ReportContext) -> list[str]:
    """The part of the flag's score that finds each row most unusual; else that score itself."""
    if not (standings := _standings(scores, context)):
        return [context.flag_score] * len(scores)
    # A strange row is often above every calibration row in several parts: then by how far.
    usual = {part: context.calibration_of(part) for part in standings}
    distances = [(ranking(p, scores) - c.mean()) / (c.std() or 1) for p, c in usual.items()]
    highest = np.lexsort((np.array(distances), np.array(list(standings.values()))), axis=0)[-1]
    return [list(standings)[part] for part in highest.tolist()]


def _standings(scores: pa.Table, context: ReportContext) -> dict[str, np.ndarray]:
    return {
        part: percentiles(ranking(part, scores), calibration)
        for part in context.flag_parts
        if len(calibration := context.calibration_of(part))
    }


def _has_odd_order(scores: pa.Table, context: ReportContext) -> list[bool]:
    """The flagged rows whose order is far stranger than their words."""
    if not {"ood_order", "ood_vocabulary"} <= (standings := _standings(scores, context)).keys():
        return [False] * len(scores)
    margin = ranking("ood_order", scores) - ranking("ood_vocabulary", scores)
    is_odd = (standings["ood_order"] >= HIGH_ORDER) & (margin >= ORDER_OVER_VOCABULARY)
    return list(is_odd & (ranking("p_value", scores) <= context.flag_rate))


def _of_text(text: str, usage: Usage, otherwise: str | None, *, has_odd_order: bool) -> Reason:
    words = words_of(text)
    hashes = list(map(hash_of, words))
    unknown = [word for word, code in zip(words, hashes, strict=True) if code not in usage.words]
    # Long words tell most, and numbers least.
    telling = sorted(dict.fromkeys(unknown), key=lambda word: (word.isdigit(), -min(len(word), 6)))
    blamed, share = telling[:MOST_WORDS], len(unknown) / max(1, len(words))
    for form in forms_of(text, words):
        if _is_usual(form, text, share, usage):
            continue
        if form == REPETITION and words:
            return Reason(form, [max(dict.fromkeys(words), key=words.count)])
        noise = [word for word in telling if form == GIBBERISH and is_unspeakable(word)]
        return Reason(form, noise[:MOST_WORDS] or blamed)
    if has_odd_order and _is_shuffled(hashes, usage):
        pairs = zip(pairwise(words), pairs_of(hashes)[1:], strict=False)
        unseen = [" ".join(both) for both, code in pairs if code not in usage.pairs]
        return Reason(SHUFFLED, list(dict.fromkeys(unseen))[: MOST_WORDS // 2])
    if len(words) > 2 * usage.lengths[1]:
        return Reason("far longer than usual", blamed)
    if len(words) < usage.lengths[0] / 2:
        return Reason("far shorter than usual", blamed)
    return Reason(otherwise, blamed)


def _is_usual(form: str, text: str, unknown_share: float, usage: Usage) -> bool:
    """Familiar words are neither noise nor foreign, whatever they look like."""
    if form in usage.forms or (form == GIBBERISH and unknown_share < FOREIGN_WORDS):
        return True
    return form.startswith(LANGUAGE) and not usage.foreign_language([text])


def _is_shuffled(hashes: Sequence[int], usage: Usage) -> bool:
    """Its words follow each other in the fit rows, and in this order hardly more than in any."""
    head = [EDGE, *hashes, EDGE][:_WORDS_IN_ORDER]
    known = {EDGE} | usage.words.intersection(head)
    seen = [pair(*both) in usage.pairs for both in pairwise(head) if known.issuperset(both)]
    if len(seen) < 5:
        return False
    follows = [sum(pair(first, second) in usage.pairs for second in known) for first in known]
    by_chance, at_best = fmean(follows) / (len(known) - 1), fmean(map(bool, follows))
    as_written = fmean(seen)
    return at_best - as_written >= 0.3 and as_written - by_chance <= 0.3 * (at_best - by_chance)

"""Why a row is unusual, in a few plain words. None of it takes a model.

A reason describes a row that a score has singled out, and plays no part in flagging it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import numpy as np
import pyarrow as pa

from raybatch.detector.forms import (
    ENGLISH,
    GIBBERISH,
    LANGUAGE,
    LATIN,
    REPETITION,
    forms_of,
    is_unspeakable,
)
from raybatch.detector.usage import EDGE, Usage, pair, pairs_of
from raybatch.groups.words import hash_of, words_of
from raybatch.report.context import ReportContext, percentiles
from raybatch.scores import SCORES, describe, ranking
from raybatch.text import excerpt

ORDINARY, SHUFFLED = "nothing unusual", "shuffled words"
ORDINARY_P_VALUE = 0.1  # a row above it that is not flagged needs no explaining
HIGH = 0.9  # the percentile from which a part of the score bears a reason out
MOST_WORDS = 6
_WORDS_IN_ORDER = 24  # that are tried in other orders


@dataclass(frozen=True)
class Reason:
    name: str
    words: Sequence[str] = ()  # that are to blame


def reasons(
    texts: Sequence[str | None], scores: pa.Table, context: ReportContext
) -> list[str | None]:
    """`scores` has the scores of those rows. A row with an error has no reason."""
    return [reason.name if reason else None for reason in diagnose(texts, scores, context)]


def diagnose(
    texts: Sequence[str | None], scores: pa.Table, context: ReportContext
) -> list[Reason | None]:
    is_scored = ~np.isnan(ranking(context.flag_score, scores))
    is_ordinary = ranking("p_value", scores) > max(ORDINARY_P_VALUE, context.flag_rate)
    odd = np.flatnonzero(is_scored & ~is_ordinary)
    ordinary, scores = Reason(ORDINARY), scores.take(odd)
    diagnoses = [ordinary if scored else None for scored in is_scored.tolist()]
    standings = {name: values.tolist() for name, values in _standings(scores, context).items()}
    usage, is_of_text = context.usage, not SCORES[context.flag_score].of_answer
    for place, (row, signal) in enumerate(zip(odd.tolist(), signals(scores, context), strict=True)):
        of_row = {part: values[place] for part, values in standings.items()}
        text = excerpt(texts[row] or "")
        if context.is_permuted:
            diagnoses[row] = Reason(SHUFFLED)
        elif text and usage and is_of_text:
            diagnoses[row] = _of_text(text, of_row, usage, describe(signal))
        else:
            diagnoses[row] = Reason(describe(signal))
    return diagnoses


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


def _of_text(text: str, standings: Mapping[str, float], usage: Usage, otherwise: str) -> Reason:
    words = words_of(text)
    hashes = list(map(hash_of, words))
    unknown = [word for word, code in zip(words, hashes, strict=True) if code not in usage.words]
    # Long words tell most, and numbers least.
    telling = sorted(dict.fromkeys(unknown), key=lambda word: (word.isdigit(), -min(len(word), 6)))
    blamed, share = telling[:MOST_WORDS], len(unknown) / max(1, len(words))

    def highest(*parts: str) -> float:
        """A score with no such parts leaves it to the words."""
        return max((standings[part] for part in parts if part in standings), default=1)

    for form in forms_of(text, words):
        if _is_usual(form, share, usage):
            continue
        if form == REPETITION and words:
            return Reason(form, [max(dict.fromkeys(words), key=words.count)])
        noise = [word for word in telling if form == GIBBERISH and is_unspeakable(word)]
        return Reason(form, noise[:MOST_WORDS] or blamed)
    if len(words) >= 6 and share >= 0.85 and not text.isascii() and _is_english(usage):
        return Reason(LANGUAGE, blamed)
    if share <= 0.25 and highest("ood_order") >= HIGH and _is_shuffled(hashes, usage):
        pairs = zip(pairwise(words), pairs_of(hashes)[1:], strict=False)
        unseen = [" ".join(both) for both, code in pairs if code not in usage.pairs]
        return Reason(SHUFFLED, list(dict.fromkeys(unseen))[: MOST_WORDS // 2])
    if len(words) > 2 * usage.lengths[1]:
        return Reason("far longer than usual", blamed)
    topic = highest("ood_topic", "ood_meaning", "ood_vocabulary")
    if (share >= 0.3 and topic >= HIGH) or (blamed and "ood_topic" in standings and topic >= 0.98):
        return Reason("a new topic", blamed)
    if len(words) < usage.lengths[0] / 2:
        return Reason("far shorter than usual", blamed)
    return Reason(otherwise, blamed)


def _is_usual(form: str, unknown_share: float, usage: Usage) -> bool:
    """Familiar words are neither noise nor foreign, whatever they look like."""
    if form.startswith((LANGUAGE, GIBBERISH)) and unknown_share < 0.4:
        return True
    return form in usage.forms or (form == ENGLISH and _is_english(usage))


def _is_english(usage: Usage) -> bool:
    """For all that is known: keywords and commands have no words that tell their language."""
    return not any(form.startswith("another") for form in usage.forms.keys() - {ENGLISH, LATIN})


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

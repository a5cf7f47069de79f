"""Figures in words, the same in the verdict, the page and the terminal."""

import re
from collections.abc import Sequence

from raybatch.report.schema import (
    DoubtfulToken,
    ErrorPrediction,
    ExpectedWrong,
    Late,
    Onset,
    Quality,
)

METRICS = {"bleu": "BLEU", "rouge2": "ROUGE-2", "exact_match": "Exact match"}


def percent(share: float) -> str:
    """One decimal, or as many as keep a few rows from reading as none, and most as all."""
    nearest_end = min(share, 1 - share)
    decimals = next((d for d in range(1, 9) if not 0 < nearest_end < 10 ** -(d + 2)), 9)
    return f"{share:.{decimals}%}"


def rate(share: float) -> str:
    """A share that the user set, as they would write it."""
    return f"{100 * share:g}%"


def percentile(share: float) -> str:
    """100 is kept for what is above every calibration row."""
    return str(100 if share == 1 else min(99, round(100 * share)))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    if len(names) > 3:
        return counted(len(names), "dataset")
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def size(count: float) -> str:
    """Of bytes, in decimal units."""
    power = min(4, (len(f"{count:.0f}") - 1) // 3)
    return f"{count / 1000**power:,.{min(power, 1)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def moment(timestamp: str) -> str:
    return f"{timestamp[:10]} {timestamp[11:16]} UTC"


def run_moment(timestamp: str, date: str | None) -> str:
    """When a run took place. One that was for another date goes by that, as its rows do."""
    return moment(timestamp) if date in (None, timestamp[:10]) else f"the run for {date}"


def since_clause(onset: Onset) -> str:
    night = "the night of " * (onset["basis"] == "nights")
    return f"since {night}{onset['day']}{', the first on record' * (not onset['scored_before'])}"


def with_late(sentence: str, late: Late | None) -> str:
    """Says why rows that are new tonight stand on earlier days of the timeline."""
    if not late:
        return sentence
    days = " to ".join(dict.fromkeys([late["first_day"], late["last_day"]]))
    return f"{sentence} Of these, {counted(late['rows'], 'row')} came late, dated {days}."


def without_secrets(text: str) -> str:
    """Less the user, password and options of any URI in it. The options can hold keys too."""
    return re.sub(r"(://[^?]*)\?\S+", r"\1", re.sub(r"(?<=://)[^/\s]*@", "", text))


def interval(wrong: ExpectedWrong) -> str:
    return f"{wrong['low']:.1%} to {wrong['high']:.1%}"


def gain_sentence(prediction: ErrorPrediction) -> str:
    left = dict(zip(prediction["set_aside"], prediction["wrong_left"], strict=True))
    return (
        f"With the 10% or 25% of highest p_error set aside, {percent(left[0.1])} or "
        f"{percent(left[0.25])} of the other rated rows are."
    )


def quality_gain(quality: Quality, score: str, dataset: str) -> str:
    before, after = (
        quality["value"] or 0,
        quality["curves"][score][quality["set_aside"].index(0.25)],
    )
    return (
        f"Setting aside the 25% of {dataset} that {score} ranks highest takes "
        f"{METRICS[quality['metric']]} from {before:.1f} to {after:.1f} ({after - before:+.1f})."
    )


def deviations(beyond: float) -> str:
    return f"+{beyond:.1f}σ" if beyond < 10 else f"+{number(beyond)}σ"


def token_label(doubtful: DoubtfulToken) -> str:
    """A token that shows as nothing is named or quoted."""
    token = doubtful["token"]
    if token is None:
        return f"token {doubtful['position'] + 1}"
    return token.strip() or (repr(token) if token else "(end)")


def number(value: float) -> str:
    """A score, to about three digits."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def code_point(character: str) -> str:
    return f"U+{ord(character):04X}"

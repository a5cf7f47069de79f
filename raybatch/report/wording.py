"""Figures in words, the same in the verdict, the page and the terminal."""

from collections.abc import Sequence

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


def number(value: float) -> str:
    """A score, to about three digits."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e9 else f"{value:.3g}"


def code_point(character: str) -> str:
    return f"U+{ord(character):04X}"

"""Putting a signal in standard deviations above an in-domain row of the same length."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

import numpy as np
from numpy.polynomial import polynomial

from raybatch.passes import FloatArray

_ROWS_A_COEFFICIENT = 30
LEAST_DEVIATION = 1e-3  # keeps a signal that is all but constant from amplifying rounding
_KNOTS = np.linspace(-2.3, 2.3, 19)  # normal scores, from the 1st percentile to the 99th
_TAIL_KNOTS = 4  # the steps at each end that give the slope beyond it
_PRIOR_ROWS = 100


@dataclass(frozen=True)
class Scale:
    """What a signal is for an in-domain row: a parabola in the log of its length, ± a deviation."""

    deviation: float
    shortest: float  # beyond these the parabola is no guide, and stays level
    longest: float
    constant: float
    linear: float = 0
    square: float = 0

    @classmethod
    def of(cls, values: FloatArray, lengths: FloatArray, *, given_length: bool) -> Self:
        shortest, longest = np.quantile(lengths, [0.01, 0.99], method="nearest")
        lengths = lengths.clip(shortest, longest)
        supported = min(len(np.unique(lengths)) - 1, len(values) // _ROWS_A_COEFFICIENT)
        trend = polynomial.polyfit(lengths - shortest, values, min(2, supported) * given_length)
        deviation = np.std(values - polynomial.polyval(lengths - shortest, trend))
        return cls(max(float(deviation), LEAST_DEVIATION), shortest, longest, *trend)

    def standardise(self, values: FloatArray, lengths: FloatArray) -> FloatArray:
        excess = lengths.clip(self.shortest, self.longest) - self.shortest
        expected = self.constant + self.linear * excess + self.square * excess**2
        return (values - expected) / self.deviation


def quantiles_of(standardised: FloatArray, *, may_tie: bool = False) -> FloatArray:
    """The values that `normal_scores` needs, strictly rising.

    They are drawn towards a normal variable's, since a few rows say little about a tail. If most
    rows `may_tie`, none is below a normal variable's, or the least step would be an outlier.
    """
    quantiles = np.quantile(standardised, [NormalDist().cdf(knot) for knot in _KNOTS])
    prior = _PRIOR_ROWS / (_PRIOR_ROWS + len(standardised))
    quantiles = (1 - prior) * quantiles + prior * _KNOTS
    return np.maximum(quantiles, _KNOTS) if may_tie else quantiles


def normal_scores(standardised: FloatArray, quantiles: FloatArray) -> FloatArray:
    """The values of a normal variable at the same percentiles, with logarithmic tails."""
    scores = np.interp(standardised, quantiles, _KNOTS)
    for end, inner in ((0, _TAIL_KNOTS), (-1, -1 - _TAIL_KNOTS)):
        slope = abs(_KNOTS[end] - _KNOTS[inner]) / (quantiles[end] - quantiles[inner])
        excess = ((standardised - quantiles[end]) * slope).clip(min=0)
        scores += np.sign(slope) * np.log1p(excess)
    return scores

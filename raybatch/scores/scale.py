"""Putting a signal in standard deviations above an in-domain row of the same length."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.polynomial import polynomial

from raybatch.passes import FloatArray

_ROWS_A_COEFFICIENT = 30
LEAST_DEVIATION = 1e-3  # keeps a signal that is all but constant from amplifying rounding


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

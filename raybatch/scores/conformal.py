"""A conformal p-value says how a row's score stands among those of the calibration rows.

A row drawn like the calibration rows has p ≤ rate with probability at most `rate`, whatever the
score.

p = (1 + the calibration rows that score at least as high) / (1 + the calibration rows). The rate is
an average over calibration sets, so with a small set the share flagged can lie well to either side.
A row ties with a calibration row that has the same text, or that scores lower by less than 1e-5 of
the calibration scores' interquartile range. For `ood`, whose vectors are rounded, that is 1e-4.
"""

import math
from fractions import Fraction

import numpy as np

from raybatch.passes import FloatArray, IntArray

VERSION = 3  # raise it whenever the same scores would get other p-values
TIE = 1e-5  # of the calibration scores' interquartile range
ROUNDED_TIE = 1e-4  # for a score of rounded vectors, where a last digit can move a value a step


def distinct_inputs(values: FloatArray, keys: IntArray, is_common: np.ndarray) -> IntArray:
    """The rows that calibrate, by rising value: the highest copy of each uncommon text."""
    falling = np.lexsort((keys[: len(values)], values))[::-1]
    falling = falling[~is_common[falling]]
    return falling[np.sort(np.unique(keys[falling], return_index=True)[1])][::-1]


def distinct_answers(values: FloatArray, keys: IntArray) -> IntArray:
    """The same for a score of answers, where rows with one text are copies only if they tie."""
    order = np.lexsort((keys[: len(values)], values))
    is_copy = (np.diff(values[order]) == 0) & (np.diff(keys[order]) == 0)
    return np.delete(order, 1 + np.flatnonzero(is_copy))


def with_ties(calibration_sorted: FloatArray, tie: float = TIE) -> FloatArray:
    """The calibration scores, raised by a little more than float32's rounding moves a score.

    The batch decides the last digits of a score. Rows that a model cannot tell apart would
    otherwise tie in one run and not in the next. This can only raise a p-value.
    """
    finite = calibration_sorted[np.isfinite(calibration_sorted)]
    low, high = np.quantile(finite, [0.25, 0.75]) if len(finite) else (0, 0)
    return calibration_sorted + tie * (high - low)


def as_calibrated(
    values: FloatArray, keys: IntArray, calibration_sorted: FloatArray, calibration_keys: IntArray
) -> FloatArray:
    """A row whose text is a calibration row's takes that row's value, so ties at any precision."""
    known, first = np.unique(calibration_keys, return_index=True)
    place = np.searchsorted(known, keys).clip(max=len(known) - 1)
    return np.where(known[place] == keys, calibration_sorted[first[place]], values)


def p_values(calibration_sorted: FloatArray, values: FloatArray) -> FloatArray:
    """(1 + calibration rows that score at least as high) / (1 + calibration rows); NaN for NaN."""
    rows = len(calibration_sorted)
    as_high = rows - np.searchsorted(calibration_sorted, values, side="left")
    return np.where(np.isnan(values), np.nan, (1 + as_high) / (1 + rows))


def rows_needed(rate: float) -> int:
    """The fewest calibration rows with which a row can be flagged: 1 / (1 + rows) ≤ rate."""
    rows = math.ceil(1 / Fraction(rate)) - 1
    # P-values are rounded: 1/3 passes for the rate 1/3, although that float is below a third.
    return rows - 1 if rows and 1 / rows <= rate else rows


def threshold(calibration_sorted: FloatArray, rate: float) -> float | None:
    """A row has p ≤ rate exactly when its value is above this. None if no row can."""
    rows = len(calibration_sorted)
    passing = np.count_nonzero(np.arange(1, rows + 2) / (1 + rows) <= rate)
    if passing == 0:
        return None
    return float(calibration_sorted[-passing]) if passing <= rows else -math.inf

"""A bigram model of token ids, with interpolated Kneser-Ney smoothing."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from raybatch.passes import FloatArray, IntArray

DISCOUNT = 0.75
VOCABULARY = 2**15  # nominal: it sets only how unlikely a token is that the fit never saw

Sequences = NDArray[np.object_]  # [rows], each an array of at least one id


@dataclass(frozen=True)
class Bigrams:
    codes: IntArray  # [distinct bigrams], ascending; see `_codes`
    counts: IntArray

    @classmethod
    def of(cls, rows: Sequences) -> Self:
        return cls(*np.unique(_codes(rows), return_counts=True))

    def surprise(self, rows: Sequences) -> FloatArray:
        """Each row's mean of −log p(token | the token before it)."""
        codes = _codes(rows)
        place = np.searchsorted(self.codes, codes).clip(max=len(self.codes) - 1)
        count = np.where(self.codes[place] == codes, self.counts[place], 0)
        context, token = np.divmod(codes, 2**32)
        contexts, tokens = np.divmod(self.codes, 2**32)

        # How likely a token is after an unknown context: by how many contexts it has followed.
        followed = _totals(tokens, token)
        spare = DISCOUNT * np.count_nonzero(np.bincount(tokens)) / VOCABULARY
        backoff = ((followed - DISCOUNT).clip(min=0) + spare) / len(self.codes)

        seen, followers = _totals(contexts, context, self.counts), _totals(contexts, context)
        mass = (count - DISCOUNT).clip(min=0) + DISCOUNT * followers * backoff
        probability = np.where(seen > 0, mass / seen.clip(min=1), backoff)
        lengths = _lengths(rows)
        return np.add.reduceat(-np.log(probability), lengths.cumsum() - lengths) / lengths


def _codes(rows: Sequences) -> IntArray:
    """(previous id + 1) · 2³² + id for every token. A row's first has the previous id −1."""
    ids, lengths = np.concatenate(rows.tolist()).astype(np.int64), _lengths(rows)
    previous = np.roll(ids, 1)
    previous[lengths.cumsum() - lengths] = -1
    return (previous + 1) * 2**32 + ids


def _lengths(rows: Sequences) -> IntArray:
    return np.array([len(row) for row in rows])


def _totals(values: IntArray, wanted: IntArray, weights: IntArray | None = None) -> np.ndarray:
    """How often each of `wanted` is among `values`."""
    return np.bincount(values, weights, minlength=wanted.max() + 1)[wanted]

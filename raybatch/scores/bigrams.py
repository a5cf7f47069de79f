"""Two signals compare a row's tokens and token pairs with the fit rows' and with text at large.

A rare name is unlikely in any corpus, so it says little, but a common word that the fit rows never
use says much. The signals are therefore likelihood ratios (Ren et al., 2019). They need no second
corpus: tokenizers number their subwords roughly by frequency, so Zipf's law gives a background from
the ids alone.

That background is q ∝ 1 / (id + 10). It has been measured with T5's and BERT's tokenizers, and is
noisier where ids are in another order, as they are for single characters and bytes.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from raybatch.passes import FloatArray, IntArray

DISCOUNT = 0.75
_ZIPF_OFFSET = 10
_ZIPF_TOTAL = np.log(2**15 / _ZIPF_OFFSET)  # for a nominal vocabulary; it grows very slowly

Sequences = NDArray[np.object_]  # [rows], as `Profile.ids` has them; at least one id each


@dataclass(frozen=True)
class Bigrams:
    codes: IntArray  # [distinct bigrams], ascending; see `_codes`
    counts: IntArray

    @classmethod
    def of(cls, rows: Sequences) -> Self:
        return cls(*np.unique(_codes(rows), return_counts=True))

    def disorder(self, rows: Sequences) -> FloatArray:
        """Each row's mean of log(p(token) / p(token | the token before it)).

        p is a bigram model with absolute discounting, which backs off to single tokens and then
        to the background.
        """
        codes = _codes(rows)
        place = np.searchsorted(self.codes, codes).clip(max=len(self.codes) - 1)
        count = np.where(self.codes[place] == codes, self.counts[place], 0)
        context, token = np.divmod(codes, 2**32)
        contexts, tokens = np.divmod(self.codes, 2**32)
        kinds, background = np.count_nonzero(np.bincount(tokens)), _background(token)
        alone = _smoothed(_totals(tokens, token, self.counts), self.counts.sum(), kinds, background)
        seen, followers = _totals(contexts, context, self.counts), _totals(contexts, context)
        probability = np.where(seen > 0, _smoothed(count, seen.clip(1), followers, alone), alone)
        return _row_means(np.log(alone / probability), rows)

    def shortfall(self, rows: Sequences) -> FloatArray:
        """Each row's mean of log((a token's expected count + 1) / (its count in the fit + 1))."""
        token = _codes(rows) % 2**32
        expected = self.counts.sum() * _background(token)
        seen = _totals(self.codes % 2**32, token, self.counts)
        return _row_means(np.log((expected + 1) / (seen + 1)), rows)


def repetition(rows: Sequences) -> FloatArray:
    """The share of each row's tokens that stand earlier in it too."""
    return 1 - np.bincount(distinct_tokens(rows)[0], minlength=len(rows)) / _lengths(rows)


def distinct_tokens(rows: Sequences) -> tuple[IntArray, IntArray]:
    """Each token of each row, once: the row's position, and the token."""
    places = np.arange(len(rows)).repeat(_lengths(rows))
    return np.divmod(np.unique(places * 2**32 + np.frombuffer(b"".join(rows), "<i4")), 2**32)


def _background(ids: IntArray) -> FloatArray:
    return 1 / ((ids + _ZIPF_OFFSET) * _ZIPF_TOTAL)


def _smoothed(count: IntArray, total: Any, kinds: Any, backoff: FloatArray) -> FloatArray:
    """Each of the `kinds` that were seen gives up a little of its count to `backoff`."""
    return (np.maximum(count - DISCOUNT, 0) + DISCOUNT * kinds * backoff) / total


def _row_means(values: FloatArray, rows: Sequences) -> FloatArray:
    lengths = _lengths(rows)
    return np.add.reduceat(values, lengths.cumsum() - lengths) / lengths


def _codes(rows: Sequences) -> IntArray:
    """(previous id + 1) · 2³² + id for every token. A row's first has the previous id −1."""
    ids, lengths = np.frombuffer(b"".join(rows), "<i4").astype(np.int64), _lengths(rows)
    previous = np.roll(ids, 1)
    previous[lengths.cumsum() - lengths] = -1
    return (previous + 1) * 2**32 + ids


def _lengths(rows: Sequences) -> IntArray:
    return np.fromiter(map(len, rows), np.int64) // 4


def _totals(values: IntArray, wanted: IntArray, weights: IntArray | None = None) -> np.ndarray:
    """How often each of `wanted` is among `values`."""
    return np.bincount(values, weights, minlength=wanted.max() + 1)[wanted]

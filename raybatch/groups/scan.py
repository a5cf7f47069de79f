"""A region is tested by Kulldorff's scan statistic, against the fit and calibration rows.

Of a region's k rows, x are the dataset's, which has the share p of all rows. The statistic is the
log-likelihood ratio of the region having a share of its own, or 0 without a large excess:

    x log(x / kp) + (k - x) log((k - x) / k(1 - p))

Its null distribution is that of its maximum over all candidate regions, when the dataset's rows and
the calibration rows are shuffled among each other. Fit rows stay in place: they sharpen the
statistic, and the test is exact even if they are drawn otherwise, or the vectors were fitted on
them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
from scipy import sparse
from scipy.special import rel_entr

from raybatch.groups import PERMUTATIONS
from raybatch.groups.points import SCHEMA, Reference, vectors_of, word_pairs
from raybatch.passes import FloatArray

LEAST_EXCESS = 3  # times the expected rows: with enough rows, any trifle is significant
LEAST_ROWS = 5
NEIGHBOURS = (10, 14, 20, 28, 40, 56, 80, 160)
MOST_CENTRES = 4096
CONTRAST = 0.8  # how much of the mean of the usual rows around a centre is taken off it
_WORD_BY_CHANCE, _NEIGHBOURS_BY_CHANCE = 0.05, 0.01
_AT_ONCE = 128  # centres or permutations, which bounds the matrices


@dataclass(frozen=True)
class Pool:
    """A dataset's rows, then the calibration rows, then the fit rows."""

    sizes: tuple[int, int, int]
    vectors: FloatArray  # [rows, width]
    vocabulary: np.ndarray  # [words], their hashes
    holds: sparse.csr_array  # [words, rows], 1 where the row holds the word

    @classmethod
    def of(cls, dataset: pa.Table, reference: Reference) -> Self:
        sides = dataset, reference.calibration, reference.fit
        points = pa.concat_tables(side.select(SCHEMA.names) for side in sides)
        rows, hashes = word_pairs(points)
        vocabulary, words = np.unique(hashes, return_inverse=True)
        shape = len(vocabulary), len(points)
        holds = sparse.csr_array((np.ones(len(rows), np.float32), (words, rows)), shape)
        sizes = len(dataset), len(reference.calibration), len(reference.fit)
        return cls(sizes, vectors_of(points), vocabulary, holds)

    @property
    def sides(self) -> FloatArray:
        """[rows, 3], 1 under each row's own side."""
        return np.eye(3, dtype=np.float32).repeat(self.sizes, axis=0)

    def usual_share(self, calibration: FloatArray, fit: FloatArray) -> FloatArray:
        """The share of in-domain rows in a region: at least that of the calibration rows."""
        both = (calibration + fit + 1) / (self.sizes[1] + self.sizes[2] + 1)
        return np.maximum(calibration / self.sizes[1], both)

    def statistic(
        self, rows: FloatArray, calibration: FloatArray, fit: FloatArray, *, excess: float
    ) -> FloatArray:
        """Of the regions that hold so many rows of each side; 0 below the `excess`."""
        expected = self.sizes[0] * self.usual_share(calibration, fit)
        is_excess = rows >= np.maximum(LEAST_ROWS, excess * expected)
        x, k = rows[is_excess].astype(float), (rows + calibration + fit)[is_excess].astype(float)
        p, values = self.sizes[0] / sum(self.sizes), np.zeros(rows.shape)
        values[is_excess] = rel_entr(x, k * p) + rel_entr(k - x, k * (1 - p))
        return values


def candidates(pool: Pool, random: np.random.Generator) -> sparse.csr_array:
    """[regions, rows]: the rows that hold a word, and the nearest rows of a centre.

    Nothing here may tell a dataset's row from a calibration row, or the null would be wrong. A
    region is left out if it is so small that a shuffle would often give all of it to the dataset:
    it could only raise the null.
    """
    shuffled, rows = sum(pool.sizes[:2]), len(pool.vectors)
    share, order = pool.sizes[0] / shuffled, random.permutation(rows)  # so that ties favour no side
    counts = pool.holds[:, :shuffled].sum(axis=1)
    regions = [pool.holds[(counts >= LEAST_ROWS) & (share**counts <= _WORD_BY_CHANCE)]]
    sizes = [k for k in NEIGHBOURS if k <= rows and share**k <= _NEIGHBOURS_BY_CHANCE]

    def nearest_to(centres: FloatArray) -> np.ndarray:
        others, starts = pool.vectors[order], range(0, max(len(centres), 1), _AT_ONCE)
        products = (centres[start : start + _AT_ONCE] @ others.T for start in starts)
        return order[np.vstack([_highest(product, sizes[-1]) for product in products])]

    if sizes:
        nearest = nearest_to(pool.vectors[random.permutation(shuffled)[:MOST_CENTRES]])
        nearest = nearest_to(_away_from_the_fit(pool, nearest, sizes[0]))
        regions += [_as_regions(nearest[:, :k], rows) for k in sizes]
    return sparse.vstack(regions, format="csr")


def _away_from_the_fit(pool: Pool, nearest: np.ndarray, closest: int) -> FloatArray:
    """A centre for each neighbourhood whose `closest` rows hold no more fit rows than usual.

    It is the mean of the other rows among those, less most of the mean of the neighbourhood's fit
    rows. What a new topic shares with a known one next to it then counts for little.
    """
    rows, is_fit = len(pool.vectors), nearest >= sum(pool.sizes[:2])
    is_sparse = is_fit[:, :closest].mean(axis=1) <= pool.sizes[2] / rows
    nearest, is_fit = nearest[is_sparse], is_fit[is_sparse]

    def mean(is_taken: np.ndarray) -> FloatArray:
        weights = is_taken / is_taken.sum(axis=1, keepdims=True).clip(min=1)
        return _as_regions(nearest[:, : is_taken.shape[1]], rows, weights) @ pool.vectors

    return mean(~is_fit[:, :closest]) - CONTRAST * mean(is_fit)


def _as_regions(members: np.ndarray, rows: int, weights: FloatArray | int = 1) -> sparse.csr_array:
    """[regions, rows], from each region's rows."""
    values = np.broadcast_to(weights, members.shape).astype(np.float32).ravel()
    starts = np.arange(len(members) + 1) * members.shape[1]
    return sparse.csr_array((values, members.flatten(), starts), (len(members), rows))


def null_maxima(pool: Pool, regions: sparse.csr_array, random: np.random.Generator) -> FloatArray:
    """[PERMUTATIONS], the highest statistic of any region after each shuffle."""
    shuffled = sum(pool.sizes[:2])
    counts, is_dataset = regions @ pool.sides, pool.sides[:shuffled, :1]
    both, fit = counts[:, :2].sum(axis=1, keepdims=True), counts[:, 2:]
    # Most regions have no excess even if all their rows that can be are the dataset's.
    able = pool.statistic(both, 0 * both, fit, excess=LEAST_EXCESS)[:, 0] > 0
    regions, both, fit = regions[able][:, :shuffled], both[able], fit[able]
    maxima = []
    for start in range(0, PERMUTATIONS, _AT_ONCE):
        count = min(_AT_ONCE, PERMUTATIONS - start)
        rows = regions @ random.permuted(is_dataset.repeat(count, axis=1), axis=0)
        values = pool.statistic(rows, both - rows, fit, excess=LEAST_EXCESS)
        maxima.append(values.max(axis=0, initial=0))
    return np.concatenate(maxima)


def _highest(values: FloatArray, count: int) -> np.ndarray:
    """The columns of each row's highest values, highest first."""
    columns = np.argpartition(values, -count)[:, -count:]
    return np.take_along_axis(columns, np.argsort(-np.take_along_axis(values, columns, 1)), 1)

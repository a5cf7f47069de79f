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
    """[regions, rows]: the rows that hold a word, and the nearest rows of a row.

    Nothing here may tell a dataset's row from a calibration row, or the null would be wrong.
    """
    shuffled, rows = sum(pool.sizes[:2]), len(pool.vectors)
    centres = pool.vectors[random.permutation(shuffled)[:MOST_CENTRES]]
    order = random.permutation(rows)  # so that ties favour no side
    others, most = pool.vectors[order], min(max(NEIGHBOURS), rows)
    chunks = (centres[n : n + _AT_ONCE] for n in range(0, len(centres), _AT_ONCE))
    nearest = order[np.vstack([_highest(chunk @ others.T, most) for chunk in chunks])]
    regions = [pool.holds[pool.holds[:, :shuffled].sum(axis=1) >= LEAST_ROWS]]
    for k in (k for k in NEIGHBOURS if k <= most):
        ones, starts = np.ones(len(centres) * k, np.float32), np.arange(len(centres) + 1) * k
        regions.append(
            sparse.csr_array((ones, nearest[:, :k].ravel(), starts), (len(centres), rows))
        )
    return sparse.vstack(regions, format="csr")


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

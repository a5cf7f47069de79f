"""What a fit needs to know about its rows, in a bounded form that merges across shards."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from raybatch.errors import JobError
from raybatch.passes import FloatArray

SAMPLE_ROWS = 4096
# Even a fit that takes no sample must know whether its rows hold two different texts.
_FEWEST_TEXTS = 2


@dataclass(frozen=True)
class Sample:
    """The distinct rows that drew the lowest lots, in the order of their lots.

    A lot depends on the row's content and the seed alone. So the sample is the same however the
    rows are sharded or ordered, and a repeated text is in it once.
    """

    capacity: int
    lots: NDArray[np.uint64]  # [rows]
    embeddings: FloatArray  # [rows, width]

    @classmethod
    def lowest(cls, capacity: int, lots: NDArray[np.uint64], embeddings: FloatArray) -> Self:
        chosen = np.unique(lots, return_index=True)[1][:capacity]
        return cls(capacity, lots[chosen], embeddings[chosen])

    def merge(self, other: Self) -> Self:
        return self.lowest(
            min(self.capacity, other.capacity),
            np.concatenate([self.lots, other.lots]),
            np.concatenate([self.embeddings, other.embeddings]),
        )


@dataclass(frozen=True)
class Statistics:
    count: int
    mean: FloatArray  # [width], float64
    scatter: FloatArray  # [width, width], float64: Σ (h − μ)(h − μ)ᵀ
    sample: Sample

    @classmethod
    def of(
        cls, embeddings: FloatArray, keys: NDArray[np.uint64], *, sample: bool, seed: int
    ) -> Self:
        """`keys` holds a hash of each row's content, equal for repeated texts."""
        count = len(embeddings)
        mean = embeddings.sum(axis=0, dtype=np.float64) / max(count, 1)
        centred = embeddings - mean
        capacity = SAMPLE_ROWS if sample else _FEWEST_TEXTS
        kept = Sample.lowest(capacity, draw_lots(keys, seed), embeddings)
        return cls(count, mean, centred.T @ centred, kept)

    def merge(self, other: Self) -> Self:
        """The statistics of both sets of rows. Centred sums lose no digits to a large mean."""
        if not self.count or not other.count:
            return self if self.count else other
        count = self.count + other.count
        gap = other.mean - self.mean
        between = np.outer(gap, gap) * (self.count * other.count / count)
        return type(self)(
            count,
            self.mean + gap * (other.count / count),
            self.scatter + other.scatter + between,
            self.sample.merge(other.sample),
        )

    @property
    def covariance(self) -> FloatArray:
        """The maximum-likelihood estimate."""
        return self.scatter / self.count

    def check_fittable(self) -> None:
        if len(self.sample.lots) < _FEWEST_TEXTS:
            raise JobError(
                f"`fit` has fewer than {_FEWEST_TEXTS} different texts among its {self.count:,} "
                "usable rows. Give it more in-domain rows."
            )
        if not np.isfinite(self.scatter).all():
            raise JobError(
                "The model gives NaN or infinite states for rows of `fit`. "
                "Check its weights, or set `precision: float32`."
            )


def draw_lots(keys: NDArray[np.uint64], seed: int) -> NDArray[np.uint64]:
    """Shuffle the keys one to one (SplitMix64), so that each seed orders the rows anew."""
    lots = keys + np.uint64((seed + 1) * 0x9E3779B97F4A7C15 % 2**64)
    lots = (lots ^ (lots >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    lots = (lots ^ (lots >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return lots ^ (lots >> np.uint64(31))

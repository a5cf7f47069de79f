"""A row's topic is judged by its cosine to the nearest fit rows.

Each fit row's cosine is lowered by half of that row's mean cosine to its own neighbours, as in CSLS
(Conneau et al., 2018). A row must therefore come closer to a tight topic than to a loose one.

Mean states are scaled to unit length and centred. The largest directions of most models hold length
and style, so their space is whitened, with 60% shrinkage. A sentence encoder's space is stretched
along the directions that part its topics. To find them, up to 4,096 fit rows are each replaced by
the mean of their nearest rows, four times over, which averages out their wording. Each principal
axis of those means is scaled by the eighth root of its variance.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.profile import Profile
from raybatch.scores.device import Array, beside
from raybatch.scores.neighbours import nearest_rows, nearest_similarity, unit

DISCOUNT = 0.5
SHRINKAGE = 0.6  # full whitening would drown the topic in the smallest directions
STRETCH = 0.125  # the power of its variance by which a semantic space's direction is scaled
SMOOTHED_ROWS, SMOOTHING_ROUNDS = 4096, 4
FEWEST_AVERAGED, MOST_AVERAGED = 5, 10
ROWS_AN_AVERAGED = 150  # a small fit averages fewer, or its topics would merge
SEMANTIC_AGREEMENT = 0.62  # sentence encoders were measured above 0.7, other models below 0.55
_LEAST_VARIANCE, _LEAST_SHARE = 1e-12, 1e-6


def is_semantic(profile: Profile) -> bool:
    """Tell whether the model is a sentence encoder, whose every token holds the text's meaning."""
    mean, end = (unit(states - states.mean(axis=0)) for states in (profile.mean, profile.end))
    return bool((mean * end).sum(axis=1).mean() > SEMANTIC_AGREEMENT)


@dataclass(frozen=True)
class Neighbours:
    centre: FloatArray  # [width]
    projection: FloatArray  # [width, width]
    points: FloatArray  # [fit rows, width]: unit vectors, in float32
    discounts: FloatArray  # [fit rows]

    @classmethod
    def of(cls, vectors: FloatArray, *, semantic: bool) -> Self:
        """The rows must be in a random order."""
        centre = vectors.mean(axis=0)
        centred = vectors - centre
        projection = _stretching(centred[:SMOOTHED_ROWS]) if semantic else _whitening(centred)
        points = unit(centred @ projection).astype(np.float32)
        discounts = DISCOUNT * nearest_similarity(points, points, skip=1)
        return cls(centre, projection, points, discounts.astype(np.float32))

    def project(self, vectors: Array) -> Array:
        projected = unit((beside(vectors, self.centre) - self.centre) @ self.projection)
        return beside(projected, self.points)

    def remoteness(self, vectors: Array) -> FloatArray:
        return -nearest_similarity(self.project(vectors), self.points, self.discounts)


def _whitening(centred: FloatArray) -> FloatArray:
    variances, axes = _principal_axes(centred)
    return axes / np.sqrt((1 - SHRINKAGE) * variances + SHRINKAGE * variances.mean())


def _stretching(centred: FloatArray) -> FloatArray:
    count = min(max(len(centred) // ROWS_AN_AVERAGED, FEWEST_AVERAGED), MOST_AVERAGED, len(centred))
    points = unit(centred).astype(np.float32)
    nearest = nearest_rows(points, points, count)  # each row is among its own
    for _ in range(SMOOTHING_ROUNDS):
        centred = sum((centred[rows] for rows in nearest.T), np.zeros_like(centred)) / count
    variances, axes = _principal_axes(centred)
    return axes * (variances / variances.max() + _LEAST_SHARE) ** STRETCH


def _principal_axes(centred: FloatArray) -> tuple[FloatArray, FloatArray]:
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return variances.clip(min=_LEAST_VARIANCE), axes

"""The cosine to the nearest fit rows."""

import numpy as np

from raybatch.passes import FloatArray

NEIGHBOURS = 5
_SIMILARITIES_AT_ONCE = 2**22
_LEAST_NORM = 1e-6


def nearest_similarity(
    points: FloatArray, known: FloatArray, discount: FloatArray | None = None, skip: int = 0
) -> FloatArray:
    """The mean of the highest few of cos(point, known row) − that row's `discount`.

    `skip` leaves out the very highest. scikit-learn's search would multiply in float64, and this
    runs over every row every night.
    """
    count, means = min(NEIGHBOURS + skip, len(known)), []
    for chunk in np.array_split(points, 1 + len(points) * len(known) // _SIMILARITIES_AT_ONCE):
        similarity = chunk @ known.T
        if discount is not None:
            similarity -= discount
        similarity.partition(-count)
        means.append(np.sort(similarity[:, -count:])[:, : count - skip].mean(1, dtype=np.float64))
    return np.concatenate(means)


def unit(vectors: FloatArray) -> FloatArray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=_LEAST_NORM)

"""Rows that a user has accepted, and their like. None of them is flagged.

A few dozen accepted rows barely move a fit on thousands, so their like would stay unfamiliar. A row
is therefore like them if its topic vector is nearer to theirs than to the fit rows', and as near as
most of them are to each other. Both are needed: the first alone would let any foreign text pass
after one language is accepted, and the second alone anything at all after a mixed list.

Accepted rows join the fit rows, and they and their like get a p-value of 1. They never join the
calibration rows, because rows that were chosen for being odd would raise the threshold.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from raybatch.passes import FloatArray

LABEL = "accepted "  # with its number, the class of an acceptance's rows
NEIGHBOURS = 3
LOOSEST = 0.05  # the share of an acceptance's rows that lie too far out to count as its like
MOST_FIT_ROWS = 4096
_BLOCK = 1024

Arrays = Mapping[str, np.ndarray]


def learn(acceptances: Sequence[FloatArray], fit: FloatArray) -> dict[str, np.ndarray]:
    """From unit vectors. An acceptance needs more than `NEIGHBOURS` rows to have a like."""
    kept = [vectors for vectors in acceptances if len(vectors) > NEIGHBOURS]
    if not kept:
        return {}
    least = [np.quantile(_nearest(own, own, skip=1)[0], LOOSEST).repeat(len(own)) for own in kept]
    vectors = {"vectors": np.concatenate(kept), "fit": fit}
    return {"least": np.concatenate(least)} | {n: v.astype(np.float16) for n, v in vectors.items()}


def is_like(arrays: Arrays, vectors: FloatArray) -> NDArray[np.bool_]:
    if "vectors" not in arrays or not len(vectors):
        return np.zeros(len(vectors), bool)
    cosine, nearest = _nearest(vectors, arrays["vectors"])
    if (is_near := cosine >= arrays["least"][nearest]).any():
        is_near[is_near] = cosine[is_near] > _nearest(vectors[is_near], arrays["fit"])[0]
    return is_near


def _nearest(
    vectors: FloatArray, among: FloatArray, skip: int = 0
) -> tuple[FloatArray, np.ndarray]:
    """The mean cosine to the nearest rows but `skip`, and which one is the nearest."""
    among, count, means, firsts = (
        among.astype(np.float32),
        min(NEIGHBOURS + skip, len(among)),
        [],
        [],
    )
    for start in range(0, len(vectors), _BLOCK):
        cosines = vectors[start : start + _BLOCK] @ among.T
        highest = np.sort(np.partition(cosines, -count)[:, -count:])
        means.append(highest[:, : count - skip].mean(axis=1))
        firsts.append(cosines.argmax(axis=1))
    return np.concatenate(means), np.concatenate(firsts)

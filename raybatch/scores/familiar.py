"""Rows that a user has accepted, and rows that are like them, get a p-value of 1.

Accepted rows join neither the fit nor the calibration rows, so every score, the threshold and the
p-values of all other rows stay as they were.

The rows of one `accept` are divided into clusters, by each one's three nearest neighbours. A row's
*likeness* to the cluster of its nearest accepted row is its mean cosine to the three nearest, plus
the share of its words and three-letter word endings that the cluster uses. Each weighs more the
rarer it is in the fit rows, and both terms are divided by their standard deviations within the
cluster. A model may hardly tell two foreign languages apart, but their words differ.

A row is like the accepted ones if its likeness is at most 1.5 standard deviations below the mean of
the cluster's own rows, each judged without itself. That rises to 2.25 for a cluster of 200 rows,
whose kind is better known, and by 2 more if the row's share of words reaches the cluster's median.
It must also be nearer to them than to its ten nearest fit rows, or hold a word that marks the
cluster. An accepted row that fails this test, such as a stray in-domain row in a list, lets no
other row pass.

Other rows pass only if there are four accepted rows, and vectors from `ood` or from a Mahalanobis
distance. A long row or a chat is judged by its most unfamiliar window, and stays flagged if another
window is both above the threshold and far from the accepted rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from raybatch.passes import FloatArray, IntArray
from raybatch.scores.device import as_type, beside
from raybatch.scores.neighbours import nearest_rows, nearest_similarity

NEIGHBOURS, FIT_NEIGHBOURS = 3, 10
CLUSTER_ROWS, DEVIATIONS = (30, 200), (1.5, 2.25)
SAME_WORDS = 2  # further deviations, for a row whose words the cluster uses as much as its median's
OTHER_WINDOWS_MARGIN = -1  # looser, or a row with many windows would seldom pass with all
MARKED_SHARE, MARKED_EXCESS = 0.1, 20  # a marking word's share of a cluster, and to the fit rows'
MOST_FIT_ROWS = 4096
# The arrays that hold something of single rows, under the name of the array of those rows' keys.
BY_KEYS = {
    "vector_keys": ("vectors", "clusters", "limits"),
    "word_keys": ("words",),
    "fit_keys": ("fit",),
    "fit_word_keys": ("fit_words",),
}
ON_DEVICE = ("vectors", "fit")
# Rows of one template hardly differ, and the next may still differ a little more.
_LEAST_COVER_DEVIATION, _LEAST_DEVIATION = 0.05, 0.025

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Points:
    vectors: FloatArray  # [rows, width], unit vectors in float32
    owners: IntArray  # [words], the row of each
    words: NDArray[np.uint32]  # [words], the hashes of each row's distinct words
    keys: NDArray[np.uint64]  # [rows], kept beside all that is learnt so that a row can be erased

    def where(self, is_kept: np.ndarray) -> Self:
        has_owner, places = is_kept[self.owners], is_kept.cumsum() - 1
        owners, words = places[self.owners[has_owner]], self.words[has_owner]
        return type(self)(self.vectors[is_kept], owners, words, self.keys[is_kept])


def learn(acceptances: Sequence[Points], fit: Points) -> dict[str, np.ndarray]:
    """Empty if no acceptance has a like."""
    order, learnt = np.argsort(fit.words, kind="stable"), list[dict[str, np.ndarray]]()
    of_fit: dict[str, np.ndarray] = {"fit": fit.vectors.astype(np.float16), "fit_keys": fit.keys}
    of_fit |= {"fit_words": fit.words[order], "fit_word_keys": fit.keys[fit.owners[order]]}
    for points in (points for points in acceptances if len(points.keys) > NEIGHBOURS):
        as_one = of_fit | _vocabulary(points, np.zeros(len(points.keys), int))
        points = points.where(_stands_out(as_one, points, 0, _cosines_within(points)))
        if len(points.keys) > NEIGHBOURS:
            first = 1 + learnt[-1]["clusters"].max() if learnt else 0
            learnt.append(_of_acceptance(points, first + _clusters(points), of_fit))
    if not learnt:
        return {}
    return of_fit | {name: np.concatenate([one[name] for one in learnt]) for name in learnt[0]}


def margins(arrays: Arrays, points: Points) -> FloatArray:
    """[rows], in standard deviations above the least likeness. From 0, a row is like them."""
    vectors, accepted = _with_known(points.vectors, arrays["vectors"])
    nearest = nearest_rows(vectors, accepted, 1)[:, 0]
    cosines = nearest_similarity(vectors, accepted, neighbours=NEIGHBOURS)
    clusters = arrays["clusters"][nearest]
    weight, least, deviation, usual_cover = arrays["limits"][nearest].T
    covers = _cover(arrays, points, clusters)
    margin = (cosines + weight * covers - least) / deviation + SAME_WORDS * (covers >= usual_cover)
    return np.where(_stands_out(arrays, points, clusters, cosines), margin, -np.inf)


def is_like_by_vectors(arrays: Arrays, vectors: FloatArray) -> NDArray[np.bool_]:
    """For a saved detector that has no words of its accepted rows, and keeps its numbers."""
    cosines, to_fit = (
        nearest_similarity(*_with_known(vectors, arrays[name]), neighbours=NEIGHBOURS)
        for name in ("vectors", "fit")
    )
    nearest = nearest_rows(*_with_known(vectors, arrays["vectors"]), 1)[:, 0]
    return (cosines >= arrays["least"][nearest]) & (cosines > to_fit)


def _of_acceptance(points: Points, clusters: IntArray, of_fit: Arrays) -> dict[str, np.ndarray]:
    arrays, limits = _vocabulary(points, clusters), np.empty((len(clusters), 4))
    cosines = _cosines_within(points)
    covers = _cover({**of_fit, **arrays}, points, clusters, skip=1)
    for rows in (clusters == number for number in np.unique(clusters)):
        spread = max(cosines[rows].std(), _LEAST_DEVIATION)
        weight = spread / max(covers[rows].std(), _LEAST_COVER_DEVIATION)
        likeness = cosines[rows] + weight * covers[rows]
        deviation = max(likeness.std(ddof=1), _LEAST_DEVIATION)
        allowed = np.interp(np.log(rows.sum()), np.log(CLUSTER_ROWS), DEVIATIONS)
        least = likeness.mean() - allowed * deviation
        limits[rows] = weight, least, deviation, np.median(covers[rows])
    vectors = points.vectors.astype(np.float16)
    return arrays | {"vectors": vectors, "vector_keys": points.keys, "limits": limits}


def _clusters(points: Points) -> IntArray:
    from scipy.sparse import coo_array, csgraph

    nearest = nearest_rows(points.vectors, points.vectors, 1 + NEIGHBOURS)
    edges = np.arange(len(nearest)).repeat(1 + NEIGHBOURS), nearest.ravel()
    graph = coo_array((np.ones(nearest.size), edges), (len(nearest), len(nearest)))
    return np.asarray(csgraph.connected_components(graph)[1], np.int64)


def _vocabulary(points: Points, clusters: IntArray) -> dict[str, np.ndarray]:
    order = np.argsort(codes := _codes(points, clusters), kind="stable")
    keys = points.keys[points.owners[order]]
    return {"clusters": clusters, "words": codes[order], "word_keys": keys}


def _cover(arrays: Arrays, points: Points, clusters: IntArray, skip: int = 0) -> FloatArray:
    """The share of each row's words, by their IDF, that over `skip` of its cluster's rows hold."""
    idf = np.log((len(arrays["fit_keys"]) + 2) / (_counts(arrays["fit_words"], points.words) + 1))
    is_used = _counts(arrays["words"], _codes(points, clusters)) > skip
    used, total = (np.bincount(points.owners, w, len(clusters)) for w in (idf * is_used, idf))
    return used / np.where(total > 0, total, 1)


def _stands_out(
    arrays: Arrays, points: Points, clusters: IntArray | int, cosines: FloatArray
) -> NDArray[np.bool_]:
    """Whether each row is nearer to its cluster than to the fit rows, or has a marking word."""
    clusters = np.broadcast_to(clusters, len(cosines))
    sizes = np.bincount(arrays["clusters"])[clusters[points.owners]]
    uses = _counts(arrays["words"], _codes(points, clusters))
    usual = (_counts(arrays["fit_words"], points.words) + 1) / (len(arrays["fit_keys"]) + 1)
    marks = (uses > NEIGHBOURS) & (uses / sizes >= np.maximum(MARKED_SHARE, MARKED_EXCESS * usual))
    vectors, fit = _with_known(points.vectors, arrays["fit"])
    is_nearer = cosines > nearest_similarity(vectors, fit, neighbours=FIT_NEIGHBOURS)
    return is_nearer | (np.bincount(points.owners, marks, len(cosines)) > 0)


def _cosines_within(points: Points) -> FloatArray:
    return nearest_similarity(points.vectors, points.vectors, skip=1, neighbours=NEIGHBOURS)


def _with_known(vectors: FloatArray, known: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Both on one device. Known rows are saved in 16 bits, and are not multiplied in so few."""
    known = as_type(known, "float32") if known.itemsize == 2 else known
    return beside(vectors, known), known


def _codes(points: Points, clusters: IntArray) -> IntArray:
    return clusters[points.owners] << 32 | points.words.astype(np.int64)


def _counts(ascending: np.ndarray, wanted: np.ndarray) -> IntArray:
    return np.searchsorted(ascending, wanted, "right") - np.searchsorted(ascending, wanted)

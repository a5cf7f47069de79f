"""The neighbour signals of `ood`'s version 1, by which a detector saved then keeps its numbers."""

from collections.abc import Mapping

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.profile import PROFILE
from raybatch.runners.sentence import SENTENCE
from raybatch.scores.neighbours import nearest_similarity, unit
from raybatch.scores.rows import Rows

WEIGHTS = {"ood_meaning": 2}  # the others have 1
_SHRINKAGE = 0.6
_LEAST_SIMILARITY = 0.01


def wrote(arrays: Mapping[str, np.ndarray]) -> bool:
    return "ood_topic.discounts" not in arrays


def points(arrays: Mapping[str, np.ndarray], rows: Rows) -> dict[str, FloatArray]:
    whitening = arrays["ood_distance.whitening"]
    variances = 1 / np.square(whitening).sum(axis=0)
    shrunk = (1 - _SHRINKAGE) * variances + _SHRINKAGE * variances.mean()
    centred = rows.results[PROFILE].mean - arrays["ood_distance.mean"]
    found = {"ood_topic": unit(centred @ (whitening * np.sqrt(variances / shrunk)))}
    if SENTENCE in rows.results:
        found["ood_meaning"] = rows.results[SENTENCE].embedding
    return {name: vectors.astype(np.float32) for name, vectors in found.items()}


def measure(arrays: Mapping[str, np.ndarray], rows: Rows) -> dict[str, FloatArray]:
    return {
        name: -np.log(nearest_similarity(own, arrays[f"{name}.points"]).clip(_LEAST_SIMILARITY))
        for name, own in points(arrays, rows).items()
    }

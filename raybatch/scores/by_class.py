"""If the fit rows have classes, two more terms join the topic signal.

One is a regression on the classes. The other is the relative Mahalanobis distance (Ren et al.,
2021):

    min_c (h − μ_c)ᵀ Σ_within⁻¹ (h − μ_c) − (h − μ)ᵀ Σ_total⁻¹ (h − μ)

What makes a row odd for its class and odd for the corpus alike, such as a rare word, cancels. What
is left is whether it lies between the classes.

The neighbours and the distance each have a weight of 1, and the regression of 2. Not all classes
are topics, so the fit leaves out a quarter of them in turn, and measures the AUROC with which the
terms find their rows. The weights rise from nothing at 0.6 to the full values at 0.9.

The terms need at least three classes of five rows each, and such classes must hold 90% of the fit
rows. The classes are the `label` that `fit` names, or else a classifier's predictions. No scored
row's label is read.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from raybatch.passes import FloatArray, IntArray, TextArray
from raybatch.scores.class_ridge import MOST_CLASSES, ClassRidge
from raybatch.scores.device import Array, beside, namespace, to_host
from raybatch.scores.scale import LEAST_DEVIATION

NO_CLASS = -1
FEWEST_ROWS = 5  # of a class
SHRINKAGE = 0.2
FOLDS = 4
WEIGHTS = {"class_distance": 1, "class_ridge": 2}  # against 1 for the neighbours
# Terms that find unseen classes with the first AUROC have no weight; with the second, all.
USELESS, RELIABLE = 0.6, 0.9
_LEAST_VARIANCE = 1e-12
_MOST_TRIAL_ROWS = 8192


def class_numbers(labels: TextArray | IntArray) -> IntArray:
    """From 0, in the order of their first rows. A row with no label or a rare one has none."""
    names = np.array([str(label) for label in labels])
    _, first, inverse, counts = np.unique(names, True, True, True)
    has_class = np.not_equal(labels, None) & (counts[inverse] >= FEWEST_ROWS)  # type: ignore[call-overload]
    numbers = np.full(len(labels), NO_CLASS)
    numbers[has_class] = np.unique(first[inverse][has_class], return_inverse=True)[1]
    return numbers


@dataclass(frozen=True)
class ClassGaussians:
    mean: FloatArray  # [width]
    class_means: FloatArray  # [classes, width]: less `mean`, and whitened by `within`
    within: FloatArray  # [width, width], a whitening
    total: FloatArray

    @classmethod
    def of(cls, vectors: FloatArray, classes: IntArray) -> Self:
        _, classes, counts = np.unique(classes, return_inverse=True, return_counts=True)
        mean = vectors.mean(axis=0)
        centred, order = vectors - mean, np.argsort(classes, kind="stable")
        means = np.add.reduceat(centred[order], counts.cumsum() - counts) / counts[:, None]
        residuals = centred - means[classes]
        floor = max(SHRINKAGE * np.square(residuals).mean(), _LEAST_VARIANCE)

        def whitening(rows: FloatArray) -> FloatArray:
            variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
            return axes / np.sqrt((1 - SHRINKAGE) * variances.clip(0) + floor)

        within = whitening(residuals)
        return cls(mean, means @ within, within, whitening(centred))

    def distances(self, vectors: Array) -> tuple[Array, Array]:
        """The squared Mahalanobis distances to the nearest class and to all rows, on the device."""
        centred = beside(vectors, self.mean) - self.mean
        points, means = centred @ self.within, self.class_means
        nearest = namespace(means).amin((means**2).sum(1) - 2 * points @ means.T, axis=1)
        return nearest + (points**2).sum(1), ((centred @ self.total) ** 2).sum(1)

    def relative_distance(self, vectors: Array) -> FloatArray:
        nearest, overall = self.distances(vectors)
        return to_host(nearest - overall)


def learn(
    vectors: FloatArray, ids: TextArray, classes: IntArray
) -> tuple[ClassGaussians, ClassRidge | None]:
    known = classes != NO_CLASS
    vectors, ids, classes = vectors[known], ids[known], classes[known]
    ridge = ClassRidge.of(vectors, ids, classes) if classes.max() < MOST_CLASSES else None
    return ClassGaussians.of(vectors, classes), ridge


def terms(
    gaussians: ClassGaussians, ridge: ClassRidge | None, vectors: FloatArray, ids: TextArray
) -> dict[str, FloatArray]:
    distance = {"class_distance": gaussians.relative_distance(vectors)}
    return distance | ({"class_ridge": ridge.doubt(vectors, ids)} if ridge else {})


def unseen_class_auroc(vectors: FloatArray, ids: TextArray, classes: IntArray) -> float:
    """With classes left out of the fit in turn: their rows, against new rows of the others."""
    from sklearn.metrics import roc_auc_score

    known = np.flatnonzero(classes != NO_CLASS)[:_MOST_TRIAL_ROWS]
    vectors, ids, classes, found = vectors[known], ids[known], classes[known], []
    is_new = np.arange(len(classes)) % FEWEST_ROWS == 0
    for fold in range(FOLDS):
        is_unseen = classes % FOLDS == fold
        fitted = ~is_unseen & ~is_new
        if len(set(is_unseen[is_new])) == 2 and len(set(classes[fitted])) > 1:
            learnt = learn(vectors[fitted], ids[fitted], classes[fitted])
            values = terms(*learnt, vectors[~fitted], ids[~fitted]).items()
            total = sum(WEIGHTS[name] * v / max(v.std(), LEAST_DEVIATION) for name, v in values)
            found.append(roc_auc_score(is_unseen[~fitted], total))
    return float(np.mean(found)) if found else 0.5


def reliability(auroc: float) -> float:
    """From 0 to 1."""
    return float(np.clip((auroc - USELESS) / (RELIABLE - USELESS), 0, 1))

"""The signals that `ood` is made of. Each sees a kind of shift that the others miss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from raybatch.passes import FloatArray, Pass
from raybatch.runners.profile import PROFILE
from raybatch.runners.sentence import SENTENCE
from raybatch.scores.bigrams import Bigrams
from raybatch.scores.density import Density, FitOptions
from raybatch.scores.mahalanobis import md
from raybatch.scores.rows import Rows
from raybatch.scores.statistics import Statistics

NEIGHBOURS = 5
NEIGHBOUR_SHRINKAGE = 0.6  # full whitening would drown the topic in the smallest directions
_LEAST_SIMILARITY = 0.01
_LEAST_DISTANCE = 1e-6
_ROWS_AT_ONCE = 512  # bounds the matrix of similarities


@dataclass(frozen=True)
class Signal:
    name: str
    needs: Pass
    weight: float
    meaning: str
    given_length: bool = False  # judged against fit rows of the same length


SIGNALS = (
    Signal("ood_distance", PROFILE, 1, "input far from the fit rows"),
    Signal("ood_style", PROFILE, 1, "unusual style for its length", given_length=True),
    Signal("ood_ending", PROFILE, 1, "unusual punctuation or sentence form", given_length=True),
    Signal("ood_order", PROFILE, 1, "unfamiliar word order", given_length=True),
    Signal(
        "ood_vocabulary",
        PROFILE,
        1,
        "everyday words that the fit rows rarely use",
        given_length=True,
    ),
    Signal("ood_topic", PROFILE, 1, "no fit row is like it"),
    Signal(
        "ood_meaning", SENTENCE, 2, "no fit row of similar meaning"
    ),  # a second model's only voice
)


@dataclass(frozen=True)
class Reference:
    """The fit rows, in the form that the signals compare a row with."""

    densities: Mapping[str, Density]  # by signal, over its vectors
    bigrams: Bigrams
    points: Mapping[str, FloatArray]  # by signal, [fit rows, width]: unit vectors, in float32

    @classmethod
    def of(cls, rows: Rows, options: FitOptions, *, shrink: bool = False) -> Self:
        densities = {}
        for name, vectors in _vectors(rows).items():
            statistics = Statistics.of(vectors, rows.keys, sample=False, seed=options.seed)
            densities[name] = md(statistics, options, shrink=shrink)
        bigrams = Bigrams.of(rows.results[PROFILE].ids)
        return cls(densities, bigrams, _points(rows, densities["ood_distance"]))

    def measure(self, rows: Rows) -> dict[str, FloatArray]:
        """Each signal on a logarithmic scale, on which the fit rows' values are near to normal."""
        values = {
            name: np.log(self.densities[name].distance(vectors).clip(min=_LEAST_DISTANCE))
            for name, vectors in _vectors(rows).items()
        }
        values["ood_order"] = self.bigrams.disorder(rows.results[PROFILE].ids)
        values["ood_vocabulary"] = self.bigrams.shortfall(rows.results[PROFILE].ids)
        for name, points in _points(rows, self.densities["ood_distance"]).items():
            similarity = _nearest_similarity(points, self.points[name])
            values[name] = -np.log(similarity.clip(min=_LEAST_SIMILARITY))
        return values

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays: dict[str, np.ndarray] = {"codes": self.bigrams.codes, "counts": self.bigrams.counts}
        for name, density in self.densities.items():
            arrays |= {f"{name}.mean": density.mean, f"{name}.whitening": density.whitening}
        return arrays | {f"{name}.points": points for name, points in self.points.items()}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        def named(field: str) -> dict[str, np.ndarray]:
            return {s.name: arrays[key] for s in SIGNALS if (key := f"{s.name}.{field}") in arrays}

        means = named("mean")
        densities = {name: Density(means[name], w) for name, w in named("whitening").items()}
        return cls(densities, Bigrams(arrays["codes"], arrays["counts"]), named("points"))


def _vectors(rows: Rows) -> dict[str, FloatArray]:
    profile = rows.results[PROFILE]
    mean, end = profile.mean.astype(np.float64), profile.end.astype(np.float64)
    return {"ood_distance": mean, "ood_style": _unit(mean), "ood_ending": _unit(end)}


def _points(rows: Rows, density: Density) -> dict[str, FloatArray]:
    variances = 1 / np.square(density.whitening).sum(axis=0)
    shrunk = (1 - NEIGHBOUR_SHRINKAGE) * variances + NEIGHBOUR_SHRINKAGE * variances.mean()
    whitening = density.whitening * np.sqrt(variances / shrunk)
    points = {"ood_topic": _unit((rows.results[PROFILE].mean - density.mean) @ whitening)}
    if SENTENCE in rows.results:
        points["ood_meaning"] = rows.results[SENTENCE].embedding
    return {name: vectors.astype(np.float32) for name, vectors in points.items()}


def _nearest_similarity(points: FloatArray, known: FloatArray) -> FloatArray:
    """The mean cosine to the nearest few of `known`.

    scikit-learn's search would multiply in float64, and this runs over every row every night.
    """
    count = min(NEIGHBOURS, len(known))
    chunks = np.array_split(points, 1 + len(points) // _ROWS_AT_ONCE)
    nearest = [np.partition(chunk @ known.T, -count)[:, -count:].copy() for chunk in chunks]
    return np.concatenate(nearest).mean(axis=1, dtype=np.float64)


def _unit(vectors: FloatArray) -> FloatArray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=_LEAST_DISTANCE)

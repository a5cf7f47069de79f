"""`ood`, the default score: several signals of one encoder pass, on one scale.

Each signal is standardised by its values on fit rows that it was not fitted on, which gives z_k.
They are then joined by a soft maximum, so that several weak signs count and so does one strong:

    ood = T · log(Σ_k w_k exp(z_k / T) / Σ_k w_k)
"""

from dataclasses import astuple, dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.polynomial import polynomial

from raybatch.errors import JobError
from raybatch.passes import FloatArray
from raybatch.runners.profile import PROFILE
from raybatch.scores.density import ROWS_A_DIMENSION, FitOptions
from raybatch.scores.ood_signals import SIGNALS, Reference, _points
from raybatch.scores.rows import Rows
from raybatch.scores.score import Fit, Score

TEMPERATURE = 2.0
FOLDS = 5
FEWEST_ROWS = 3  # so that every fold leaves two to fit on
MOST_ROWS = 8192
_ROWS_A_COEFFICIENT = 30
_LEAST_DEVIATION = 1e-3  # keeps a signal that is all but constant from amplifying rounding


@dataclass(frozen=True)
class Scale:
    """What a signal is for an in-domain row: a parabola in the log of its length, ± a deviation."""

    deviation: float
    shortest: float  # beyond these the parabola is no guide, and stays level
    longest: float
    constant: float
    linear: float = 0
    square: float = 0

    @classmethod
    def of(cls, values: FloatArray, lengths: FloatArray, *, given_length: bool) -> Self:
        shortest, longest = np.quantile(lengths, [0.01, 0.99], method="nearest")
        lengths = lengths.clip(shortest, longest)
        supported = min(len(np.unique(lengths)) - 1, len(values) // _ROWS_A_COEFFICIENT)
        trend = polynomial.polyfit(lengths - shortest, values, min(2, supported) * given_length)
        deviation = np.std(values - polynomial.polyval(lengths - shortest, trend))
        return cls(max(float(deviation), _LEAST_DEVIATION), shortest, longest, *trend)

    def standardise(self, values: FloatArray, lengths: FloatArray) -> FloatArray:
        excess = lengths.clip(self.shortest, self.longest) - self.shortest
        expected = self.constant + self.linear * excess + self.square * excess**2
        return (values - expected) / self.deviation


def fit(rows: Rows, options: FitOptions) -> Fit:
    count = len(rows.keys)
    if count < FEWEST_ROWS:
        raise JobError(
            f"`fit` has fewer than {FEWEST_ROWS} different usable texts. "
            "Give it more in-domain rows."
        )
    # The rows come in the order of their lots, so consecutive ones make a random fold.
    folds = np.array_split(np.arange(count), min(FOLDS, count))
    # If one fit is shrunk, all must be, or the folds would give the scale of another estimator.
    width = rows.results[PROFILE].mean.shape[1]
    learn = partial(
        Reference.of, options=options, shrink=count - len(folds[0]) < ROWS_A_DIMENSION * width
    )
    unseen = [learn(rows.take(np.delete(np.arange(count), f))).measure(rows.take(f)) for f in folds]
    reference = learn(rows)
    arrays = reference.to_arrays()
    for signal in (signal for signal in SIGNALS if signal.needs in rows.results):
        values = np.concatenate([fold[signal.name] for fold in unseen])
        scale = Scale.of(values, _log_lengths(rows), given_length=signal.given_length)
        arrays[f"{signal.name}.scale"] = np.array(astuple(scale))
    return Fit(arrays, reference.densities["ood_distance"].notes)


def compute(fitted: Fit, rows: Rows) -> dict[str, FloatArray]:
    lengths = _log_lengths(rows)
    parts = {
        name: Scale(*fitted.arrays[f"{name}.scale"]).standardise(values, lengths)
        for name, values in Reference.from_arrays(fitted.arrays).measure(rows).items()
    }
    weights = {signal.name: signal.weight for signal in SIGNALS if signal.name in parts}
    total = sum(weights.values())
    terms = [parts[name] / TEMPERATURE + np.log(weight / total) for name, weight in weights.items()]
    return {"ood": TEMPERATURE * np.logaddexp.reduce(terms)} | parts


def topic_vectors(fitted: Fit, rows: Rows) -> FloatArray:
    """[rows, width], unit vectors in float32. Rows on one topic have a high cosine."""
    density = Reference.from_arrays(fitted.arrays).densities["ood_distance"]
    points = _points(rows, density)
    return points.get("ood_meaning", points["ood_topic"])


def _log_lengths(rows: Rows) -> FloatArray:
    return np.log(rows.results[PROFILE].n_tokens)


SCORES = (
    Score(
        "ood",
        needs=(PROFILE,),
        meaning="unlike the fit rows, all signals together",
        most_rows=MOST_ROWS,
        fit=fit,
        compute=compute,
        parts={signal.name: (signal.needs, signal.meaning) for signal in SIGNALS},
    ),
)

"""The kinds of score. Each names the model passes that it needs, so that scores share passes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raybatch.passes import FloatArray, Pass, PassResult
from raybatch.scores.density import Density, FitOptions, Precision
from raybatch.scores.rows import Rows
from raybatch.scores.statistics import Statistics


@dataclass(frozen=True)
class Likelihood:
    """A column that falls as its score rises, and keeps apart the rows that the score ties."""

    column: str
    compute: Callable[[Any], FloatArray]


@dataclass(frozen=True)
class Formula:
    """A score that needs no fit."""

    name: str
    needs: Pass
    compute: Callable[[Any], FloatArray]  # that pass's result → [rows], float64
    ranked_by: Likelihood | None = None

    def columns(self, result: PassResult) -> dict[str, FloatArray]:
        columns = {self.name: self.compute(result)}
        if self.ranked_by:
            columns[self.ranked_by.column] = self.ranked_by.compute(result)
        return columns


@dataclass(frozen=True)
class Fitted:
    """A density over the embeddings of the pass that it needs."""

    name: str
    needs: Pass
    needs_sample: bool
    estimate: Callable[[Statistics, FitOptions], Density]

    def fit(
        self,
        statistics: Statistics,
        *,
        components: int,
        seed: int,
        precision: Precision = "float32",
    ) -> Density:
        """`precision` is the one at which the model computed the embeddings."""
        statistics.check_fittable()
        return self.estimate(statistics, FitOptions(components, seed, precision))


@dataclass(frozen=True)
class Fit:
    """What a `Learned` score keeps of its fit rows. A detector saves it."""

    arrays: Mapping[str, np.ndarray]  # numbers only
    notes: tuple[str, ...] = ()  # for the report


@dataclass(frozen=True)
class Learned:
    """A score that is fitted on a bounded sample of distinct fit rows, with all their results."""

    name: str
    needs: tuple[Pass, ...]
    most_rows: int
    fit: Callable[[Rows, FitOptions], Fit]
    compute: Callable[[Fit, Rows], dict[str, FloatArray]]  # its own column, and its parts
    # The signals that it is made of, each a further column, with the pass that gives it. One
    # whose pass is not in `needs` takes part if the job has the model for it.
    parts: Mapping[str, Pass] = field(default_factory=dict)
    reads_labels: bool = False
    version: int = 1  # raise it whenever the same rows would give another fit or score

"""The two kinds of score. Each names the model pass that it needs, so that scores share passes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from raybatch.passes import FloatArray, Pass, PassResult
from raybatch.scores.density import Density, FitOptions, Precision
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

"""The one interface of a score. It names the passes that it needs, so that scores share them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from raybatch.passes import FloatArray, Pass
from raybatch.runners.answer import ANSWER
from raybatch.scores.density import Density, FitOptions
from raybatch.scores.device import as_type, beside, to_host
from raybatch.scores.neighbours import unit
from raybatch.scores.rows import Rows
from raybatch.scores.statistics import Statistics

Columns = dict[str, FloatArray]  # each [rows], float64


@dataclass(frozen=True)
class Fit:
    """What a score keeps of its fit rows. A detector saves it."""

    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)  # numbers only
    notes: tuple[str, ...] = ()  # for the report


@dataclass(frozen=True)
class Score:
    name: str
    needs: tuple[Pass, ...]
    compute: Callable[[Fit, Rows], Columns]  # its own column, and those of its parts
    meaning: str  # of a high value, in a few plain words
    version: int = 1  # raise it whenever the same rows would give another fit or score
    fit: Callable[[Any, FitOptions], Fit] | None = None  # from the summary of the fit rows
    most_rows: int = 0  # the distinct fit rows that the summary samples; 0 if it counts them all
    # Whether `label` is read: the fit rows' where the job names it or wherever it is, or all rows'.
    labels: Literal["never", "if named", "if there", "of every row"] = "never"
    # The signals that it is made of, each a further column, with its pass and its meaning. One
    # whose pass is not in `needs` takes part if the job has the model for it.
    parts: Mapping[str, tuple[Pass, str]] = field(default_factory=dict)
    # A column that falls as the score rises, and keeps apart the rows that the score ties.
    ranked_by: str | None = None
    with_a_classifier: "Score | None" = None  # in its place, in a job with a model and a classifier
    of_a_classifier: "Score | None" = None  # likewise, with a classifier and no model
    of_a_sentence_encoder: "Score | None" = None  # likewise, if the job has neither of those
    # [rows, width], unit vectors in float32. Rows on one topic have a high cosine.
    topic_vectors: Callable[[Fit, Rows], FloatArray] | None = None
    # The last parts of the names of the fit's arrays that `compute` can take on a GPU.
    on_device: tuple[str, ...] = ()
    rated: bool = False  # whether it is fitted on the rated rows, and on the other scores
    made_from: str | None = None  # the score whose passes, fit and columns it reads
    # Whether it is that score less the signals that a classifier's training on the fit rows moves.
    ignores_classifier: bool = False

    @property
    def checks_against(self) -> frozenset[str]:
        """Which of `context` and `samples` it needs."""
        return frozenset(column for name in self.needs for column in name.reads) - {"output"}

    @property
    def of_answer(self) -> bool:
        return self.rated or ANSWER in self.needs or bool(self.checks_against)

    def summarise(self, rows: Rows, seed: int) -> Any:
        """What `fit` needs of one shard. Its size is bounded, however many are merged."""
        return rows.sample(self.most_rows, seed)

    def merge(self, summary: Any, other: Any, seed: int) -> Any:
        return self.summarise(summary + other, seed)

    def fit_on(self, summary: Any, options: FitOptions) -> Fit:
        assert self.fit
        fit = self.fit(summary, options)
        if not self.most_rows or len(summary.keys) < self.most_rows:
            return fit
        note = f"Fitted on a seeded sample of {self.most_rows:,} distinct fit rows."
        return replace(fit, notes=(*fit.notes, note))


def formula(
    name: str,
    needs: Pass,
    compute: Callable[[Any], FloatArray],
    meaning: str,
    *,
    version: int = 1,
    ranked_by: Callable[[Any], FloatArray] | None = None,
) -> Score:
    """A score that is a function of one pass's result, with no fit."""
    column = ranked_by.__name__ if ranked_by else None
    functions = {name: compute} | ({column: ranked_by} if column and ranked_by else {})
    apply = partial(_apply, needs, functions)
    return Score(name, (needs,), apply, meaning, version, ranked_by=column)


def _apply(needs: Pass, functions: Mapping[str, Any], _: Fit, rows: Rows) -> Columns:
    return {column: function(rows.results[needs]) for column, function in functions.items()}


@dataclass(frozen=True)
class _Gaussian(Score):
    needs_sample: bool = False

    def summarise(self, rows: Rows, seed: int) -> Statistics:
        embedding = rows.results[self.needs[0]].embedding
        return Statistics.of(embedding, rows.keys, sample=self.needs_sample, seed=seed)

    def merge(self, summary: Statistics, other: Statistics, seed: int) -> Statistics:
        return summary.merge(other)


def gaussian(
    name: str,
    needs: Pass,
    estimate: Callable[[Statistics, FitOptions], Density],
    meaning: str,
    *,
    version: int = 1,
    needs_sample: bool = False,
) -> Score:
    """The distance to a Gaussian over a pass's embeddings, from the moments of all fit rows."""

    def fit(statistics: Statistics, options: FitOptions) -> Fit:
        statistics.check_fittable()
        density = estimate(statistics, options)
        return Fit({"mean": density.mean, "whitening": density.whitening}, density.notes)

    def compute(fitted: Fit, rows: Rows) -> Columns:
        density = Density(fitted.arrays["mean"], fitted.arrays["whitening"])
        return {name: density.distance(rows.results[needs].embedding)}

    def topic_vectors(fitted: Fit, rows: Rows) -> FloatArray:
        mean = fitted.arrays["mean"]
        return to_host(as_type(unit(beside(rows.results[needs].embedding, mean) - mean), "float32"))

    return _Gaussian(
        name,
        (needs,),
        compute,
        meaning,
        version,
        fit=fit,
        topic_vectors=topic_vectors,
        on_device=("mean", "whitening"),
        needs_sample=needs_sample,
    )

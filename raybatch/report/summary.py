"""What a dataset's score files add up to. Summaries merge, so no one holds all the rows."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raybatch.passes import FloatArray, IntArray
from raybatch.scores import column_names, ranking
from raybatch.store.parts import read_part

BINS = 100
MOST_RANKED = 1_000_000  # rows of a labelled dataset that the detection metrics see
MOST_REASONS = 10


@dataclass(frozen=True)
class Standing:
    """Where one score's values fall among the calibration rows', as percentiles in 0..1."""

    histogram: IntArray  # [BINS]
    total: float

    @classmethod
    def of(cls, values: FloatArray, calibration: FloatArray) -> "Standing":
        values = values[~np.isnan(values)]
        # A tie counts as half, which makes the mean an AUROC against the calibration rows.
        twice = np.searchsorted(calibration, values) + np.searchsorted(calibration, values, "right")
        percentiles = twice / (2 * len(calibration))
        return cls(np.histogram(percentiles, BINS, (0, 1))[0], float(percentiles.sum()))

    def __add__(self, other: "Standing") -> "Standing":
        return Standing(self.histogram + other.histogram, self.total + other.total)


@dataclass
class Summary:
    counts: Counter[str] = field(default_factory=Counter)  # rows, failed, truncated, flagged
    reasons: Counter[str] = field(default_factory=Counter)  # the commonest errors
    standings: dict[str, Standing] = field(default_factory=dict)
    ranked: dict[str, list[FloatArray]] = field(default_factory=dict)  # of a labelled dataset

    def add(self, other: "Summary") -> None:
        self.counts.update(other.counts)
        self.reasons = Counter(dict((self.reasons + other.reasons).most_common(MOST_REASONS)))
        for name, standing in other.standings.items():
            self.standings[name] = (
                standing + self.standings[name] if name in self.standings else standing
            )
        for name, values in other.ranked.items():
            self.ranked.setdefault(name, []).extend(values)


@dataclass(frozen=True)
class Summariser:
    scores: Sequence[str]
    calibration: Mapping[str, FloatArray]
    ranked_share: float  # of the rows, kept for the detection metrics

    def __call__(self, paths: Sequence[str]) -> Summary:
        columns = ["error", "truncated", "flagged"]
        columns += [column for name in self.scores for column in column_names(name)]
        total = Summary()
        for path in paths:
            total.add(self._summarise(read_part(path, columns)))
        return total

    def _summarise(self, table: pa.Table) -> Summary:
        reasons = Counter(table["error"].drop_null().to_pylist())
        summary = Summary(Counter(rows=len(table), failed=reasons.total()), reasons)
        for column in ("truncated", "flagged"):
            summary.counts[column] = pc.sum(table[column]).as_py() or 0
        spaced = np.linspace(
            0, len(table) - 1, math.ceil(len(table) * self.ranked_share), dtype=int
        )
        for name in self.scores:
            values = ranking(name, table)
            summary.ranked[name] = [values[spaced] if self.ranked_share < 1 else values]
            if len(self.calibration.get(name, ())):
                summary.standings[name] = Standing.of(values, self.calibration[name])
        return summary

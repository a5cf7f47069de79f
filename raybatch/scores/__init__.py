"""The scores: arrays in, arrays out. Every score grows with unfamiliarity.

A family is one module, which lists its own scores in `SCORES`. scikit-learn, scipy and sacrebleu
are imported by the functions that use them, so that a saved detector starts quickly.
"""

import numpy as np
import pyarrow as pa

from raybatch.passes import FloatArray
from raybatch.scores import (
    bleuvar,
    ensemble,
    mahalanobis,
    meta,
    ood,
    probability,
    robust,
    vocabulary,
)
from raybatch.scores.density import Density
from raybatch.scores.glossary import describe
from raybatch.scores.kinds import Fit, Fitted, Formula, Learned
from raybatch.scores.rows import Rows
from raybatch.scores.statistics import Statistics

__all__ = [
    "SCORES",
    "Density",
    "Fit",
    "Fitted",
    "Formula",
    "Learned",
    "Rows",
    "Statistics",
    "column_names",
    "describe",
    "ranking",
]

_FAMILIES = (
    ood,
    mahalanobis,
    robust,
    probability,
    ensemble,
    bleuvar,
    meta,
    vocabulary,
)  # in display order

SCORES: dict[str, Formula | Fitted | Learned] = {
    score.name: score for family in _FAMILIES for score in family.SCORES
}


def column_names(name: str) -> list[str]:
    """The output columns that `ranking` reads for a score or a part, its own first."""
    score = SCORES.get(name)
    if isinstance(score, Formula) and score.ranked_by:
        return [name, score.ranked_by.column]
    return [name]


def ranking(name: str, table: pa.Table) -> FloatArray:
    """The values by which a score or a part orders an output's rows; NaN where it has none."""
    score = SCORES.get(name)
    if isinstance(score, Formula) and score.ranked_by:
        return -_floats(table[score.ranked_by.column])
    return _floats(table[name])


def _floats(column: pa.ChunkedArray) -> FloatArray:
    return np.array(column.cast(pa.float64()).to_numpy())

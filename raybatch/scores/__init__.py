"""The scores: arrays in, arrays out. Every score grows with unfamiliarity.

A family is one module, which lists its own scores in `SCORES`. scikit-learn, scipy and sacrebleu
are imported by the functions that use them, so that a saved detector starts quickly.
"""

from importlib import import_module

import numpy as np
import pyarrow as pa

from raybatch.passes import FloatArray
from raybatch.scores.answers import WORST_SENTENCE
from raybatch.scores.custom import custom_score
from raybatch.scores.score import Score

_FAMILIES = (  # in display order
    "ood",
    "mahalanobis",
    "robust",
    "probability",
    "ensemble",
    "bleuvar",
    "meta",
    "vocabulary",
    "answers",
    "grounding",
    "consistency",
)


class _Scores(dict[str, Score]):
    """Any other name is taken for a job's own score, so that its report needs none of its code."""

    def __missing__(self, name: str) -> Score:
        return custom_score(name)


SCORES = _Scores(
    (score.name, score)
    for name in _FAMILIES
    for score in import_module(f"{__name__}.{name}").SCORES
)
_OTHER_COLUMNS = {
    column
    for score in SCORES.values()
    for kind in (score, score.with_a_classifier, score.of_a_classifier, score.of_a_sentence_encoder)
    if kind
    for column in (*kind.parts, kind.ranked_by)
} | {WORST_SENTENCE}


def is_custom(column: str) -> bool:
    """Of a column that rows are ranked by."""
    return column not in SCORES and column not in _OTHER_COLUMNS


def is_of_answer(column: str) -> bool:
    """Whether a score or a part may differ between rows with one text."""
    return (column in SCORES or is_custom(column)) and SCORES[column].of_answer


def describe(column: str) -> str:
    """What a high value of a score or a part means."""
    scores = (score.of_a_classifier or score for score in SCORES.values())
    parts = (score.parts[column][1] for score in scores if column in score.parts)
    return SCORES[column].meaning if column in SCORES or is_custom(column) else next(parts, column)


def column_names(name: str) -> list[str]:
    """The output columns that `ranking` reads for a score or a part, its own first."""
    ranked_by = SCORES[name].ranked_by if name in SCORES else None
    return [name, ranked_by] if ranked_by else [name]


def ranking(name: str, table: pa.Table) -> FloatArray:
    """The values by which a score or a part orders an output's rows; NaN where it has none."""
    column = column_names(name)[-1]
    return _floats(table[column]) * (1 if column == name else -1)


def _floats(column: pa.ChunkedArray) -> FloatArray:
    return np.array(column.cast(pa.float64()).to_numpy())

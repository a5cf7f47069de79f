"""A score of the job's `custom_scores`. `pipeline/custom.py` calls its function."""

from dataclasses import dataclass
from functools import partial

from raybatch.scores.rows import Rows
from raybatch.scores.score import Columns, Fit, Score

VALUES = "custom."  # begins the name of the shard's column that has a function's numbers


@dataclass(frozen=True)
class _Custom(Score):
    @property
    def of_answer(self) -> bool:
        """It may read more than the text, so rows with one text are not taken for copies."""
        return True


def custom_score(name: str) -> Score:
    return _Custom(name, (), partial(_values, name), f"high {name}")


def _values(name: str, _: Fit, rows: Rows) -> Columns:
    assert rows.content is not None
    return {name: rows.content[VALUES + name].to_numpy()}

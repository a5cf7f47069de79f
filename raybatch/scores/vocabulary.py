"""`oov_rate`: how much of a row the model cannot read."""

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.characters import CHARACTERS, Characters
from raybatch.scores.score import formula


def oov_rate(characters: Characters) -> FloatArray:
    """The share of a row's characters, white space aside, that the model loses."""
    return characters.lost_share.astype(np.float64)


SCORES = (formula("oov_rate", CHARACTERS, oov_rate, "characters that the model cannot read"),)

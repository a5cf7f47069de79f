"""`oov_rate`: how much of a row the model cannot read."""

import numpy as np

from raybatch.passes import Characters, FloatArray, Pass
from raybatch.scores.kinds import Formula


def oov_rate(characters: Characters) -> FloatArray:
    """The share of a row's characters, white space aside, that the model loses."""
    return characters.lost_share.astype(np.float64)


SCORES = (Formula("oov_rate", Pass.CHARACTERS, oov_rate),)

"""`oov_rate`: how much of a row the model cannot read.

Without `model.vocabulary`, each character makes a round trip through the tokenizer. It is lost if
it becomes the unknown token, is dropped or loses its accent. It is not lost if it is lower-cased,
decomposed, given its compatibility form or spelled in bytes. A probe is stricter, and counts a
character as known only if it comes back exactly.
"""

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.characters import CHARACTERS, Characters
from raybatch.scores.score import formula


def oov_rate(characters: Characters) -> FloatArray:
    """The share of a row's characters, white space aside, that the model loses."""
    return characters.lost_share.astype(np.float64)


SCORES = (formula("oov_rate", CHARACTERS, oov_rate, "characters that the model cannot read"),)

"""Scores from one model's own probabilities (Vazhentsev et al., 2023).

1 − P is written −expm1(log P) throughout, which keeps its digits when P is close to 1.

`usp` comes with the column `log_p`, and its metrics and p-values order rows by −`log_p`.
"""

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.decoder import DECODER, Beam
from raybatch.scores.hypotheses import expectation, log_normalised_probability, log_probability
from raybatch.scores.score import formula


def log_p(beam: Beam) -> FloatArray:
    """log P(y) of the best hypothesis."""
    return log_probability(beam)[:, 0]


def usp(beam: Beam) -> FloatArray:
    """Unnormalised sequence probability, 1 − P(y). It rounds to 1 for long outputs."""
    return -np.expm1(log_p(beam))


def msp(beam: Beam) -> FloatArray:
    """Maximum sequence probability, 1 − max_b P̄_b."""
    return -np.expm1(log_normalised_probability(beam).max(axis=-1))


def nsp(beam: Beam) -> FloatArray:
    """Normalised sequence probability, 1 − Σ_b π_b P̄_b = Σ_b π_b (1 − P̄_b)."""
    return expectation(beam, -np.expm1(log_normalised_probability(beam)))


def entropy(beam: Beam) -> FloatArray:
    """Σ_b π_b · (the mean next-token entropy along y_b)."""
    return expectation(beam, beam.entropy)


SCORES = (
    formula("usp", DECODER, usp, "improbable output", ranked_by=log_p),
    formula("msp", DECODER, msp, "improbable output, for its length"),
    formula("nsp", DECODER, nsp, "improbable beam, for its length"),
    formula("entropy", DECODER, entropy, "unsure of each next token"),
)

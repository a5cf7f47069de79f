"""The scores weigh a beam's hypotheses against each other as follows.

A search ends with hypotheses y_1 … y_B, of which y_1 is the output.

- P(y_b) is the product of the model's own probabilities, before any penalty or ban.
- L_b is its number of tokens. The end token counts. The start token and forced tokens count towards
  neither L_b nor P(y_b).
- P̄_b = P(y_b)^(1/L_b) is the probability for each token.
- π_b = P̄_b / Σ P̄ is the hypothesis's weight.
"""

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.decoder import Hypotheses

# Stands for the -inf of an empty place, so that no difference of logarithms is NaN.
_IMPOSSIBLE = float(np.finfo(np.float32).min)


def log_probability(beam: Hypotheses) -> FloatArray:
    """log P(y_b): [rows, beams]."""
    return np.maximum(beam.log_probability.astype(np.float64), _IMPOSSIBLE)


def per_token(beam: Hypotheses, sums: FloatArray) -> FloatArray:
    """x_b / L_b. A hypothesis whose every token was forced has L_b = 0, and sums of 0."""
    return sums / np.maximum(beam.length, 1)


def log_normalised_probability(beam: Hypotheses) -> FloatArray:
    """log P̄_b = log P(y_b) / L_b: [rows, beams]."""
    return per_token(beam, log_probability(beam))


def weights(beam: Hypotheses) -> FloatArray:
    """π_b = P̄_b / Σ P̄: [rows, beams]."""
    logarithms = log_normalised_probability(beam)
    relative = np.exp(logarithms - logarithms.max(axis=-1, keepdims=True))
    return relative / relative.sum(axis=-1, keepdims=True)


def expectation(beam: Hypotheses, values: FloatArray) -> FloatArray:
    """Σ_b π_b x_b: [rows, beams] → [rows]."""
    return (weights(beam) * values).sum(axis=-1)

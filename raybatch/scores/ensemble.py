"""An ensemble's uncertainty (Malinin and Gales, 2020; Vazhentsev et al., 2023).

There are seven measures, and two ways to combine the members. Hypotheses are always weighted by the
first way, because the search uses it.

M members decode one beam from the mean of their next-token distributions p_i. For `pe_`, the
product of expectations, P(y) = Π_l mean_i p_i(y_l) and each weight w_i is 1/M. For `ep_`, the
expectation of products, P(y) = mean_i P_i(y), and w_i is proportional to member i's probability of
the tokens so far. A token measure is averaged over each hypothesis's tokens.

Three formulas differ from those that Vazhentsev et al. print:

- Total uncertainty has a minus sign, so that it grows with uncertainty.
- Their normaliser for EPKL is 2M/(M − 1) times ours, which keeps `t_rmi` = `t_epkl` − `t_mi`.
- For `ep_`, the weights are in every token measure, so that `t_mi` cannot be negative.
"""

from enum import IntEnum
from functools import partial

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.ensemble import ENSEMBLE, EnsembleBeam
from raybatch.scores.hypotheses import expectation, log_probability, per_token
from raybatch.scores.score import formula


class Combination(IntEnum):
    """The values index the last axis of `EnsembleBeam`'s token values."""

    PE = 0  # product of expectations: P(y) = Π_l mean_i p_i(y_l)
    EP = 1  # expectation of products: P(y) = mean_i P_i(y)


def s_tu(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """Total uncertainty of the sequence, −Σ_b π_b log P(y_b) / L_b."""
    return expectation(beam, per_token(beam, -_log_probability(beam, combination)))


def s_rmi(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """Reverse mutual information of the sequence, Σ_b π_b / L_b · mean_i log(P(y_b) / P_i(y_b))."""
    members = beam.member_log_probability.mean(axis=-1, dtype=np.float64)
    log_ratio = _log_probability(beam, combination) - members
    return _divergence(expectation(beam, per_token(beam, log_ratio)))


def t_tu(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """Total uncertainty of a token, H(p̄) with p̄ = Σ_i w_i p_i."""
    return expectation(beam, beam.total_uncertainty[..., combination])


def t_du(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """Data uncertainty of a token, Σ_i w_i H(p_i)."""
    return expectation(beam, beam.data_uncertainty[..., combination])


def t_mi(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """Mutual information between a token and the member, Σ_i w_i KL(p_i ‖ p̄)."""
    return _divergence(t_tu(beam, combination) - t_du(beam, combination))


def t_epkl(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """Expected pairwise divergence, Σ_i Σ_j w_i w_j KL(p_i ‖ p_j)."""
    return _divergence(expectation(beam, beam.pairwise_divergence[..., combination]))


def t_rmi(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """Reverse mutual information of a token, Σ_i w_i KL(p̄ ‖ p_i)."""
    return _divergence(t_epkl(beam, combination) - t_mi(beam, combination))


def _log_probability(beam: EnsembleBeam, combination: Combination) -> FloatArray:
    """log P(y_b): [rows, beams]."""
    if combination is Combination.PE:
        return log_probability(beam)
    members = beam.member_log_probability.astype(np.float64)
    return np.logaddexp.reduce(members, axis=-1) - np.log(members.shape[-1])


def _divergence(values: FloatArray) -> FloatArray:
    """No divergence is negative, but where the members agree rounding can take it below 0."""
    return np.maximum(values, 0)


_MEANINGS = {
    s_tu: "improbable beam, for the ensemble",
    s_rmi: "members disagree on whole outputs",
    t_tu: "ensemble unsure of each next token",
    t_du: "each member unsure of each next token",
    t_mi: "members disagree on tokens (mutual information)",
    t_epkl: "members disagree on tokens (pairwise divergence)",
    t_rmi: "members disagree on tokens (reverse mutual information)",
}
SCORES = tuple(
    formula(
        f"{combination.name.lower()}_{measure.__name__}",
        ENSEMBLE,
        partial(measure, combination=combination),
        meaning,
    )
    for combination in Combination
    for measure, meaning in _MEANINGS.items()
)

"""The beam search of an ensemble's mean distribution, with its members in lock step."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raybatch.passes import Fields, FloatArray, Pass
from raybatch.runners.decoder import Hypotheses

if TYPE_CHECKING:
    from raybatch.engine.batch import EngineBatch


@dataclass(frozen=True)
class EnsembleBeam(Hypotheses):
    """`log_probability` is under the members' mean distribution.

    The last axis of the token values is the member weighting: 0 for the product of expectations
    (w_i = 1/M), 1 for the expectation of products (w_i ∝ P_i(y_<l)).
    """

    member_log_probability: FloatArray  # [rows, beams, members], log P_i(y_b)
    total_uncertainty: FloatArray  # [rows, beams, 2], the mean of H(Σ w_i p_i)
    data_uncertainty: FloatArray  # [rows, beams, 2], the mean of Σ w_i H(p_i)
    pairwise_divergence: FloatArray  # [rows, beams, 2], the mean of Σ w_i w_j KL(p_i ‖ p_j)


def decode_together(batch: "EngineBatch") -> Fields:
    from raybatch.decoding import reduction

    beam = batch.decode_together()
    means = beam.means()
    return beam.hypotheses() | {
        "member_log_probability": beam.sums[..., reduction.MEMBER_LOG_PROBABILITY],
        "total_uncertainty": means[..., reduction.TOTAL_UNCERTAINTY],
        "data_uncertainty": means[..., reduction.DATA_UNCERTAINTY],
        "pairwise_divergence": means[..., reduction.PAIRWISE_DIVERGENCE],
    }


ENSEMBLE = Pass(
    "ensemble",
    EnsembleBeam,
    decode_together,
    settings=("generation", "ensemble"),
    decodes=True,
    ensemble=True,
)

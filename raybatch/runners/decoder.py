"""One model's beam search, or its teacher forcing of a logged answer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raybatch.passes import Fields, FloatArray, IntArray, Pass, PassResult, TextArray

if TYPE_CHECKING:
    from raybatch.engine.batch import EngineBatch


@dataclass(frozen=True)
class Hypotheses(PassResult):
    """A finished beam, in the order that the search ranks it: hypothesis 0 is the output.

    Sums and means run over a hypothesis's free tokens: its end token counts, the start token and
    tokens that the settings force do not. A place that the search left empty has length 0, log
    probability -inf, and 0 in every other field.

    A logged answer is hypothesis 0, and leaves the other places empty.
    """

    may_be_infinite = ("log_probability",)

    output: TextArray  # [rows]
    length: IntArray  # [rows, beams], L_b
    log_probability: FloatArray  # [rows, beams], log P(y_b) before any penalty or ban


@dataclass(frozen=True)
class Beam(Hypotheses):
    entropy: FloatArray  # [rows, beams], the mean next-token entropy
    embedding: FloatArray  # [rows, width], float32: the decoder's pooled states for hypothesis 0


def decode(batch: "EngineBatch") -> Fields:
    from raybatch.decoding.reduction import ENTROPY

    beam, best = batch.decode()
    return beam.hypotheses() | {"entropy": beam.means()[..., ENTROPY], "embedding": best.embedding}


DECODER = Pass("decoder", Beam, decode, settings=("pooling", "generation"), decodes=True)

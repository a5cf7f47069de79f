"""What a search or teacher forcing leaves of a batch, on the host."""

from dataclasses import dataclass

import numpy as np

from raybatch.decoding.reduction import LOG_PROBABILITY
from raybatch.passes import Fields, FloatArray, IntArray, TextArray


@dataclass(frozen=True)
class Decoded:
    """Each row's hypotheses, best first. A logged answer is its row's only one."""

    output: TextArray  # [rows]
    tokens: list[list[list[int]]]  # of each row's hypotheses: the free ones, but no end token
    length: IntArray  # [rows, beams], of the free tokens; 0 in an empty place
    sums: FloatArray  # [rows, beams, statistics], over those
    truncated: np.ndarray  # [rows], whether the input or a logged answer was cut
    is_whole: np.ndarray  # [rows], whether `tokens` reach the end of `output`

    def means(self) -> FloatArray:
        return self.sums / self.length.clip(min=1)[..., None]

    def hypotheses(self) -> Fields:
        """The fields of `Hypotheses`."""
        return {
            "truncated": self.truncated,
            "output": self.output,
            "length": self.length,
            "log_probability": np.where(self.length > 0, self.sums[..., LOG_PROBABILITY], -np.inf),
        }


@dataclass(frozen=True)
class Best:
    """More of each row's first hypothesis, from one model."""

    statistics: list[FloatArray]  # [free tokens, statistics] for each row
    embedding: FloatArray  # [rows, width], the decoder's pooled states

"""A row's answer, token by token: the logged one if it has one, else the search's best."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, FloatArray, Pass, PassResult, TextArray

if TYPE_CHECKING:
    from raybatch.engine.batch import EngineBatch


@dataclass(frozen=True)
class Answer(PassResult):
    """Its tokens are the free ones, as in `Hypotheses`. `truncated` also marks a cut answer."""

    output: TextArray  # [rows]
    tokens: TextArray  # [rows], JSON: a list of each token's part of `output`; "" for the end token
    log_probabilities: TextArray  # [rows], bytes: little-endian float32, one for each token
    entropies: TextArray  # [rows], the same, of the distribution that each token came from
    agreement: FloatArray  # [rows], float32: of the best hypothesis with the others; 1 if none


def answer(batch: "EngineBatch") -> Fields:
    from raybatch.decoding.reduction import ENTROPY, LOG_PROBABILITY

    beam, best = batch.decode()
    tokens = [json.dumps(texts, ensure_ascii=False) for texts in batch.token_texts(beam)]
    rows = zip(beam.tokens, beam.sums[..., LOG_PROBABILITY], strict=True)
    return {
        "truncated": beam.truncated,
        "output": beam.output,
        "tokens": np.array(tokens, object),
        "log_probabilities": _as_bytes(best.statistics, LOG_PROBABILITY),
        "entropies": _as_bytes(best.statistics, ENTROPY),
        "agreement": np.array([agreement(*row) for row in rows], np.float32),
    }


def agreement(hypotheses: list[list[int]], log_probability: FloatArray) -> float:
    """Σ_b P_b F1(y_0, y_b) / Σ_b P_b, over the hypotheses after the first."""
    if len(hypotheses) < 2:
        return 1
    best, *others = map(Counter, hypotheses)
    overlaps = [2 * (best & other).total() / max(1, (best + other).total()) for other in others]
    own = log_probability[1 : len(hypotheses)]
    return float(np.average(overlaps, weights=np.exp(own - own.max())))


def _as_bytes(statistics: list[FloatArray], column: int) -> TextArray:
    return np.array([row[:, column].astype("<f4").tobytes() for row in statistics], object)


ANSWER = Pass("answer", Answer, answer, settings=("generation",), decodes=True)

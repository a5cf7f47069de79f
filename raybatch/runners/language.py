"""A causal language model's log probability of each text."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, FloatArray, IntArray, Pass, PassResult

if TYPE_CHECKING:
    from raybatch.engine.batched import Batch
    from raybatch.engine.language_model import LanguageModel


@dataclass(frozen=True)
class Predicted(PassResult):
    log_probability: FloatArray  # [rows], float64: summed over the tokens that were predicted
    length: IntArray  # [rows], how many those are; at least 1


def predict(batch: "Batch[LanguageModel]") -> Fields:
    return {
        "log_probability": batch.runner.log_probabilities(batch.rows).sum(axis=1),
        "length": np.array([len(row.ids) - 1 for row in batch.rows], np.int32),
    }


LANGUAGE = Pass("language", Predicted, predict, model="language_model")

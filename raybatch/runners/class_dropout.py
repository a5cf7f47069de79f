"""The main checkpoint's class probabilities, several times over with dropout on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, FloatArray, Pass, PassResult

if TYPE_CHECKING:
    from raybatch.engine.batched import Batch
    from raybatch.engine.classifier import Classifier


SAMPLE_COUNT = 5


@dataclass(frozen=True)
class ClassSamples(PassResult):
    log_probability: FloatArray  # [rows, samples, classes], float32


def sample_classes(batch: "Batch[Classifier]") -> Fields:
    samples = [batch.runner.classify_with_dropout(batch.rows, n) for n in range(SAMPLE_COUNT)]
    return {"log_probability": np.stack(samples, axis=1)}


CLASS_DROPOUT = Pass(
    "class_dropout", ClassSamples, sample_classes, "classifier", settings=("seed",), dropout=True
)

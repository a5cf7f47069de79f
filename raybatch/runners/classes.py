"""The class probabilities of the classifier's main checkpoint: the first seed's last epoch."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from raybatch.passes import Fields, FloatArray, Pass, PassResult

if TYPE_CHECKING:
    from raybatch.engine.classifier import ClassifierBatch


@dataclass(frozen=True)
class Classes(PassResult):
    log_probability: FloatArray  # [rows, classes], float32


def classify(batch: "ClassifierBatch") -> Fields:
    return {"log_probability": batch.log_probabilities()}


CLASSES = Pass("classes", Classes, classify, model="classifier")

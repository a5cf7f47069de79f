"""Several outputs for each row, each decoded alone with dropout on."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, Pass, PassResult, TextArray

if TYPE_CHECKING:
    from raybatch.engine.batch import EngineBatch


@dataclass(frozen=True)
class Samples(PassResult):
    outputs: TextArray  # [rows, samples]


def sample(batch: "EngineBatch") -> Fields:
    encodings = (batch.encode_with_dropout("sample", n) for n in range(batch.runner.spec.samples))
    outputs = [batch.outputs(batch.search(batch.proposer(encoding))) for encoding in encodings]
    return {"outputs": np.stack(outputs, axis=1)}


SAMPLES = Pass(
    "samples",
    Samples,
    sample,
    settings=("generation", "seed", "bleuvar"),
    decodes=True,
    dropout=True,
)

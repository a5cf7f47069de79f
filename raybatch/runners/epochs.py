"""`classes` by every checkpoint of a classifier. Each is computed and stored as its own pass."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raybatch.passes import FloatArray, Pass, PassResult
from raybatch.runners.classes import CLASSES


@dataclass(frozen=True)
class Epochs(PassResult):
    log_probability: FloatArray  # [rows, seeds, epochs, classes]


def epoch_passes(seeds: int, epochs: int) -> list[list[Pass]]:
    grid = [
        [replace(CLASSES, name=f"classes-{s}-{e}", checkpoint=(s, e)) for e in range(epochs)]
        for s in range(seeds)
    ]
    grid[0][-1] = CLASSES
    return grid


def stack_epochs(grid: list[list[Pass]], results: Mapping[Pass, Any]) -> Epochs:
    stacked = np.array([[results[name].log_probability for name in seed] for seed in grid])
    return Epochs(results[CLASSES].n_tokens, results[CLASSES].truncated, np.moveaxis(stacked, 2, 0))


EPOCHS = replace(CLASSES, name="epochs", result=Epochs)

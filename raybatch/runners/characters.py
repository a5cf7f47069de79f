"""The characters of each row that the model loses."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, FloatArray, Pass, PassResult, TextArray

if TYPE_CHECKING:
    from raybatch.engine.batch import EngineBatch


@dataclass(frozen=True)
class Characters(PassResult):
    lost: TextArray  # [rows], the distinct characters that the model loses, in code point order
    lost_share: FloatArray  # [rows], of the row's characters, white space aside
    unpatched: TextArray  # [rows], those of `lost` for which a vocabulary had no substitute


def count_lost(batch: "EngineBatch") -> Fields:
    lost, share = batch.runner.lost_characters.measure([row.text for row in batch.rows])
    unpatched = [row.patched.unpatched if row.patched else "" for row in batch.rows]
    return {"lost": lost, "lost_share": share, "unpatched": np.array(unpatched, object)}


CHARACTERS = Pass("characters", Characters, count_lost, weights=False)

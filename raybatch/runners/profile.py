"""The input as the encoder sees it, from several sides. No pooling option changes it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, FloatArray, Pass, PassResult, TextArray

if TYPE_CHECKING:
    from raybatch.engine.batch import EngineBatch


@dataclass(frozen=True)
class Profile(PassResult):
    ids: TextArray  # [rows], bytes: the prompted input's tokens, as little-endian int32
    mean: FloatArray  # [rows, width], float32: the mean of the last layer's states
    end: FloatArray  # [rows, width], float32: the last token's state


def profile(batch: "EngineBatch") -> Fields:
    encoding = batch.encode()
    states = encoding.states.float().where(encoding.is_token[..., None], 0)
    lengths = encoding.is_token.sum(1)
    return {
        "ids": np.array([np.array(row, "<i4").tobytes() for row in batch.ids], object),
        "mean": (states.sum(1) / lengths[:, None]).cpu().numpy(),
        "end": states[range(len(states)), lengths - 1].cpu().numpy(),
    }


PROFILE = Pass("profile", Profile, profile)

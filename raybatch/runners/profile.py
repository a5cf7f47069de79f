"""The input as the encoder sees it, from several sides. No pooling option changes it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from raybatch.passes import Fields, FloatArray, Pass, PassResult, TextArray

if TYPE_CHECKING:
    from torch import Tensor

    from raybatch.engine.batch import EngineBatch


@dataclass(frozen=True)
class Profile(PassResult):
    ids: TextArray  # [rows], bytes: the prompted input's tokens, as little-endian int32
    mean: FloatArray  # [rows, width], float32: the mean of the last layer's states
    end: FloatArray  # [rows, width], float32: the last token's state


def profile(batch: "EngineBatch") -> Fields:
    encoding = batch.encode()
    return profile_fields(batch.ids, encoding.states, encoding.is_token)


def profile_fields(ids: list[list[int]], states: "Tensor", is_token: "Tensor") -> Fields:
    """From states [rows, positions, width] whose padding is on the right."""
    states, lengths = states.float().where(is_token[..., None], 0), is_token.sum(1)
    return {
        "ids": np.array([np.array(row, "<i4").tobytes() for row in ids], object),
        "mean": (states.sum(1) / lengths[:, None]).cpu().numpy(),
        "end": states[range(len(states)), lengths - 1].cpu().numpy(),
    }


PROFILE = Pass("profile", Profile, profile)

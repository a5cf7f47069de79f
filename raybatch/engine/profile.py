"""What `ood` keeps of a batch's encoder states."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def profile(ids: Sequence[list[int]], states: Tensor) -> dict[str, Any]:
    """`Profile`'s own fields. `states` is [rows, positions, width], padded on the right."""
    lengths = torch.tensor([len(row) for row in ids], device=states.device)
    is_token = torch.arange(states.shape[1], device=states.device) < lengths[:, None]
    states = states.float().where(is_token[..., None], 0)
    return {
        "ids": np.array([np.array(row, "<i4").tobytes() for row in ids], object),
        "mean": (states.sum(1) / lengths[:, None]).cpu().numpy(),
        "end": states[torch.arange(len(ids)), lengths - 1].cpu().numpy(),
    }

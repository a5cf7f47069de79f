"""Dropout whose masks are a function of the row, so that no score depends on the batch.

A unit is dropped when a hash of (seed, member, row content, layer, position, unit) falls below
the rate. All beams of a row see the same masks: for that row, a member is one fixed model.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def row_keys(rows: Sequence[Sequence[int]], *identity: int | str) -> Tensor:
    """One int32 for each row of token ids, different for each `identity`."""
    digests = (hashlib.blake2b(repr((identity, row)).encode(), digest_size=4) for row in rows)
    keys = [int.from_bytes(digest.digest(), signed=True) for digest in digests]
    return torch.tensor(keys, dtype=torch.int32)


class DropoutMasks(TorchFunctionMode):
    """Within this context, one forward pass of a model in evaluation mode drops units.

    It takes over `functional.dropout`, which T5's modules and BART's layers both call. Training
    mode would draw from the global generator, and would turn LayerDrop on as well.
    """

    def __init__(self, keys: Tensor, *, decoder: bool, first_position: int | Tensor = 0) -> None:
        super().__init__()
        self._keys = keys  # [inputs]
        self._first_position = first_position  # of all inputs, or [inputs, 1] in int32
        # Layers are told apart by the order of their calls, which is the same in every pass.
        self._layer = 1 << 20 if decoder else 0

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not nn.functional.dropout or kwargs["p"] == 0:
            return function(*args, **(kwargs or {}))
        states = args[0]  # [inputs * beams, positions, units]
        kept = self._draw(kwargs["p"], *states.shape[1:]).to(states.dtype)
        return (states.unflatten(0, (len(kept), -1)) * kept[:, None]).flatten(0, 1)

    def for_attention(self, rate: float, heads: int, positions: int, keys: int) -> Tensor:
        """Factors for attention weights, [inputs, heads, positions, keys]."""
        # Heads vary fastest, so that padding adds units without renumbering any.
        kept = self._draw(rate, positions, keys * heads)
        return kept.unflatten(-1, (keys, heads)).permute(0, 3, 1, 2)

    def _draw(self, rate: float, positions: int, units: int) -> Tensor:
        """Factors of 0 or 1 / (1 - rate), [inputs, positions, units]."""
        self._layer += 1
        counter = torch.arange(max(positions, units), dtype=torch.int32, device=self._keys.device)
        hashed = _mix(self._keys + self._layer)
        hashed = _mix(hashed[:, None] + (counter[:positions] + self._first_position))
        hashed = _mix(hashed[..., None] + counter[:units])
        return (hashed >= int((rate - 0.5) * 2**32)) / (1 - rate)


def _mix(values: Tensor) -> Tensor:
    """Scramble int32 values in place, by MurmurHash3's finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        values ^= (values >> shift) & ((1 << 32 - shift) - 1)  # the mask undoes the sign's spread
        values *= factor - 2**32
    return values

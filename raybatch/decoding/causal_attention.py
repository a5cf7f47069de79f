"""Attention and a cache for decoder-only models, on the plan of `attention`.

Each input has one row of keys: its prompt's, held once, and then one for each beam at each step.
A mask shows a beam the prompt and its own ancestors.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.cache_utils import Cache, DynamicLayer

from raybatch.decoding.active_rows import Kept
from raybatch.decoding.attention import additive_mask, cache_buffer, keep_inputs, weighted_values
from raybatch.decoding.paths import Step
from raybatch.models.dropout import DropoutMasks
from raybatch.models.int8 import is_quantised

IMPLEMENTATION = "raybatch_causal"


@dataclass(frozen=True)
class Places:
    """Where each query and key stands in its own text, whatever its place in the batch."""

    queries: Tensor  # [inputs or 1, queries or 1]
    keys: Tensor  # [inputs or 1, keys]

    def mask(self, window: int, dtype: torch.dtype) -> Tensor:
        """Shows a query the last `window` positions, its own included."""
        back = self.queries[:, None, :, None] - self.keys[:, None, None]
        return additive_mask((back >= 0) & (back < window), dtype)


def attend(
    module: Any,
    query: Tensor,  # [inputs, heads, prompt, head width] or [inputs * beams, heads, 1, head width]
    key: Tensor,  # [inputs, key heads, keys, head width]
    value: Tensor,  # as `key`
    mask: Tensor | None,  # [inputs, 1, beams, keys]; None for prompts, whose padding comes last
    *,
    scaling: float,
    places: Places,
    sliding_window: int | None = None,
    dropout_masks: DropoutMasks | None = None,
    is_step: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    sequences, heads, positions, width = query.shape
    inputs, key_heads, keys, _width = key.shape
    window = min(sliding_window or keys, keys)
    rate = module.attn_dropout.p if hasattr(module, "attn_dropout") else module.attention_dropout
    drops = dropout_masks if rate > 0 else None
    if mask is None and positions == window == keys and drops is None and not is_quantised(module):
        output = scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scaling, enable_gqa=heads != key_heads
        )
        return output.transpose(1, 2), None
    if mask is None:
        mask = places.mask(window, query.dtype)
    elif window < keys:
        mask = mask + places.mask(window, query.dtype)

    # An input's beams, and the heads that share keys, attend together as if they were positions.
    query = query.transpose(1, 2).reshape(inputs, -1, heads, width).transpose(1, 2)
    query = query.reshape(inputs, key_heads, -1, width)
    mask = mask.repeat(1, 1, heads // key_heads, 1)
    kept = None
    if drops is not None:
        kept = drops.for_attention(rate, heads, positions, keys)
        kept = kept.gather(-1, places.keys[:, None, None].expand_as(kept))
        if heads != key_heads:
            kept = kept.expand(-1, -1, sequences // inputs * positions, -1)
            kept = kept.reshape(inputs, key_heads, -1, keys)
    output = weighted_values(module, query, key, value, mask, scaling, kept, is_step=is_step)
    output = output.reshape(inputs, heads, -1, width).transpose(1, 2)
    return output.reshape(sequences, positions, heads, width), None


AttentionInterface.register(IMPLEMENTATION, attend)


class _Layer(DynamicLayer):
    """One layer's keys and values, in a buffer that is allocated once."""

    keys: Tensor  # [inputs, key heads, keys, head width], a view of the buffer
    values: Tensor
    places: Tensor  # [beams], where this step's keys go
    length: int  # how many keys this step attends to

    def __init__(self, prompts: Sequence[tuple[slice, Any]], room: int) -> None:
        """`prompts` are this layer's caches of groups of rows, longest first."""
        super().__init__()
        first = prompts[0][1].keys
        _rows, heads, longest, width = first.shape
        self._buffer = cache_buffer(first, 2, prompts[-1][0].stop, heads, longest + room, width)
        self.keys, self.values = self._buffer[:, :, :, :longest].zero_()
        for rows, layer in prompts:
            part = rows, slice(None), slice(layer.keys.shape[2])
            self.keys[part], self.values[part] = layer.keys, layer.values

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        inputs, heads, _keys, width = self.keys.shape
        self.keys, self.values = self._buffer[:, :inputs, :, : self.length]
        for part, states in ((self.keys, key_states), (self.values, value_states)):
            new = states.reshape(inputs, -1, heads, width).transpose(1, 2)
            part.index_copy_(2, self.places, new)
        return self.keys, self.values


class PromptCache(Cache):
    def __init__(self, prompts: Sequence[tuple[slice, Any]], beams: int, steps: int) -> None:
        """A copy of the prompts' keys and values, with room for those of the steps."""
        super().__init__(
            layers=[
                _Layer([(rows, cache.layers[index]) for rows, cache in prompts], beams * steps)
                for index in range(len(prompts[0][1].layers))
            ]
        )
        first = prompts[0][1].layers[0].keys
        self._prompt = first.shape[2]
        self._first_places = torch.arange(beams, device=first.device) + self._prompt

    def move_to(self, step: Step) -> None:
        beams = len(self._first_places)
        places = self._first_places.add(step.index, alpha=beams)
        layer: Any
        for layer in self.layers:
            layer.places, layer.length = places, self._prompt + beams * step.span

    def keep(self, kept: Kept) -> None:
        keep_inputs(self.layers, kept)


def repeated(prefix: Any, rows: int) -> Cache:
    """One row's keys and values, for so many rows to add to."""
    cache = Cache(layer_class_to_replicate=DynamicLayer)
    for index, layer in enumerate(prefix.layers):
        cache.update(*(x.expand(rows, -1, -1, -1) for x in (layer.keys, layer.values)), index)
    return cache


def cache_of(prompts: Sequence[tuple[slice, Any]], rows: Sequence[int], length: int) -> Cache:
    """A copy of these rows' keys and values, at one length, for teacher forcing to add to."""
    held = [(cache, n) for group, cache in prompts for n in range(group.stop - group.start)]

    def joined(layer: int, part: str) -> Tensor:
        own = (getattr(held[row][0].layers[layer], part)[held[row][1]] for row in rows)
        return torch.stack([pad(states, (0, 0, 0, length - states.shape[1])) for states in own])

    cache = Cache(layer_class_to_replicate=DynamicLayer)
    for layer in range(len(prompts[0][1].layers)):
        cache.update(joined(layer, "keys"), joined(layer, "values"), layer)
    return cache

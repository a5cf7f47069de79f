"""Attention and a cache for beam search, plugged into transformers' own modules.

The decoder is fed one token for each beam, as `generate` does, but keys and values are held once
for each input, and an input's beams attend to them together as if they were query positions:

- The encoder's keys are the same for every beam.
- The decoder's own keys stay in the slot of the beam that wrote them. When beams are reordered
  nothing is copied: a mask shows each beam the slots of its ancestors.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.cache_utils import Cache, DynamicLayer, EncoderDecoderCache

from raybatch.decoding.active_rows import Kept, is_queued
from raybatch.decoding.paths import Step
from raybatch.models import kernels
from raybatch.models.dropout import DropoutMasks
from raybatch.models.int8 import is_quantised

IMPLEMENTATION = "raybatch"


def attend(
    module: nn.Module,
    query: Tensor,  # [inputs * beams, heads, positions, head width]
    key: Tensor,  # [inputs, heads, key positions, slots * head width]
    value: Tensor,  # as `key`
    mask: Tensor,  # [inputs, 1, beams or 1, key positions * slots], added to the scores
    *,
    scaling: float,
    position_bias: Tensor | None = None,  # [1, heads, positions, key positions]
    dropout_masks: DropoutMasks | None = None,
    is_step: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    sequences, heads, positions, width = query.shape
    inputs, _heads, key_positions, _width = key.shape
    if is_step:
        query = query.reshape(inputs, -1, heads, width).transpose(1, 2)
    if key.shape[-1] != width:
        key, value = key.view(inputs, heads, -1, width), value.view(inputs, heads, -1, width)
    kept = None
    if dropout_masks is not None and isinstance(rate := module.dropout, float) and rate > 0:
        attention = "self" if module.is_causal else "cross"
        kept = dropout_masks.for_attention(rate, heads, positions, key_positions, attention)
    output = weighted_values(
        module, query, key, value, mask, scaling, kept, position_bias, is_step=is_step
    )
    return output.transpose(1, 2).reshape(sequences, positions, heads, width), None


def weighted_values(
    module: nn.Module,
    query: Tensor,  # [inputs, heads, queries, head width]
    key: Tensor,  # [inputs, heads, keys, head width]
    value: Tensor,
    mask: Tensor,
    scaling: float,
    kept: Tensor | None,  # dropout's factors for each key position, which no fused kernel takes
    bias: Tensor | None = None,  # for each key position, which may hold several keys
    *,
    is_step: bool,
) -> Tensor:
    """Attention itself, by the fastest means.

    An int8 layer can turn the last bit of a sum into a whole level. So there the sums must come out
    the same whatever the padding, as they do in our kernel, and in float64.
    """
    if kept is None and kernels.can_take(query):
        return kernels.attend(query, key, value, mask, bias, scaling, is_step=is_step)
    if bias is not None:
        mask = mask + bias.repeat_interleave(key.shape[2] // bias.shape[-1], dim=-1)
    exact, dtype = is_quantised(module), query.dtype
    if exact:
        query, key, value, mask = (x.double() for x in (query, key, value, mask))
    if kept is None and not (is_step and query.is_cpu):  # there it is slow for a few queries
        return scaled_dot_product_attention(query, key, value, mask, scale=scaling).to(dtype)
    weights = torch.add(mask, query @ key.mT, alpha=scaling).softmax(-1)
    if kept is not None:
        weights.unflatten(-1, (kept.shape[-1], -1)).mul_(kept[..., None].to(weights.dtype))
    return (weights @ value).to(dtype)


AttentionInterface.register(IMPLEMENTATION, attend)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf).to(dtype)


def causal_mask(fed: Tensor, dtype: torch.dtype) -> Tensor:
    """The self-attention mask for tokens [inputs, steps] that are all fed at once."""
    steps = torch.arange(fed.shape[1], device=fed.device)
    return additive_mask(steps <= steps[:, None], dtype).expand(len(fed), 1, -1, -1)


def ancestry_mask(slots: Tensor, dtype: torch.dtype) -> Tensor:
    """The self-attention mask for beams that were in `slots` [inputs, beams, steps]; -1 is none."""
    held = slots[..., None] == torch.arange(slots.shape[1], device=slots.device)
    return additive_mask(held.flatten(2)[:, None], dtype)


def cache_buffer(like: Tensor, *shape: int) -> Tensor:
    """A GPU attends to steps that are still to come, and no mask hides a NaN among them."""
    return like.new_zeros(shape) if is_queued(like.device) else like.new_empty(shape)


class _SlotLayer(DynamicLayer):
    """One layer's self-attention keys and values, in a buffer that is allocated once."""

    keys: Tensor  # [inputs, heads, the step's span, beams * head width], a view of the buffer
    values: Tensor
    step: Step

    def __init__(self, steps: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._steps, self._dtype = steps, dtype
        self._buffers: list[Tensor] = []  # [inputs, heads, steps, beams, head width]

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        step, (_, heads, _one, width) = self.step, key_states.shape
        inputs, beams = step.tokens.shape
        if not self._buffers:
            like, shape = key_states.to(self._dtype), (inputs, heads, self._steps, beams, width)
            self._buffers = [cache_buffer(like, *shape) for _ in range(2)]
        spanned = []
        for buffer, states in zip(self._buffers, (key_states, value_states), strict=True):
            part = buffer[:inputs, :, : step.span]
            new = states.reshape(inputs, 1, beams, heads, width).movedim(3, 1)
            if is_queued(part.device):
                part.index_copy_(2, step.index, new.to(self._dtype))
            else:  # the span ends with this step, and a plain copy is several times as fast
                part[:, :, -1:] = new
            spanned.append(part.flatten(-2))
        self.keys, self.values = spanned
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        """A tensor, as in transformers' own static cache."""
        return self.step.index[0]


class _EncoderLayer(DynamicLayer):
    """One layer's keys and values of the encoder's states, which are written once."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (
            x.new_empty(x.shape, dtype=self._dtype).copy_(x) for x in (key_states, value_states)
        )
        return self.keys, self.values


class BeamCache(EncoderDecoderCache):
    def __init__(self, layers: int, steps: int, dtype: torch.dtype) -> None:
        super().__init__(
            Cache(layers=[_SlotLayer(steps, dtype) for _ in range(layers)]),
            Cache(layers=[_EncoderLayer(dtype) for _ in range(layers)]),
        )

    def move_to(self, step: Step) -> None:
        layer: Any
        for layer in self.self_attention_cache.layers:
            layer.step = step

    def keep(self, kept: Kept) -> None:
        keep_inputs([*self.self_attention_cache.layers, *self.cross_attention_cache.layers], kept)


def keep_inputs(layers: Iterable[Any], kept: Kept) -> None:
    """Only the inputs that change place are copied."""
    for layer in layers:
        for part in (layer.keys, layer.values):
            part[kept.gaps] = part[kept.movers]
        layer.keys, layer.values = layer.keys[: len(kept)], layer.values[: len(kept)]

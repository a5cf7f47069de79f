"""A loaded model: its encoder over a batch of rows, and its decoder one step at a time."""

import contextlib
import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raybatch.models import linear
from raybatch.models.attention import BeamCache, additive_mask, ancestry_mask
from raybatch.models.batching import ENCODER_TOKENS
from raybatch.models.dropout import DropoutMasks
from raybatch.models.search import Paths
from raybatch.models.settings import Settings


@dataclass(frozen=True)
class Encoding:
    states: Tensor  # [inputs, positions, width], what the decoder attends to
    features: Tensor  # as `states`, what is pooled: they themselves, or the mean of all layers
    is_token: Tensor  # [inputs, positions], false for padding
    dropout_keys: Tensor | None  # [inputs], if dropout is on


class Network(nn.Module):
    def __init__(self, model: PreTrainedModel, device: torch.device, *, decodes: bool) -> None:
        super().__init__()
        self.config, self.device, self.dtype = model.config, device, model.dtype
        self.decodes = decodes
        self.encoder = model.get_encoder()
        if decodes:
            self.decoder = model.get_decoder()
            self.head: Any = model.get_output_embeddings()
            if hasattr(model, "final_logits_bias"):
                self.head.bias = nn.Parameter(
                    model.get_buffer("final_logits_bias")[0].to(self.dtype)
                )
            # transformers renamed this argument within the versions that we support.
            arguments = inspect.signature(self.decoder.forward).parameters
            self.cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self.to(device).eval().requires_grad_(False)
        if linear.can_pack(device, self.dtype):
            linear.pack_linear_layers(self)

    @property
    def decoder_layers(self) -> int:
        return getattr(self.config, "num_decoder_layers", None) or self.config.decoder_layers

    @property
    def cache_bytes_a_token(self) -> int:
        config = self.config
        width = config.num_heads * config.d_kv if hasattr(config, "d_kv") else config.d_model
        return 2 * self.decoder_layers * width * self.dtype.itemsize

    def encode(
        self,
        rows: Sequence[list[int]],  # longest first
        dropout_keys: Tensor | None = None,
        *,
        all_layers: bool = False,
    ) -> Encoding:
        """Runs a few rows at a time, so that little of the work is padding."""
        longest, padding = len(rows[0]), self.config.pad_token_id or 0
        ids = torch.tensor([row + [padding] * (longest - len(row)) for row in rows]).to(self.device)
        lengths = torch.tensor([len(row) for row in rows])
        is_token = (torch.arange(longest) < lengths[:, None]).to(self.device)
        states = ids.new_zeros(*ids.shape, self.config.d_model, dtype=self.dtype)
        features = torch.zeros_like(states) if all_layers else states
        keys = None if dropout_keys is None else dropout_keys.to(self.device)
        start = 0
        while start < len(rows):
            length = len(rows[start])
            group = slice(start, start + max(1, ENCODER_TOKENS[self.device.type] // length))
            output = _forward(
                self.encoder,
                None if keys is None else DropoutMasks(keys[group], decoder=False),
                input_ids=ids[group, :length].contiguous(),
                attention_mask=additive_mask(is_token[group, None, None, :length], self.dtype),
                output_hidden_states=all_layers,
            )
            states[group, :length] = output.last_hidden_state
            if all_layers:
                features[group, :length] = _features(output)
            start = group.stop
        return Encoding(states, features, is_token, keys)

    def logits(self, states: Tensor) -> Tensor:
        if getattr(self.config, "scale_decoder_outputs", False):
            states = states * self.config.d_model**-0.5
        return self.head(states)


class Decoding:
    """One network's decoder, part of the way through a batch."""

    def __init__(
        self, network: Network, encoding: Encoding, settings: Settings, *, all_layers: bool = False
    ) -> None:
        self._network, self._all_layers = network, all_layers
        self._encoder_states, self._dropout_keys = encoding.states, encoding.dropout_keys
        self._encoder_mask = additive_mask(encoding.is_token[:, None, None], network.dtype)
        self._cache = BeamCache(network.decoder_layers, settings.num_beams, settings.max_new_tokens)

    def step(self, beams: Paths, step: int) -> tuple[Tensor, Tensor]:
        """The next token's logits and the features to pool, both [inputs * beams, ...]."""
        network, keys = self._network, self._dropout_keys
        output = _forward(
            network.decoder,
            None if keys is None else DropoutMasks(keys, decoder=True, first_position=step),
            input_ids=beams.tokens[..., step].reshape(-1, 1),
            attention_mask=ancestry_mask(beams.slots[..., : step + 1], network.dtype),
            encoder_hidden_states=self._encoder_states,
            encoder_attention_mask=self._encoder_mask,
            output_hidden_states=self._all_layers,
            use_cache=True,
            **{network.cache_argument: self._cache},
        )
        return network.logits(output.last_hidden_state[:, 0]), _features(output)[:, 0]

    def keep(self, inputs: Tensor) -> None:
        self._cache.keep(inputs)
        self._encoder_mask = self._encoder_mask[inputs]
        # Only the shape of these states matters now: their keys and values are in the cache.
        self._encoder_states = self._encoder_states[: len(inputs)]
        if self._dropout_keys is not None:
            self._dropout_keys = self._dropout_keys[inputs]


def _forward(stack: nn.Module, masks: DropoutMasks | None, **arguments: Any) -> Any:
    with masks or contextlib.nullcontext():
        return stack(**arguments, dropout_masks=masks, output_attentions=False, return_dict=True)


def _features(output: Any) -> Tensor:
    layers = output.hidden_states
    return torch.stack(layers).mean(0) if layers else output.last_hidden_state

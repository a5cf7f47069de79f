"""Sequence-to-sequence models: the decoder attends to the encoder's states, one step at a time."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from raybatch.decoding.active_rows import Kept
from raybatch.decoding.attention import BeamCache, additive_mask, ancestry_mask, causal_mask
from raybatch.decoding.network import Encoding, Network, cache_argument, features_of, forward
from raybatch.decoding.paths import Step
from raybatch.decoding.settings import Settings
from raybatch.models.dropout import DropoutMasks, StepMasks


class Seq2Seq(Network):
    def start(
        self, encoding: Encoding, settings: Settings, *, all_layers: bool = False
    ) -> "Decoding":
        return Decoding(self, encoding, settings, all_layers)

    def force(
        self, encoding: Encoding, rows: list[int], fed: Tensor, *, all_layers: bool = False
    ) -> Any:
        keys, longest = encoding.dropout_keys, int(encoding.is_token[min(rows)].sum())
        is_token = encoding.is_token[rows, None, None, :longest]
        return forward(
            self.decoder,
            None if keys is None else DropoutMasks(keys[rows], decoder=True),
            input_ids=fed,
            attention_mask=causal_mask(fed, self.dtype),
            encoder_hidden_states=encoding.states[rows, :longest],
            encoder_attention_mask=additive_mask(is_token, self.dtype),
            output_hidden_states=all_layers,
            use_cache=False,
        )

    def logits(self, states: Tensor) -> Tensor:
        if getattr(self.config, "scale_decoder_outputs", False):
            states = states * self.config.d_model**-0.5
        return self.head(states)

    def _take_parts(self, model: PreTrainedModel) -> None:
        self.encoder = model.get_encoder()
        if not self.decodes:
            return
        self.decoder = model.get_decoder()
        self.cache_argument = cache_argument(self.decoder)
        self.head = model.get_output_embeddings()
        if hasattr(model, "final_logits_bias"):
            self.head.bias = nn.Parameter(model.get_buffer("final_logits_bias")[0].to(self.dtype))
        config = self.config
        if config.model_type == "m2m_100":
            self.decoder.embed_positions = _FixedPositions(self.decoder.embed_positions)
        self.layers: int = getattr(config, "num_decoder_layers", None) or config.decoder_layers
        width = config.num_heads * config.d_kv if hasattr(config, "d_kv") else config.d_model
        # A step waits for its keys and values, and int8 has left them less exact than bfloat16.
        self.cache_dtype = torch.bfloat16 if self.is_int8 else self.dtype
        self.cache_bytes_a_token = 2 * self.layers * width * self.cache_dtype.itemsize


class _FixedPositions(nn.Module):
    """M2M100's table of positions, without asking on the host at each step whether it must grow."""

    def __init__(self, table: Any) -> None:
        super().__init__()
        self.table = table

    def forward(self, ids: Tensor, embeddings: Tensor, earlier: int | Tensor) -> Tensor:
        table = self.table
        if isinstance(earlier, int):
            return table(ids, embeddings, earlier)
        places = table.create_position_ids_from_input_ids(ids, table.padding_idx, earlier)
        return nn.functional.embedding(places, table.weights)


class Decoding:
    def __init__(
        self, network: Seq2Seq, encoding: Encoding, settings: Settings, all_layers: bool
    ) -> None:
        self.network, self._all_layers = network, all_layers
        self._encoder_states, self._dropout_keys = encoding.states, encoding.dropout_keys
        self._encoder_mask = additive_mask(encoding.is_token[:, None, None], network.dtype)
        self._cache = BeamCache(network.layers, settings.max_new_tokens, network.cache_dtype)

    def step(self, step: Step) -> tuple[Tensor, Tensor]:
        network, masks = self.network, None
        if (keys := self._dropout_keys) is not None:
            attended = {"self": step.span, "cross": self._encoder_mask.shape[-1]}
            masks = StepMasks(
                keys, step.index, network.step_sites, attended, network.dtype, decoder=True
            )
        self._cache.move_to(step)
        output = forward(
            network.decoder,
            masks,
            input_ids=step.tokens.reshape(-1, 1),
            attention_mask=ancestry_mask(step.slots, network.dtype),
            encoder_hidden_states=self._encoder_states,
            encoder_attention_mask=self._encoder_mask,
            output_hidden_states=self._all_layers,
            use_cache=True,
            is_step=True,
            **{network.cache_argument: self._cache},
        )
        return output.last_hidden_state[:, 0], features_of(output)[:, 0]

    def keep(self, kept: Kept) -> None:
        self._cache.keep(kept)
        self._encoder_mask = self._encoder_mask[kept.order]
        # Only the shape of these states matters now: their keys and values are in the cache.
        self._encoder_states = self._encoder_states[: len(kept)]
        if self._dropout_keys is not None:
            self._dropout_keys = self._dropout_keys[kept.order]

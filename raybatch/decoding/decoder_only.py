"""Decoder-only models: one stack reads the prompt and then writes, one step at a time.

The first step feeds the prompt's last token again, as a sequence-to-sequence decoder is fed its
start token. So every step is alike, and the search need not know the kind of model.
"""

from collections.abc import Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from raybatch.decoding.active_rows import Kept
from raybatch.decoding.attention import additive_mask, ancestry_mask, causal_mask
from raybatch.decoding.causal_attention import Places, PromptCache, cache_of, repeated
from raybatch.decoding.network import Encoding, Network, cache_argument, features_of, forward
from raybatch.decoding.paths import Step
from raybatch.decoding.settings import Settings
from raybatch.models import families
from raybatch.models.dropout import DropoutMasks, StepMasks

SHORTEST_PREFIX = 8  # tokens; fewer would not repay a pass of their own


class DecoderOnly(Network):
    _prefix: tuple[object, Encoding] | None = None  # the latest, for the next batch

    def encode(
        self,
        rows: Sequence[list[int]],
        dropout_keys: Tensor | None = None,
        *,
        all_layers: bool = False,
    ) -> Encoding:
        """What all rows start with, such as a system message, is read once."""
        ends = zip(min(rows), max(rows), range(len(rows[-1]) - 1), strict=False)
        ids = [first for first, *_ in takewhile(lambda end: end[0] == end[1], ends)]
        if len(rows) == 1 or len(ids) < SHORTEST_PREFIX or dropout_keys is not None:
            return super().encode(rows, dropout_keys, all_layers=all_layers)
        if (held := self._prefix) is None or held[0] != (ids, all_layers):
            own = self._encode([ids], None, all_layers, partial(self._read, caches=True))
            held = self._prefix = (ids, all_layers), own
        prefix = held[1]
        read = partial(self._read, after=prefix.caches[0][1])
        rest = self._encode([row[len(ids) :] for row in rows], None, all_layers, read)

        def joined(first: Tensor, second: Tensor) -> Tensor:
            return torch.cat([first.expand(len(rows), *first.shape[1:]), second], dim=1)

        states = joined(prefix.states, rest.states)
        features = joined(prefix.features, rest.features) if all_layers else states
        return Encoding(states, features, joined(prefix.is_token, rest.is_token), None, rest.caches)

    def start(
        self, encoding: Encoding, settings: Settings, *, all_layers: bool = False
    ) -> "Decoding":
        return Decoding(self, encoding, settings, all_layers)

    def force(
        self, encoding: Encoding, rows: list[int], fed: Tensor, *, all_layers: bool = False
    ) -> Any:
        keys, last = encoding.dropout_keys, encoding.is_token[rows].sum(1, keepdim=True) - 1
        prompt = torch.arange(int(last.max()) + 1, device=self.device).expand(len(rows), -1)
        here = last + torch.arange(fed.shape[1], device=self.device)
        own = causal_mask(fed, self.dtype)
        earlier = additive_mask(prompt < last, self.dtype)[:, None, None]
        first = last.int()
        return self.run(
            fed,
            None if keys is None else DropoutMasks(keys[rows], decoder=False, first_position=first),
            cache_of(encoding.caches, rows, prompt.shape[1]),
            attention_mask=torch.cat([earlier.expand(-1, -1, fed.shape[1], -1), own], -1),
            # Only padding reaches past the model's positions.
            position_ids=here.clamp(max=families.positions(self.config) - 1),
            places=Places(here, torch.cat([prompt, here], -1)),
            output_hidden_states=all_layers,
        )

    def run(self, ids: Tensor, masks: DropoutMasks | None, cache: Cache | None, **more: Any) -> Any:
        cached = {self._cache_argument: cache, "use_cache": cache is not None}
        return forward(self.stack, masks, input_ids=ids, **cached, **more)

    def _take_parts(self, model: PreTrainedModel) -> None:
        self.stack = model.base_model
        self._cache_argument = cache_argument(self.stack)
        _fix_frequencies(self.stack)
        if self.decodes:
            self.head = model.get_output_embeddings()
        config = self.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        width = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
        # Keys and values, and a prompt's are both in its encoding and in the search's cache.
        self.cache_bytes_a_token = (
            4 * config.num_hidden_layers * heads * width * self.dtype.itemsize
        )

    def _read(
        self,
        ids: Tensor,
        is_token: Tensor,
        masks: DropoutMasks | None,
        all_layers: bool,
        *,
        after: Cache | None = None,  # the keys and values of a prefix
        caches: bool = False,  # even if the model does not decode
    ) -> tuple[Any, Cache | None]:
        caches, start = caches or self.decodes, 0 if after is None else after.get_seq_length()
        # Not the model's own cache, whose sliding layers would forget the start of a shorter row.
        cache = Cache(layer_class_to_replicate=DynamicLayer) if caches else None
        cache = cache if after is None else repeated(after, len(ids))
        positions = torch.arange(start + ids.shape[1], device=self.device)[None]
        output = self.run(
            ids,
            masks,
            cache,
            attention_mask=pad(is_token, (start, 0), value=True),
            position_ids=positions[:, start:],
            places=Places(positions[:, start:], positions),
            output_hidden_states=all_layers,
        )
        return output, cache if caches else None


def _fix_frequencies(stack: nn.Module) -> None:
    """Some rotary embeddings ask on the host whether a text outgrows `families.positions`."""
    for module in stack.modules():
        kinds: Any = getattr(module, "rope_type", None)
        if kinds is not None:
            fixed = dict.fromkeys(kinds, "default") if isinstance(kinds, dict) else "default"
            vars(module)["rope_type"] = fixed  # it keeps the frequencies that it was made with


class Decoding:
    def __init__(
        self, network: DecoderOnly, encoding: Encoding, settings: Settings, all_layers: bool
    ) -> None:
        self.network, self._all_layers = network, all_layers
        self._dropout_keys = encoding.dropout_keys
        self._last = encoding.is_token.sum(1, keepdim=True) - 1  # [inputs, 1], a position
        self._prompt = torch.arange(encoding.is_token.shape[1], device=network.device)
        self._cache = PromptCache(encoding.caches, settings.num_beams, settings.max_new_tokens)

    def step(self, step: Step) -> tuple[Tensor, Tensor]:
        network, here, masks = self.network, self._last + step.index, None
        inputs, width = step.tokens.shape
        if (keys := self._dropout_keys) is not None:
            attended = {"self": len(self._prompt) + width * step.span}
            masks = StepMasks(
                keys, here, network.step_sites, attended, network.dtype, decoder=False
            )
        prompt = additive_mask(self._prompt < self._last, network.dtype)[:, None, None]
        ancestors = ancestry_mask(step.slots, network.dtype)
        written = self._last + torch.arange(ancestors.shape[-1], device=network.device) // width
        self._cache.move_to(step)
        output = network.run(
            step.tokens.reshape(-1, 1),
            masks,
            self._cache,
            attention_mask=torch.cat([prompt.expand(-1, -1, width, -1), ancestors], -1),
            position_ids=here.repeat_interleave(width, dim=0),
            places=Places(here, torch.cat([self._prompt.expand(inputs, -1), written], -1)),
            output_hidden_states=self._all_layers,
            is_step=True,
        )
        return output.last_hidden_state[:, 0], features_of(output)[:, 0]

    def keep(self, kept: Kept) -> None:
        self._cache.keep(kept)
        self._last = self._last[kept.order]
        if self._dropout_keys is not None:
            self._dropout_keys = self._dropout_keys[kept.order]

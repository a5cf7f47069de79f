"""A loaded model, and its encoder side over a batch of rows."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from raybatch.decoding import attention, unpadded
from raybatch.decoding.active_rows import Kept
from raybatch.decoding.batching import tokens_a_pass
from raybatch.decoding.paths import Step
from raybatch.decoding.settings import Settings
from raybatch.models import kernels, linear
from raybatch.models.dropout import DropoutMasks, Sites
from raybatch.models.tokens import Tokens

Read = Callable[[Tensor, Tensor, DropoutMasks | None, bool], tuple[Any, Cache | None]]


@dataclass(frozen=True)
class Encoding:
    states: Tensor  # [inputs, positions, width], the last layer's
    features: Tensor  # as `states`, what is pooled: they themselves, or the mean of all layers
    is_token: Tensor  # [inputs, positions], false for the padding on the right
    dropout_keys: Tensor | None  # [inputs], if dropout is on
    caches: list[tuple[slice, Cache]]  # a decoder-only model's keys and values, by groups of rows


class Decoding(Protocol):
    """One network's decoder, part of the way through a batch."""

    @property
    def network(self) -> "Network": ...

    def step(self, step: Step) -> tuple[Tensor, Tensor]:
        """The last layer's states and the features to pool, both [inputs * beams, width]."""

    def keep(self, kept: Kept) -> None: ...


class Network(nn.Module):
    """Any model's encoder side, called as transformers documents it. Subclasses also decode.

    A `plain` model is one that we know nothing about. It may not mask all padding, so it gets
    rows of one length at a time. It may read its layers' weights, so they are not packed.
    """

    cache_bytes_a_token: int  # while it decodes
    head: Any  # from states to logits, if it decodes

    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        *,
        decodes: bool,
        plain: bool,
        int8: bool,
    ) -> None:
        super().__init__()
        self.config, self.device, self.dtype = model.config, device, model.dtype
        self.decodes, self.is_int8 = decodes, int8
        self.step_sites: Sites = {}  # where a decoding step drops units, once one has
        self._attends = self.config._attn_implementation == attention.IMPLEMENTATION
        # transformers' own attention lets padding reach the last bits, which int8 would enlarge.
        self._may_pad = not plain and not (int8 and type(self) is Network and not self._attends)
        self._take_parts(model)
        self.to(device).eval().requires_grad_(False)
        if device.type == "cpu":
            kernels.available()  # compiles them now, and not in the middle of a shard
        if not plain:
            linear.speed_up(self, device, self.dtype, int8=int8)
        self._unpads = unpadded.can_run(model)

    def encode(
        self,
        rows: Sequence[list[int]],  # longest first
        dropout_keys: Tensor | None = None,
        *,
        all_layers: bool = False,
    ) -> Encoding:
        return self._encode(rows, dropout_keys, all_layers, self._read)

    def _encode(
        self, rows: Sequence[list[int]], dropout_keys: Tensor | None, all_layers: bool, read: Read
    ) -> Encoding:
        """Runs a few rows at a time, so that little of the work is padding."""
        tokens, padding = Tokens.of(rows), max(0, getattr(self.config, "pad_token_id", 0) or 0)
        padded, lengths = torch.from_numpy(tokens.padded(padding)), tokens.lengths.tolist()
        ids = padded.to(self.device, non_blocking=True)
        is_token = torch.arange(lengths[0]) < torch.tensor(tokens.lengths)[:, None]
        is_token = is_token.to(self.device, non_blocking=True)
        keys = None if dropout_keys is None else dropout_keys.to(self.device)
        caches = []
        for group in self._groups(lengths):
            part = group, slice(lengths[group.start])
            masks = None if keys is None else DropoutMasks(keys[group], decoder=False)
            output, cache = read(ids[part].contiguous(), is_token[part], masks, all_layers)
            if group.start == 0:
                width = output.last_hidden_state.shape[-1]
                states = ids.new_zeros(*ids.shape, width, dtype=self.dtype)
                features = torch.zeros_like(states) if all_layers else states
            states[part] = output.last_hidden_state
            if all_layers:
                features[part] = features_of(output)
            if cache is not None:
                caches.append((group, cache))
        return Encoding(states, features, is_token, keys, caches)

    def start(
        self, encoding: Encoding, settings: Settings, *, all_layers: bool = False
    ) -> Decoding:
        raise TypeError(f"{self.config.name_or_path} does not decode.")

    def force(
        self, encoding: Encoding, rows: list[int], fed: Tensor, *, all_layers: bool = False
    ) -> Any:
        """The decoder's output for all steps at once, if these rows are `fed` [rows, steps]."""
        raise TypeError(f"{self.config.name_or_path} does not decode.")

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states)

    def _take_parts(self, model: PreTrainedModel) -> None:
        """Hold the modules that will run, and let the others go."""
        self.config.use_cache = False
        if self.config.is_encoder_decoder:
            self.encoder = model.get_encoder()
        elif not model.get_output_embeddings():
            self.encoder = model
        else:  # the stack under the head, which a few models do not name as their base
            parts = (part for part in model.children() if isinstance(part, PreTrainedModel))
            self.encoder = next(parts, model) if model.base_model is model else model.base_model

    def _read(
        self, ids: Tensor, is_token: Tensor, masks: DropoutMasks | None, all_layers: bool
    ) -> tuple[Any, Cache | None]:
        """The model's output for a group of rows, and what a decoder will need of its cache."""
        if self._unpads and masks is None and not all_layers:
            return BaseModelOutput(unpadded.last_states(self.encoder, ids, is_token)), None
        if self._attends:
            mask = attention.additive_mask(is_token[:, None, None], self.dtype)
            given = {"input_ids": ids, "attention_mask": mask, "output_hidden_states": all_layers}
            return forward(self.encoder, masks, **given), None
        output = self.encoder(
            input_ids=ids,
            attention_mask=is_token.long(),
            output_hidden_states=all_layers,
            return_dict=True,
        )
        return output, None

    def _groups(self, lengths: list[int]) -> Iterator[slice]:
        start = 0
        while start < len(lengths):
            length = lengths[start]
            group = lengths[start : start + max(1, tokens_a_pass(self.device) // length)]
            size = len(group) if self._may_pad else group.count(length)
            yield slice(start, start + size)
            start += size


def forward(stack: nn.Module, masks: DropoutMasks | None, **arguments: Any) -> Any:
    """Call one of transformers' stacks that attends through a function of ours."""
    with masks or contextlib.nullcontext():
        return stack(**arguments, dropout_masks=masks, output_attentions=False, return_dict=True)


def cache_argument(stack: nn.Module) -> str:
    """transformers renamed this argument within the versions that we support."""
    return "cache" if "cache" in inspect.signature(stack.forward).parameters else "past_key_values"


def features_of(output: Any) -> Tensor:
    layers = output.hidden_states
    return torch.stack(layers).mean(0) if layers else output.last_hidden_state

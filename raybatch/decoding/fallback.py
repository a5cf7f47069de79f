"""A model that the fast search does not know decodes through transformers' `generate`.

`generate` only chooses the hypotheses. Their statistics come from teacher forcing, so the logits of
its steps are never kept. Such a model may let padding reach its states, so prompts that go through
it together have one length, and only the ends of answers are padded.
"""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from raybatch.decoding import batching, forcing
from raybatch.decoding.network import Network
from raybatch.decoding.reduction import GivenTokens
from raybatch.decoding.sampling import draw_tokens
from raybatch.decoding.settings import Settings, until_end
from raybatch.models.device import kind_of

# A recurrent layer's state may be as large as thousands of keys. A GPU's batch halves if need be.
_SEQUENCES = {"cpu": 32, "gpu": 1024}
_NO_BEAM_CACHE = ("rwkv", "xlstm")  # `generate` cannot reorder their states


class Fallback(Network):
    def generate(
        self, prompts: Sequence[list[int]], settings: Settings, beat: Callable[[], None]
    ) -> list[list[list[int]]]:
        """For each prompt, the tokens that each of its hypotheses wrote, best first."""

        def each_step(prefixes: Tensor, scores: Tensor) -> Tensor:
            beat()
            return scores

        written: list[list[int]] = []
        for length, alike in itertools.groupby(prompts, len):
            sequences = self._generate(list(alike), settings, each_step)
            written += sequences[:, 1 if self.config.is_encoder_decoder else length :].tolist()
        ended = [until_end(tokens, settings.eos_token_id) for tokens in written]
        return [ended[n : n + settings.num_beams] for n in range(0, len(ended), settings.num_beams)]

    def draw(
        self,
        prompts: Sequence[list[int]],
        seeds: Tensor,  # [prompts, draws]
        settings: Settings,
        temperature: float,
        beat: Callable[[], None],
    ) -> Tensor:
        """As `sampling.draw`. Greedy `generate` is left only the token that was drawn."""
        each, first = seeds.shape[1], 0
        drawn = seeds.new_zeros(seeds.numel(), settings.max_new_tokens, dtype=torch.long)

        def choose(rows: slice, steps: Iterator[int], prefixes: Tensor, scores: Tensor) -> Tensor:
            beat()
            step = next(steps)
            tokens = draw_tokens(scores.float() / temperature, seeds.flatten()[rows], step)
            drawn[rows, step : step + 1] = tokens[:, None]  # `generate` may run one step too many
            return torch.full_like(scores, -torch.inf).scatter(1, tokens.clamp(min=0)[:, None], 0)

        for _, alike in itertools.groupby(prompts, len):
            copies = [prompt for prompt in alike for _ in range(each)]
            each_step = partial(choose, slice(first, first + len(copies)), itertools.count())
            self._generate(copies, replace(settings, num_beams=1), each_step)
            first += len(copies)
        return drawn.unflatten(0, (-1, each))

    def force_group(
        self,
        prompts: Sequence[list[int]],  # of the group's rows
        group: forcing.Group,
        reducer: GivenTokens,
        *,
        all_layers: bool,
    ) -> tuple[Tensor, Tensor]:
        """As `forcing.force_model`. The model makes its own logits, as it may scale or cap them."""
        ids, steps = torch.tensor(prompts, device=self.device), group.fed.shape[1]
        scored = steps - group.first_free
        given: dict[str, Any] = {"output_hidden_states": True, "use_cache": False}
        if is_seq2seq := self.config.is_encoder_decoder:
            given["decoder_input_ids"] = group.fed
        else:
            ids = torch.cat([ids[:, :-1], group.fed], dim=1)
            if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
                given["logits_to_keep"] = scored
        # Where layers pass on several streams, as Gemma 3n's, only the stack's output joins them.
        of_stack = []
        with self.encoder.register_forward_hook(lambda *call: of_stack.append(call[-1][0])):
            output = self.model(input_ids=ids, attention_mask=torch.ones_like(ids), **given)
        layers = output.decoder_hidden_states if is_seq2seq else output.hidden_states
        last = of_stack[0] if of_stack and not is_seq2seq else layers[-1]
        features = torch.stack(layers).mean(0) if all_layers else last
        logits = output.logits[:, -scored:][group.is_free[:, -scored:]]
        statistics = reducer.of_model(logits, group.free[:, None]).statistics[:, 0]
        return statistics, features[:, -steps:]

    def tokens_a_group(self, vocabulary: int) -> int:
        """The most that are forced at a time, with their prompts. A longer row goes alone."""
        most_logits = 4 * forcing.LOGITS[kind_of(self.device)]
        return min(batching.tokens_a_pass(self.device), most_logits // vocabulary)

    def budget(self, beams: int, steps: int) -> batching.Budget:
        """`generate` holds a prompt's keys and values once for each beam."""
        sizes = [beams * self.cache_bytes_a_token]
        tokens = batching.decoder_budget(self.device, 1, 1, steps, sizes).tokens
        return batching.Budget(_SEQUENCES[kind_of(self.device)] // beams, tokens, steps)

    def _take_parts(self, model: Any) -> None:
        super()._take_parts(model)
        if not self.decodes:
            return
        self.model: Any = model
        self.model.generation_config = GenerationConfig()  # or it would fill in what a job unsets
        config = self.config.get_text_config(decoder=True)
        layers = getattr(config, "num_hidden_layers", None) or 1
        width = model.get_input_embeddings().weight.shape[-1]
        self.cache_bytes_a_token = 2 * layers * width * self.dtype.itemsize  # a generous guess

    def _generate(self, prompts: list[list[int]], settings: Settings, each_step: Any) -> Tensor:
        ids = torch.tensor(prompts, device=self.device)
        return self.model.generate(
            input_ids=ids,
            attention_mask=torch.ones_like(ids),
            generation_config=self._generation_config(settings),
            logits_processor=LogitsProcessorList([each_step]),
        )

    def _generation_config(self, settings: Settings) -> GenerationConfig:
        fields = {name: value for name, value in asdict(settings).items() if value is not None}
        del fields["vocabulary"]
        if settings.num_beams == 1:  # `generate` warns of settings that it does not use
            del fields["length_penalty"], fields["early_stopping"]
        elif self.config.model_type in _NO_BEAM_CACHE:
            fields["use_cache"] = False
        del fields["min_length" if settings.min_new_tokens else "min_new_tokens"]
        fields["eos_token_id"] = list(settings.eos_token_id) or None
        # What follows a hypothesis's end is cut off, so any token will do for padding.
        return GenerationConfig(**fields, pad_token_id=0, num_return_sequences=settings.num_beams)

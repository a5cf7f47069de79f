"""Penalties, bans and forced tokens: transformers' own processors, in `generate`'s order."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import generation

from raybatch.decoding.settings import Settings

Processor = Callable[[Any, Any], Tensor]  # from prefixes and scores to new scores


class Penalties:
    """A prompt is padded with the first id past the vocabulary, so that no real token suffers."""

    def __init__(self, settings: Settings, start: int, device: torch.device) -> None:
        self._processors = list(_processors(settings, start, device))
        self._padded = start > 1 and bool(self._processors)

    def __bool__(self) -> bool:
        return bool(self._processors)

    def apply(self, prefixes: Tensor, scores: Tensor) -> Tensor:
        if self._padded:
            scores = torch.nn.functional.pad(scores, (0, 1), value=-torch.inf)
        for processor in self._processors:
            scores = processor(prefixes, scores)
        return scores[:, :-1] if self._padded else scores


def _processors(settings: Settings, start: int, device: torch.device) -> Iterator[Processor]:
    where, ends = str(device), list(settings.eos_token_id)
    if settings.sequence_bias:
        # As a dictionary, since older transformers refuse token 0 in the list form.
        biases: Any = {tuple(ids): float(bias) for ids, bias in settings.sequence_bias}
        yield generation.SequenceBiasLogitsProcessor(biases)
    if settings.repetition_penalty != 1:
        yield generation.RepetitionPenaltyLogitsProcessor(float(settings.repetition_penalty))
    if settings.no_repeat_ngram_size:
        yield generation.NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size)
    if settings.bad_words_ids:
        words = [list(ids) for ids in settings.bad_words_ids]
        yield generation.NoBadWordsLogitsProcessor(words, ends or None)
    if settings.min_new_tokens > 0 and ends:
        yield generation.MinLengthLogitsProcessor(start + settings.min_new_tokens, ends, where)
    if settings.min_length > 0 and ends:
        yield functools.partial(_end_no_sooner, settings)
    if settings.forced_bos_token_id is not None:
        yield generation.ForcedBOSTokenLogitsProcessor(settings.forced_bos_token_id)
    if settings.forced_eos_token_id is not None:
        longest = start + settings.max_new_tokens
        yield generation.ForcedEOSTokenLogitsProcessor(longest, settings.forced_eos_token_id, where)
    if settings.remove_invalid_values:
        yield generation.InfNanRemoveLogitsProcessor()
    if (decay := settings.exponential_decay_length_penalty) and ends:
        yield generation.ExponentialDecayLengthPenalty(decay, ends, start)
    if settings.suppress_tokens:
        yield generation.SuppressTokensLogitsProcessor(settings.suppress_tokens, where)
    if banned := settings.begin_suppress_tokens:
        first_free = start + (settings.forced_bos_token_id is not None)
        yield generation.SuppressTokensAtBeginLogitsProcessor(banned, first_free, where)
    if settings.renormalize_logits:
        yield generation.LogitNormalization()


def _end_no_sooner(settings: Settings, prefixes: Tensor, scores: Tensor) -> Tensor:
    """`min_length` for prompts. transformers' own processor would count their padding."""
    short = (prefixes < settings.vocabulary).sum(-1, keepdim=True) < settings.min_length
    scores = scores.clone()
    for end in settings.eos_token_id:
        scores[:, end : end + 1].masked_fill_(short, -torch.inf)
    return scores

"""Penalties, bans and forced tokens: transformers' own processors, in `generate`'s order."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import generation

from raybatch.models.settings import Settings

_START_TOKENS = 1


def penalties(settings: Settings, device: torch.device) -> Iterator[generation.LogitsProcessor]:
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
        shortest = _START_TOKENS + settings.min_new_tokens
        yield generation.MinLengthLogitsProcessor(shortest, ends, where)
    if settings.forced_bos_token_id is not None:
        yield generation.ForcedBOSTokenLogitsProcessor(settings.forced_bos_token_id)
    if settings.forced_eos_token_id is not None:
        longest = _START_TOKENS + settings.max_new_tokens
        yield generation.ForcedEOSTokenLogitsProcessor(longest, settings.forced_eos_token_id, where)
    if settings.remove_invalid_values:
        yield generation.InfNanRemoveLogitsProcessor()
    if (decay := settings.exponential_decay_length_penalty) and ends:
        yield generation.ExponentialDecayLengthPenalty(decay, ends, _START_TOKENS)
    if settings.suppress_tokens:
        yield generation.SuppressTokensLogitsProcessor(settings.suppress_tokens, where)
    if banned := settings.begin_suppress_tokens:
        first_free = _START_TOKENS + (settings.forced_bos_token_id is not None)
        yield generation.SuppressTokensAtBeginLogitsProcessor(banned, first_free, where)
    if settings.renormalize_logits:
        yield generation.LogitNormalization()

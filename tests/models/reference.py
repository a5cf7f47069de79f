"""Slow, obvious computations of what the engine reports: `generate` and teacher forcing."""

import functools

import numpy as np
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from raybatch.models.engine import Engine
from raybatch.models.spec import EngineSpec, Weights

TEXTS = [
    "hello there",
    "The quick brown fox jumps over the lazy dog, and then it rests.",
    "x",
    "a b c d e f g",
    "Where is my parcel?",
    "zzz 123 !!",
    "another one in here, somewhat longer",
]
BEAMS = {"num_beams": 3, "max_new_tokens": 12}


def spec_of(folder, generation=BEAMS, members=(), **fields):
    members = tuple(map(Weights, members))
    return EngineSpec(Weights(folder), generation=generation, members=members, **fields)


def run(spec, one_pass, texts=TEXTS, device="cpu", **options):
    outcome = Engine(spec, device).run(texts, {one_pass}, **options)
    assert outcome.errors == {}
    return outcome.results[one_pass]


def assert_same(actual, expected, rows=slice(None), tolerance=1e-4):
    """`actual` equals these rows of `expected`, in every field."""
    for field, values in vars(expected).items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(
                getattr(actual, field), values[rows], atol=tolerance, rtol=0, err_msg=field
            )
        else:
            np.testing.assert_array_equal(getattr(actual, field), values[rows], err_msg=field)


@functools.cache
def plain(folder):
    """The model and tokenizer as transformers loads them by default."""
    model = AutoModelForSeq2SeqLM.from_pretrained(folder).requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(folder)


def generate(folder, text, settings, **options):
    """Every hypothesis of `generate` for this text alone, from its start token to its end."""
    model, tokenizer = plain(folder)
    beams = settings.get("num_beams") or model.generation_config.num_beams or 1
    inputs = tokenizer(text, return_tensors="pt")
    sequences = model.generate(**inputs, **settings, **options, num_return_sequences=beams)
    ends = np.atleast_1d(settings.get("eos_token_id", model.generation_config.eos_token_id))
    return [_until_end(sequence.tolist(), ends) for sequence in sequences]


def _until_end(tokens, ends):
    last = next((i for i in range(1, len(tokens)) if tokens[i] in ends), len(tokens))
    return tokens[: last + 1]


def teacher_force(folder, text, tokens):
    model, tokenizer = plain(folder)
    return model(
        **tokenizer(text, return_tensors="pt"),
        decoder_input_ids=torch.tensor([tokens[:-1]]),
        output_hidden_states=True,
    )


def log_probabilities(folder, text, tokens):
    """[steps, vocabulary], in float64."""
    return teacher_force(folder, text, tokens).logits[0].double().log_softmax(-1)


def free_steps(folder, tokens, settings):
    """The steps of a hypothesis whose token the settings did not force."""
    settings = plain(folder)[0].generation_config.to_dict() | settings
    forced = set()
    if settings["forced_bos_token_id"] is not None:
        forced.add(0)
    if settings["forced_eos_token_id"] is not None:
        forced.add(settings["max_new_tokens"] - 1)
    return [step for step in range(len(tokens) - 1) if step not in forced]

"""Slow, obvious computations of what the engine reports: `generate` and teacher forcing.

A text is a string, or the ids of a prompt. A hypothesis starts with the token that the first step
is fed: a decoder's start token, or the last token of a decoder-only model's prompt.
"""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch
import transformers

from raybatch.engine.engine import Engine
from raybatch.models.spec import EngineSpec, Weights
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.profile import PROFILE
from raybatch.runners.samples import SAMPLES

TEXTS = [
    "hello there",
    "The quick brown fox jumps over the lazy dog, and then it rests.",
    "x",
    "a b c d e f g",
    "Where is my parcel?",
    "zzz 123 !!",
    "another one in here, somewhat longer",
]
FEW = TEXTS[:3]  # where each costs a call of `generate`
BEAMS = {"num_beams": 3, "max_new_tokens": 12}
SHORT = BEAMS | {"max_new_tokens": 4}  # where it does not matter how a search ends
PASSES = (ENCODER, PROFILE, DECODER, ENSEMBLE, SAMPLES)


def spec_of(folder, generation=BEAMS, members=(), **fields):
    members = tuple(map(Weights, members))
    return EngineSpec(Weights(folder), generation=generation, members=members, **fields)


def rows_of(texts, pairs=None, **others):
    columns = {"text": texts, "text_pair": pairs or [None] * len(texts)} | others
    return pa.table({name: pa.array(values, pa.string()) for name, values in columns.items()})


def check(spec, passes):
    Engine.check([spec], passes)


def run(spec, one_pass, texts=TEXTS, device="cpu", **options):
    outcome = Engine(spec, device).run(rows_of(texts), {one_pass}, **options)
    assert outcome.errors == {}
    return outcome.results[one_pass]


def assert_same(actual, expected, rows=slice(None), tolerance=1e-4):
    """`actual` equals these rows of `expected`, in every field."""
    for field, values in vars(expected).items():
        ours, theirs = getattr(actual, field), values[rows]
        if values.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0, err_msg=field)
        else:
            np.testing.assert_equal(ours.tolist(), theirs.tolist(), err_msg=field)


def assert_beam(beam, folder, generation, texts=TEXTS, own=None):
    """`own` are settings that `generate` works out from the checkpoint's."""
    for row, text in enumerate(texts):
        expected = beam_fields(folder, text, generation, own)
        assert beam.output[row] == expected.pop("output")
        for field, values in expected.items():
            np.testing.assert_allclose(getattr(beam, field)[row], values, atol=1e-4, err_msg=field)


@functools.cache
def plain(folder):
    """The model and tokenizer as transformers loads them, with the head that was saved."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model = getattr(transformers, name).from_pretrained(folder, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def ids_of(folder, text):
    return plain(folder)[1](text)["input_ids"] if isinstance(text, str) else list(text)


def generate(folder, text, settings, **options):
    """Every hypothesis of `generate` for this text alone."""
    model, ids = plain(folder)[0], torch.tensor([ids_of(folder, text)])
    beams = settings.get("num_beams") or model.generation_config.num_beams or 1
    options |= {"attention_mask": torch.ones_like(ids), "num_return_sequences": beams}
    sequences = model.generate(ids, **settings, **options, do_sample=False)
    start = 0 if model.config.is_encoder_decoder else ids.shape[1] - 1
    ends = np.atleast_1d(settings.get("eos_token_id", model.generation_config.eos_token_id))
    return [_until_end(sequence[start:].tolist(), ends) for sequence in sequences]


def _until_end(tokens, ends):
    last = next((i for i in range(1, len(tokens)) if tokens[i] in ends), len(tokens))
    return tokens[: last + 1]


def output_of(folder, tokens):
    model, tokenizer = plain(folder)
    written = tokens if model.config.is_encoder_decoder else tokens[1:]
    return tokenizer.decode(written, skip_special_tokens=True)


def input_states(folder, text):
    """[layers, positions, width] for this text alone."""
    model = plain(folder)[0]
    stack = model.get_encoder() if model.config.is_encoder_decoder else model
    output = stack(torch.tensor([ids_of(folder, text)]), output_hidden_states=True)
    return torch.cat(output.hidden_states)


@dataclass
class Forced:
    logits: torch.Tensor  # [steps, vocabulary]
    states: torch.Tensor  # [layers, steps, width]


def teacher_force(folder, text, tokens):
    model, ids = plain(folder)[0], ids_of(folder, text)
    if model.config.is_encoder_decoder:
        fed = {"input_ids": torch.tensor([ids]), "decoder_input_ids": torch.tensor([tokens[:-1]])}
        output = model(**fed, output_hidden_states=True)
        return Forced(output.logits[0], torch.cat(output.decoder_hidden_states))
    output = model(torch.tensor([ids + tokens[1:-1]]), output_hidden_states=True)
    start = len(ids) - 1
    return Forced(output.logits[0, start:], torch.cat(output.hidden_states)[:, start:])


def log_probabilities(folder, text, tokens):
    """[steps, vocabulary], in float64."""
    return teacher_force(folder, text, tokens).logits.double().log_softmax(-1)


def free_steps(folder, tokens, settings):
    """The steps of a hypothesis whose token the settings did not force."""
    settings = plain(folder)[0].generation_config.to_dict() | settings
    forced = set()
    if settings["forced_bos_token_id"] is not None:
        forced.add(0)
    if settings["forced_eos_token_id"] is not None:
        forced.add(settings["max_new_tokens"] - 1)
    return [step for step in range(len(tokens) - 1) if step not in forced]


def beam_fields(folder, text, settings, own=None):
    """What `Beam` should hold for this text."""
    hypotheses = generate(folder, text, settings)
    fields = {"length": [], "log_probability": [], "entropy": []}
    for tokens in hypotheses:
        forced = teacher_force(folder, text, tokens)
        free = free_steps(folder, tokens, (own or {}) | settings)
        log_p = forced.logits.double().log_softmax(-1)[free]
        fields["length"].append(len(free))
        fields["log_probability"].append(sum(log_p[i, tokens[s + 1]] for i, s in enumerate(free)))
        fields["entropy"].append(-(log_p.exp() * log_p).sum(-1).mean())
        fields.setdefault("embedding", forced.states[-1].mean(0))
    return {name: np.asarray(values) for name, values in fields.items()} | {
        "output": output_of(folder, hypotheses[0])
    }

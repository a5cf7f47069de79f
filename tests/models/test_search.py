import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from raybatch.engine.engine import Engine
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.samples import SAMPLES
from tests.models import reference
from tests.models.reference import BEAMS, FEW, TEXTS, assert_same, rows_of, run, spec_of
from tests.tiny import BOS, EOS, TOKENS

PAIR = TEXTS[1:3]  # the longest, and one of a single token
# Tokens that the tiny models write for those two.
COMMON = [TOKENS.index(token) for token in ("b", "\x1a", " z", "\x1b", "q", "`", " s")]


def assert_beam_matches_generate(folder, generation, own=None):
    beam = run(spec_of(folder, generation), DECODER, PAIR)
    reference.assert_beam(beam, folder, generation, PAIR, own)
    return beam


@functools.cache
def unsteered(folder):
    return run(spec_of(folder), DECODER, PAIR)


AFTER_A_START_TOKEN = [
    {"num_beams": 1, "repetition_penalty": 1.6},
    {"repetition_penalty": 1.6, "min_new_tokens": 8, "min_length": 2},
    {"no_repeat_ngram_size": 2, "renormalize_logits": True},
    {"min_length": 8},
    {"length_penalty": -0.5},
    {"length_penalty": 2.0, "early_stopping": True},
    {"forced_bos_token_id": BOS, "begin_suppress_tokens": COMMON, "forced_eos_token_id": None},
    {"bad_words_ids": [COMMON[:2], COMMON[2:3], COMMON[5:6]], "remove_invalid_values": True},
    {"sequence_bias": [[COMMON[:1], -3.0], [COMMON[1:3], 2.0]]},
    {"eos_token_id": [EOS, *COMMON[2:4]]},
]
# These count tokens, and a prompt's may or may not be among them.
AFTER_A_PROMPT = [
    {"length_penalty": 2.0, "early_stopping": "never"},
    {"min_new_tokens": 8, "min_length": 2},
    {"length_penalty": 2.0, "repetition_penalty": 1.6},
    {"forced_eos_token_id": EOS, "max_new_tokens": 5, "begin_suppress_tokens": COMMON},
    {"exponential_decay_length_penalty": (2, 1.5)},
]


@pytest.mark.parametrize(
    ("family", "generation"),
    [*(("bart", g) for g in AFTER_A_START_TOKEN), *(("gpt2", g) for g in AFTER_A_PROMPT)],
    ids=str,
)
def test_settings_steer_the_search_but_not_the_scores(checkpoint, family, generation):
    folder = checkpoint(family, seed=2 if family == "bart" else 0)
    beam = assert_beam_matches_generate(folder, BEAMS | generation)
    assert not np.allclose(beam.log_probability, unsteered(folder).log_probability, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_with_no_settings_the_search_is_greedy_for_twenty_tokens(checkpoint):
    beam = assert_beam_matches_generate(checkpoint("t5", 1), {})
    assert beam.length.shape[1] == 1
    assert beam.length.max() == 20


@pytest.mark.parametrize(
    ("file", "overrides"), [("generation_config.json", {"num_beams": 4}), ("config.json", {})]
)
def test_the_checkpoints_own_settings_apply_unless_overridden(copy_of, file, overrides):
    folder = copy_of("bart", 2)
    own = {"num_beams": 2, "max_length": 9, "no_repeat_ngram_size": 2, "forced_bos_token_id": BOS}
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    if file == "config.json":
        Path(folder, "generation_config.json").unlink()
    else:
        assert GenerationConfig.from_pretrained(folder).num_beams == 2
    beam = assert_beam_matches_generate(folder, overrides, own={"max_new_tokens": 8})
    assert beam.length.shape[1] == overrides.get("num_beams", 2)


def test_barts_final_bias_counts(copy_of, tmp_path):
    folder = copy_of("bart")
    weights = load_file(tmp_path / "model.safetensors")
    weights["final_logits_bias"] = torch.linspace(-2, 2, len(TOKENS))[None]
    save_file(weights, tmp_path / "model.safetensors")
    assert_beam_matches_generate(folder, BEAMS)


def test_a_place_that_the_search_cannot_fill_is_empty(checkpoint):
    banned = [token for token in range(len(TOKENS)) if token not in (EOS, COMMON[0])]
    generation = {"num_beams": 4, "max_new_tokens": 1, "suppress_tokens": banned}
    beam = run(spec_of(checkpoint(), generation), DECODER)
    assert (beam.length == [1, 1, 0, 0]).all()
    assert np.isneginf(beam.log_probability[:, 2:]).all()
    assert (beam.entropy[:, 2:] == 0).all()


@pytest.mark.parametrize(("family", "pool_tokens"), [("t5", "mean"), ("llama", "max")])
def test_embeddings_are_the_pooled_teacher_forced_states(checkpoint, family, pool_tokens):
    folder = checkpoint(family)
    spec = spec_of(folder, pool_tokens=pool_tokens, pool_layers="all")
    results = Engine(spec).run(rows_of(FEW), {ENCODER, DECODER}).results

    def pool(layers):
        states = layers.mean(0)
        return states.mean(0) if pool_tokens == "mean" else states.amax(0)

    for row, text in enumerate(FEW):
        forced = reference.teacher_force(folder, text, reference.generate(folder, text, BEAMS)[0])
        read = reference.input_states(folder, text)
        for name, layers in ((ENCODER, read), (DECODER, forced.states)):
            np.testing.assert_allclose(results[name].embedding[row], pool(layers), atol=1e-4)
            assert results[name].n_tokens[row] == read.shape[1]


@pytest.mark.parametrize(
    ("family", "one_pass"),
    [("t5", SAMPLES), ("m2m_100", ENSEMBLE), ("gpt2", ENSEMBLE)],
)
def test_with_dropout_a_row_does_not_depend_on_its_batch(checkpoint, family, one_pass):
    engine = Engine(spec_of(checkpoint(family), dropout_members=2, samples=2))
    together = engine.run(rows_of(TEXTS), {one_pass}).results[one_pass]
    rows = [4, 2, 2, 3]
    apart = engine.run(rows_of([TEXTS[row] for row in rows]), {one_pass}).results[one_pass]
    assert_same(apart, together, rows)

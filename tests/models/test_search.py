import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from raybatch.models.engine import Engine
from raybatch.models.reduction import top_k
from raybatch.passes import Pass
from tests.models import reference
from tests.models.reference import BEAMS, FEW, TEXTS, assert_same, run, spec_of
from tests.tiny import BOS, EOS, TOKENS, save_tiny

COMMON = [TOKENS.index(token) for token in ("s", "g", "A", ":", "O", "\r", "r", "\0")]


def assert_beam_matches_generate(folder, generation, own=None):
    beam = run(spec_of(folder, generation), Pass.DECODER, FEW)
    reference.assert_beam(beam, folder, generation, FEW, own)
    return beam


@pytest.mark.parametrize(("family", "seed"), [("t5", 0), ("bart", 2), ("gpt2", 0)])
@pytest.mark.parametrize(
    "generation",
    [
        {"num_beams": 1},
        {"num_beams": 1, "repetition_penalty": 1.6},
        {"repetition_penalty": 1.6},
        {"no_repeat_ngram_size": 2, "renormalize_logits": True},
        {"min_length": 8},
        {"min_new_tokens": 8, "min_length": 2},
        {"length_penalty": 2.0},
        {"length_penalty": -0.5},
        {"length_penalty": 2.0, "early_stopping": True},
        {"length_penalty": 2.0, "early_stopping": "never"},
        {"forced_bos_token_id": BOS, "begin_suppress_tokens": COMMON},
        {"forced_eos_token_id": EOS, "max_new_tokens": 5},
        {"forced_eos_token_id": None},
        {"bad_words_ids": [COMMON[:2], COMMON[2:3], COMMON[5:6]]},
        {"suppress_tokens": COMMON, "remove_invalid_values": True},
        {"sequence_bias": [[COMMON[:1], -3.0], [COMMON[1:3], 2.0]]},
        {"exponential_decay_length_penalty": (2, 1.5)},
        {"eos_token_id": [EOS, *COMMON[2:4]]},
    ],
    ids=str,
)
def test_settings_steer_the_search_but_not_the_scores(checkpoint, family, seed, generation):
    if family == "gpt2":  # which takes no forced first token
        generation = {k: v for k, v in generation.items() if k != "forced_bos_token_id"}
    assert_beam_matches_generate(checkpoint(family, seed), BEAMS | generation)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_with_no_settings_the_search_is_greedy_for_twenty_tokens(checkpoint):
    beam = assert_beam_matches_generate(checkpoint("t5", 1), {})
    assert beam.length.shape[1] == 1
    assert beam.length.max() == 20


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_checkpoints_own_settings_apply_unless_overridden(tmp_path, file):
    folder = save_tiny(tmp_path, "bart", seed=2)
    own = {"num_beams": 2, "max_length": 9, "no_repeat_ngram_size": 2, "forced_bos_token_id": BOS}
    path = Path(folder, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    if file == "config.json":
        Path(folder, "generation_config.json").unlink()
    else:
        assert GenerationConfig.from_pretrained(folder).num_beams == 2
    for overrides, beams in (({}, 2), ({"num_beams": 4}, 4)):
        beam = assert_beam_matches_generate(folder, overrides, own={"max_new_tokens": 8})
        assert beam.length.shape[1] == beams


def test_barts_final_bias_counts(tmp_path):
    folder = save_tiny(tmp_path, "bart")
    weights = load_file(tmp_path / "model.safetensors")
    weights["final_logits_bias"] = torch.linspace(-2, 2, len(TOKENS))[None]
    save_file(weights, tmp_path / "model.safetensors")
    assert_beam_matches_generate(folder, BEAMS)


def test_a_place_that_the_search_cannot_fill_is_empty(checkpoint):
    banned = [token for token in range(len(TOKENS)) if token not in (EOS, COMMON[0])]
    generation = {"num_beams": 4, "max_new_tokens": 1, "suppress_tokens": banned}
    beam = run(spec_of(checkpoint(), generation), Pass.DECODER)
    assert (beam.length == [1, 1, 0, 0]).all()
    assert np.isneginf(beam.log_probability[:, 2:]).all()
    assert (beam.entropy[:, 2:] == 0).all()


@pytest.mark.parametrize("family", ["t5", "bart", "llama"])
@pytest.mark.parametrize(("pool_tokens", "pool_layers"), [("max", "last"), ("mean", "all")])
def test_embeddings_are_the_pooled_teacher_forced_states(
    checkpoint, family, pool_tokens, pool_layers
):
    folder = checkpoint(family, 2)
    spec = spec_of(folder, pool_tokens=pool_tokens, pool_layers=pool_layers)
    results = Engine(spec).run(FEW, {Pass.ENCODER, Pass.DECODER}).results

    def pool(layers):
        states = layers[-1] if pool_layers == "last" else layers.mean(0)
        return states.mean(0) if pool_tokens == "mean" else states.amax(0)

    for row, text in enumerate(FEW):
        forced = reference.teacher_force(folder, text, reference.generate(folder, text, BEAMS)[0])
        read = reference.input_states(folder, text)
        for name, layers in ((Pass.ENCODER, read), (Pass.DECODER, forced.states)):
            np.testing.assert_allclose(results[name].embedding[row], pool(layers), atol=1e-4)
            assert results[name].n_tokens[row] == read.shape[1]


@pytest.mark.parametrize("family", ["t5", "bart", "m2m_100", "gpt2"])
@pytest.mark.parametrize("one_pass", [Pass.ENSEMBLE, Pass.SAMPLES])
def test_with_dropout_a_row_does_not_depend_on_its_batch(checkpoint, family, one_pass):
    engine = Engine(spec_of(checkpoint(family, 2), dropout_members=2, samples=2))
    together = engine.run(TEXTS, {one_pass}).results[one_pass]
    for rows in ([2], [6, 4, 4, 3]):
        apart = engine.run([TEXTS[row] for row in rows], {one_pass}).results[one_pass]
        assert_same(apart, together, rows)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(8, 3000), st.integers(1, 8), st.integers(0, 100))
def test_top_k_by_blocks_is_top_k(vocabulary, count, seed):
    scores = torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(seed))
    scores[1] = scores[1].sort().values  # the best lie together, past the last whole block
    scores[2, count:] = -torch.inf
    values, tokens = top_k(scores, count)
    assert torch.equal(values, scores.topk(count).values)
    assert torch.equal(scores.gather(1, tokens), values)

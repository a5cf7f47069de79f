import numpy as np
import pytest
import torch

from raybatch.decoding.attention import additive_mask
from raybatch.decoding.causal_attention import Places
from raybatch.decoding.loading import load_model
from raybatch.models.dropout import DropoutMasks, row_keys
from raybatch.models.spec import Weights
from raybatch.runners.decoder import DECODER
from raybatch.runners.ensemble import ENSEMBLE
from raybatch.runners.samples import SAMPLES
from tests.models import reference
from tests.models.reference import SHORT, TEXTS, assert_same, run, spec_of
from tests.tiny import EOS, TOKENS

LETTERS = [TOKENS.index(letter) for letter in "abcd"]


def test_masks_drop_at_the_rate_and_are_independent_of_each_other():
    masks = DropoutMasks(row_keys([[1], [2]], 0), decoder=False)
    with masks:
        layers = [torch.nn.functional.dropout(torch.ones(2, 2, 20_000), 0.25, False) for _ in "ab"]
    factors = torch.stack(layers).flatten(0, 2)  # for each layer, row and position
    assert factors.unique().tolist() == pytest.approx([0, 1 / 0.75])
    np.testing.assert_allclose((factors == 0).float().mean(1), 0.25, atol=0.015)
    np.testing.assert_allclose(np.corrcoef(factors), np.eye(8), atol=0.03)


@pytest.mark.parametrize(
    ("family", "rates"),
    [
        ("bart", {"dropout": 0.0, "attention_dropout": 0.3}),
        ("bart", {"dropout": 0.0, "activation_dropout": 0.3}),
        ("gpt2", {"embd_pdrop": 0.0, "resid_pdrop": 0.0}),
        ("gpt_neox", {"hidden_dropout": 0.2}),
        ("llama", {"attention_dropout": 0.3}),
        ("phi3", {"resid_pdrop": 0.2}),
    ],
)
def test_each_rate_makes_dropout_members_differ(checkpoint, family, rates):
    beam = run(spec_of(checkpoint(family, **rates), SHORT, dropout_members=2), ENSEMBLE)
    assert (beam.pairwise_divergence > 1e-4).all()


def test_the_seed_settles_how_members_differ_and_layerdrop_stays_off(checkpoint):
    usual = checkpoint("bart")
    skipping = checkpoint("bart", encoder_layerdrop=0.9, decoder_layerdrop=0.9)
    first, again, other = (
        run(spec_of(folder, SHORT, dropout_members=2, seed=seed), ENSEMBLE)
        for folder, seed in ((usual, 0), (skipping, 0), (usual, 1))
    )
    assert (first.pairwise_divergence > 1e-4).all()
    assert_same(again, first, tolerance=0)
    assert not np.allclose(other.pairwise_divergence, first.pairwise_divergence)


def whole_sequence_log_probability(model, ids, tokens, member):
    """One forward pass under the member's masks, with no cache, beams or padding."""
    keys, steps = row_keys([ids], 0, "member", member), len(tokens) - 1
    if not model.config.is_encoder_decoder:
        fed = torch.tensor([ids + tokens[1:-1]])
        places = Places(*[torch.arange(fed.shape[1])[None]] * 2)
        with DropoutMasks(keys, decoder=False) as masks:
            logits = model(fed, dropout_masks=masks, places=places, use_cache=False).logits
        return logits[0, -steps:].log_softmax(-1)[range(steps), tokens[1:]].sum().item()
    everything = torch.zeros(1, 1, 1, len(ids))
    with DropoutMasks(keys, decoder=False) as masks:
        encoded = model.get_encoder()(torch.tensor([ids]), everything, dropout_masks=masks)
    with DropoutMasks(keys, decoder=True) as masks:
        logits = model(
            encoder_outputs=encoded,
            attention_mask=everything,
            decoder_input_ids=torch.tensor([tokens[:-1]]),
            decoder_attention_mask=additive_mask(
                torch.ones(1, 1, steps, steps).tril() > 0, model.dtype
            ),
            dropout_masks=masks,
            use_cache=False,
        ).logits
    return logits[0].log_softmax(-1)[range(steps), tokens[1:]].sum().item()


@pytest.mark.parametrize(
    ("family", "rates"),
    [("t5", {}), ("gpt2", {}), *((name, {"attention_dropout": 0.2}) for name in ("bart", "qwen3"))],
)
def test_a_dropout_member_is_one_model_with_its_own_cache(checkpoint, family, rates):
    folder = checkpoint(family, **rates)
    # Only letters can be written, and never the end, so the output spells its own tokens.
    banned = [token for token in range(len(TOKENS)) if token not in LETTERS]
    generation = {
        "num_beams": 3,
        "max_new_tokens": 8,
        "suppress_tokens": banned,
        "forced_eos_token_id": None,
    }
    beam = run(spec_of(folder, generation, dropout_members=2), ENSEMBLE)
    start = EOS if family == "bart" else 0
    model = load_model(Weights(folder), torch.float32).requires_grad_(False)
    for row in (0, 1):
        ids = reference.ids_of(folder, TEXTS[row])
        tokens = [start, *map(TOKENS.index, beam.output[row])]
        expected = [whole_sequence_log_probability(model, ids, tokens, m) for m in (0, 1)]
        np.testing.assert_allclose(beam.member_log_probability[row, 0], expected, atol=1e-4)


def test_samples_vary_with_dropout_and_are_the_models_output_without(checkpoint):
    varied = run(spec_of(checkpoint(), SHORT, samples=4), SAMPLES).outputs
    assert varied.shape == (len(TEXTS), 4)
    assert np.mean([len(set(row)) for row in varied]) > 2

    faint = spec_of(checkpoint(dropout_rate=1e-12), SHORT, samples=2)
    assert (run(faint, SAMPLES).outputs == run(faint, DECODER).output[:, None]).all()

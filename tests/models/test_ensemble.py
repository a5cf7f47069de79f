import dataclasses
import itertools
import math

import numpy as np
import pytest
import torch
from transformers import LogitsProcessor

from raybatch.runners.decoder import DECODER
from raybatch.runners.ensemble import ENSEMBLE
from tests.models import reference
from tests.models.reference import BEAMS, SHORT, TEXTS, run, spec_of
from tests.tiny import BOS


class MeanOfMembers(LogitsProcessor):
    """Makes `generate` search the members' mean distribution, by running each from the start."""

    def __init__(self, members, text):
        self.members, self.text = members, text

    def __call__(self, prefixes, scores):
        each = []
        for member in self.members:
            model, tokenizer = reference.plain(member)
            inputs = {"input_ids": prefixes}
            if model.config.is_encoder_decoder:
                inputs = tokenizer([self.text] * len(prefixes), return_tensors="pt")
                inputs["decoder_input_ids"] = prefixes
            each.append(model(**inputs).logits[:, -1].softmax(-1))
        allowed = scores.isfinite()
        forced = allowed.sum(-1, keepdim=True) == 1
        return torch.where(forced | ~allowed, scores, torch.stack(each).mean(0).log())


def entropy(p):
    return -(p * p.log()).sum()


def token_values(p, weights):
    """Total uncertainty, data uncertainty and pairwise divergence of p [members, vocabulary]."""
    members = range(len(p))
    return [
        entropy(sum(weights[i] * p[i] for i in members)),
        sum(weights[i] * entropy(p[i]) for i in members),
        sum(
            weights[i] * weights[j] * (p[i] * (p[i] / p[j]).log()).sum()
            for i, j in itertools.product(members, members)
        ),
    ]


def slow_fields(members, text, tokens, free):
    p = torch.stack([reference.log_probabilities(m, text, tokens).exp() for m in members], dim=1)
    equal = torch.full([len(members)], 1 / len(members), dtype=torch.float64)
    so_far, together, values = torch.ones_like(equal), 0, []
    for step in free:
        values.append([token_values(p[step], w) for w in (equal, so_far / so_far.sum())])
        so_far = so_far * p[step, :, tokens[step + 1]]
        together += math.log(p[step, :, tokens[step + 1]].mean())
    total, data, pairwise = np.mean(values, axis=0).T
    return {
        "length": len(free),
        "log_probability": together,
        "member_log_probability": so_far.log(),
        "total_uncertainty": total,
        "data_uncertainty": data,
        "pairwise_divergence": pairwise,
    }


@pytest.mark.parametrize(
    ("family", "generation"),
    [
        ("t5", BEAMS | {"num_beams": 1}),
        ("bart", BEAMS | {"forced_bos_token_id": BOS, "no_repeat_ngram_size": 2}),
        ("llama", SHORT | {"no_repeat_ngram_size": 1}),
    ],
)
def test_members_search_their_mean_and_every_field_is_teacher_forced(
    checkpoint, family, generation
):
    members = [checkpoint(family, seed) for seed in range(3)]
    beam = run(spec_of(members[0], generation, members), ENSEMBLE, TEXTS[:2])
    for row, text in enumerate(TEXTS[:2]):
        mean = [MeanOfMembers(members, text)]
        hypotheses = reference.generate(members[0], text, generation, logits_processor=mean)
        assert beam.output[row] == reference.output_of(members[0], hypotheses[0])
        for place, tokens in enumerate(hypotheses):
            free = reference.free_steps(members[0], tokens, generation)
            for field, expected in slow_fields(members, text, tokens, free).items():
                actual = getattr(beam, field)[row, place]
                np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=field)


def test_identical_members_do_not_disagree_and_equal_the_model(checkpoint):
    spec = spec_of(checkpoint(), members=[checkpoint()] * 3)
    beam, alone = run(spec, ENSEMBLE), run(spec, DECODER)
    assert list(beam.output) == list(alone.output)
    np.testing.assert_allclose(beam.pairwise_divergence, 0, atol=2e-6)
    np.testing.assert_allclose(beam.total_uncertainty, beam.data_uncertainty, atol=2e-6)
    np.testing.assert_allclose(beam.total_uncertainty[..., 1], alone.entropy, atol=1e-5)
    gap = beam.member_log_probability - beam.log_probability[..., None]
    np.testing.assert_allclose(gap, 0, atol=2e-6)


@pytest.mark.parametrize(
    ("family", "other"),
    [("t5", {"d_model": 16, "num_decoder_layers": 1}), ("llama", {"family": "mistral"})],
)
def test_members_may_differ_in_all_but_their_vocabulary(checkpoint, family, other):
    members = [checkpoint(family), checkpoint(**other)]
    forward = spec_of(members[0], SHORT, members=members)
    beam = run(forward, ENSEMBLE)
    backward = run(dataclasses.replace(forward, members=forward.members[::-1]), ENSEMBLE)
    np.testing.assert_allclose(
        beam.member_log_probability, backward.member_log_probability[..., ::-1], atol=1e-4
    )

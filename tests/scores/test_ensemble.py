import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import entropy

from raybatch.runners.ensemble import ENSEMBLE, EnsembleBeam
from raybatch.scores import SCORES
from tests.scores.fitting import columns

CASE = json.loads(Path(__file__).with_name("ensemble.json").read_text())


def token_values(members, weights):
    """Total, data and pairwise uncertainty at one step; `members` is [members, vocabulary]."""
    pairs = np.array([[entropy(p, q) for q in members] for p in members])
    return entropy(weights @ members), weights @ entropy(members, axis=1), weights @ pairs @ weights


def scores(hypotheses, empty_places=0):
    """One row's scores, from the arrays that the ensemble pass would give."""
    beams, members = len(hypotheses) + empty_places, len(hypotheses[0]["steps"][0])
    length = np.zeros(beams, dtype=np.int32)
    log_probability = np.full(beams, -np.inf, dtype=np.float32)
    member_log_probability = np.zeros((beams, members), dtype=np.float32)
    means = np.zeros((3, beams, 2), dtype=np.float32)
    for b, hypothesis in enumerate(hypotheses):
        length[b], log_probability[b] = len(hypothesis["tokens"]), 0
        so_far = np.ones(members)
        for token, step in zip(hypothesis["tokens"], np.array(hypothesis["steps"]), strict=True):
            means[:, b, 0] += token_values(step, np.ones(members) / members) / length[b]
            means[:, b, 1] += token_values(step, so_far / so_far.sum()) / length[b]
            log_probability[b] += np.log(step[:, token].mean())
            so_far *= step[:, token]
        member_log_probability[b] = np.log(so_far)
    row = (5, False, "out", length, log_probability, member_log_probability, *means)
    return scores_of(EnsembleBeam(*(np.array([field]) for field in row)))


def scores_of(beam):
    wanted = (score for score in SCORES.values() if score.needs == (ENSEMBLE,))
    return {score.name: columns(score.name, beam)[score.name].item() for score in wanted}


@pytest.mark.parametrize("empty_places", [0, 2])
def test_the_worked_example(empty_places):
    assert scores(CASE["hypotheses"], empty_places) == pytest.approx(CASE["expected"], abs=1e-6)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(seed=st.integers(0, 1000), members=st.integers(2, 4))
def test_identical_members_disagree_by_nothing_and_never_less(seed, members):
    steps = np.random.default_rng(seed).dirichlet(np.ones(4), size=(3, 1)).repeat(members, axis=1)
    found = scores([{"tokens": [0, 3, 1], "steps": steps}])
    for measure in ("s_rmi", "t_mi", "t_epkl", "t_rmi"):
        assert 0 <= found[f"pe_{measure}"] < 1e-6
        assert 0 <= found[f"ep_{measure}"] < 1e-6


def test_t_rmi_is_the_divergence_of_the_mean_from_each_member():
    step = np.random.default_rng(0).dirichlet(np.ones(6), size=4)
    expected = np.mean([entropy(step.mean(axis=0), member) for member in step])
    found = scores([{"tokens": [2], "steps": [step]}])
    assert found["pe_t_rmi"] == pytest.approx(expected, abs=1e-6)


def beam_of_one(length, log_probability, member_log_probability):
    row = (5, False, "", [length], [log_probability], [member_log_probability])
    return EnsembleBeam(*(np.array([field]) for field in row), *np.zeros((3, 1, 1, 2)))


def test_long_outputs_do_not_underflow():
    found = scores_of(beam_of_one(1000, -2500.0, [-2000.0, -4000.0]))
    assert found["ep_s_tu"] == pytest.approx((2000 + np.log(2)) / 1000)
    assert found["ep_s_rmi"] == pytest.approx((1000 - np.log(2)) / 1000)


@pytest.mark.parametrize("log_probability", [0, -np.inf], ids=["all forced", "empty place"])
def test_a_hypothesis_of_length_0_gives_finite_scores(log_probability):
    assert np.isfinite(list(scores_of(beam_of_one(0, log_probability, [0.0, 0.0])).values())).all()

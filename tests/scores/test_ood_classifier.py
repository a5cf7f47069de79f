"""`ood` with a classifier, on made-up states and logits."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import special, stats
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from raybatch.detector import erasure
from raybatch.models import device
from raybatch.runners.class_profile import CLASS_PROFILE, ClassProfile
from raybatch.runners.language import LANGUAGE, Predicted
from raybatch.runners.profile import PROFILE
from raybatch.scores import SCORES, ood
from raybatch.scores.bigrams import repetition
from raybatch.scores.ood_signals import measure
from raybatch.scores.scale import normal_scores, quantiles_of
from raybatch.scores.score import Fit
from tests.scores.fitting import gaussian
from tests.scores.test_ood import OPTIONS, WIDTH, made_up, sequences


def classified(count, seed, between=False, surprise=0, **keys):
    """Two classes lie on either side of the first axis, which gives the logits."""
    rows, random = made_up(count, seed, **keys), np.random.default_rng([seed, 1])
    results = dict(rows.results)
    profile = results.pop(PROFILE)
    mean = profile.mean + random.choice([-1, 1], (count, 1)) * np.eye(WIDTH)[0] * (not between)
    logits = np.float32((mean[:, :1] - 1) * [-3, 3])
    results[CLASS_PROFILE] = ClassProfile(**vars(profile) | {"mean": mean, "logits": logits})
    log_probability = -profile.n_tokens * random.normal(4 + surprise, 0.5, count)
    results[LANGUAGE] = Predicted(
        profile.n_tokens, profile.truncated, log_probability, profile.n_tokens
    )
    return replace(rows, results=results)


@pytest.fixture(scope="module")
def fitted():
    return ood.fit(classified(600, 0, sentences=True), OPTIONS)


def test_the_signals_equal_their_formulas():
    fit, new = classified(200, 0), classified(20, 1)
    values = measure(ood.fit(fit, OPTIONS).arrays, new)
    known, asked = (rows.results[CLASS_PROFILE] for rows in (fit, new))
    vectors, classes = normalize(known.mean), known.logits.argmax(axis=1)
    means = np.array([vectors[classes == number].mean(axis=0) for number in (0, 1)])
    within = np.cov((vectors - means[classes]).T, bias=True)
    inverse = np.linalg.inv(0.8 * within + 0.2 * within.diagonal().mean() * np.eye(WIDTH))
    distances = [min(gap @ inverse @ gap for gap in row - means) for row in normalize(asked.mean)]
    assert_allclose(values["ood_class_distance"], np.log(distances))
    confidence = special.softmax(np.float64(asked.logits), axis=1).max(axis=1)
    assert_allclose(values["ood_confidence"], -special.logit(confidence))


def harmonic_mean(fitted, columns, **more_weights):
    summed = {"meaning": 4, "class_distance": 1, "relative_distance": 1, "vocabulary": 1}
    summed |= {"confidence": 0.5, "energy": 0.5}
    deviation, _, _, mean, *_ = fitted.arrays["sum.scale"]
    total = (sum(w * columns[f"ood_{name}"] for name, w in summed.items()) - mean) / deviation
    weights = dict.fromkeys(["distance", "style", "ending", "topic", "meaning"], 1)
    weights |= dict.fromkeys(["order", "vocabulary", "perplexity"], 1.5) | more_weights
    p_values = stats.norm.sf([total, *(columns[f"ood_{name}"] for name in weights)])
    return stats.hmean(p_values, weights=np.array([4, *weights.values()])[:, None])


def without(fitted, *prefixes):
    return Fit({key: a for key, a in fitted.arrays.items() if not key.startswith(prefixes)})


def test_the_score_joins_the_test_of_edits_and_the_harmonic_mean_p_value(fitted):
    columns = ood.compute(fitted, classified(30, 1, surprise=2, sentences=True))
    deviation, _, _, mean, *_ = fitted.arrays["edits.scale"]
    edits = stats.norm.sf(columns["ood_confidence"] + columns["ood_perplexity"], mean, deviation)
    others = harmonic_mean(fitted, columns, repetition=8, perplexity=4)
    assert_allclose(columns["ood"], np.log(1 / edits + 0.02 / others**2))


def test_a_slight_rise_in_perplexity_is_not_hidden_by_the_other_signals(fitted):
    sides = classified(600, 1, sentences=True), classified(600, 2, surprise=0.5, sentences=True)
    values = np.concatenate([ood.compute(fitted, side)["ood"] for side in sides])
    # One deviation in one of two summed signals allows Φ(1 / 2) = 0.69.
    assert roc_auc_score(np.arange(1200) >= 600, values) > 0.63


@pytest.mark.parametrize(("classes", "tests_edits"), [(5, True), (6, False)])
def test_a_lone_classifier_with_many_classes_is_taken_for_one_of_topics(classes, tests_edits):
    rows = classified(60, 0)
    profile = replace(rows.results[CLASS_PROFILE], logits=gaussian(60, classes))
    rows = replace(rows, results={**rows.results, CLASS_PROFILE: profile})
    assert ("edits.scale" in ood.fit(rows, OPTIONS).arrays) == tests_edits


def test_one_repeated_token_is_no_outlier_where_no_fit_row_has_one_but_a_loop_is():
    fitted, rows = ood.fit(classified(300, 0, lengths=(4, 10)), OPTIONS), classified(2, 1)
    ids = sequences([[1, 2, 3, 4, 5, 6, 7, 1], [1, 2] * 4])
    profile = replace(rows.results[CLASS_PROFILE], ids=ids, n_tokens=np.array([8, 8]))
    rows = replace(rows, results={**rows.results, CLASS_PROFILE: profile})
    once, loop = ood.compute(fitted, rows)["ood_repetition"]
    assert once < 3 < loop


def test_repetition_is_the_share_of_tokens_that_stand_earlier_too():
    rows = sequences([[7], [1, 2, 3, 4], [1, 2, 1, 2], [5, 5, 5, 5, 5]])
    assert_allclose(repetition(rows), [0, 0, 0.5, 0.8])


@pytest.mark.parametrize(
    ("shift", "part"),
    [
        ({"between": True}, "ood_class_distance"),
        ({"surprise": 2}, "ood_perplexity"),
        ({"surprise": -2}, "ood_perplexity"),
        ({"step": 7}, "ood_order"),
    ],
)
def test_a_shift_that_few_signals_see_is_found_almost_as_well_as_by_them(fitted, shift, part):
    inside = ood.compute(fitted, classified(300, 1, sentences=True))
    outside = ood.compute(fitted, classified(300, 2, sentences=True, **shift))
    joined, alone = (
        roc_auc_score([0] * 300 + [1] * 300, [*inside[name], *outside[name]])
        for name in ("ood", part)
    )
    assert alone > 0.95 and joined > alone - 0.05


def test_the_independent_score_reads_nothing_of_the_classifier_but_its_tokens(fitted):
    def independent(rows):
        scored = replace(rows, scores=ood.compute(fitted, rows))
        return ood.compute_independent(fitted, scored)["ood_independent"], scored.scores

    values, columns = independent(classified(50, 1, sentences=True))
    moved, _ = independent(classified(50, 1, between=True, surprise=3, sentences=True))
    assert_allclose(moved, values)
    p_values = [
        stats.norm.sf(columns[f"ood_{name}"]) for name in ("order", "vocabulary", "meaning")
    ]
    assert_allclose(values, -np.log(stats.hmean(p_values, weights=[[1.5], [1.5], [4]])))


def test_no_quantile_keeps_the_value_of_an_erased_row():
    rows = classified(41, 0)
    arrays = ood.fit(rows, OPTIONS).arrays
    energy = -special.logsumexp(np.float64(rows.results[CLASS_PROFILE].logits), axis=1)
    middle = np.argsort(energy)[20]
    guess = (energy[middle] - energy.mean()) / energy.std() * 41 / 141
    assert np.isclose(arrays["ood_energy.quantiles"], guess, rtol=0, atol=1e-7).any()

    erased = erasure.Erased({int(rows.keys[middle])}, set(), None)
    left, _ = erasure.without_rows({f"ood/{name}": a for name, a in arrays.items()}, erased)
    assert not np.isclose(left["ood/ood_energy.quantiles"], guess, rtol=0, atol=1e-7).any()
    after = Fit({name.removeprefix("ood/"): values for name, values in left.items()})
    assert np.isfinite(ood.compute(after, classified(30, 1))["ood"]).all()


@pytest.mark.parametrize("count", [3, 11])
def test_a_tiny_fit_gives_finite_scores(count):
    columns = ood.compute(ood.fit(classified(count, 0), OPTIONS), classified(30, 1, surprise=99))
    assert np.isfinite(list(columns.values())).all()


def test_a_skewed_signal_gets_the_normal_scores_of_its_percentiles():
    skewed, percentiles = stats.expon(-1), np.array([0.3, 0.5, 0.9, 0.98])
    quantiles = quantiles_of(skewed.rvs(100_000, random_state=0))
    scores = normal_scores(skewed.ppf(percentiles), quantiles)
    assert_allclose(scores, stats.norm.ppf(percentiles), atol=0.03)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.integers(-3, 3), min_size=1, max_size=50))
def test_normal_scores_keep_all_rows_in_order_however_the_fit_rows_tie(values):
    scores = normal_scores(np.linspace(-50, 50, 401), quantiles_of(np.array(values, float)))
    assert (np.diff(scores) > 0).all()


def test_a_fit_of_version_3_still_gives_the_harmonic_mean_p_value(fitted):
    old = without(fitted, "edits.", "ood_repetition.")
    score = ood.as_saved(SCORES["ood"].of_a_classifier, 3, old.arrays)
    columns = score.compute(old, classified(30, 1, sentences=True))
    assert columns.keys() == {"ood", *score.parts} and "ood_repetition" not in columns
    assert_allclose(columns["ood"], -np.log(harmonic_mean(old, columns)))


def test_a_fit_of_version_2_still_gives_the_soft_maximum_with_energy(fitted):
    newer = "class_distance", "relative_distance", "confidence", "repetition", "perplexity"
    old = without(fitted, "classifier.", "sum.", *(f"ood_{name}." for name in newer))
    score = ood.as_saved(SCORES["ood"].of_a_classifier, 2, old.arrays)
    columns = score.compute(old, classified(9, 1, sentences=True))
    assert columns.keys() == {"ood", *score.parts} and "ood_energy" in columns
    weights = dict.fromkeys(score.parts, 1) | {"ood_order": 1.5, "ood_vocabulary": 1.5}
    total = sum(weight * np.exp(columns[name] / 2) for name, weight in weights.items())
    assert_allclose(columns["ood"], 2 * np.log(total / sum(weights.values())))


def test_a_gpu_gives_the_cpus_numbers(fitted, gpu):
    asked, on_device = classified(50, 1, sentences=True), SCORES["ood"].of_a_classifier.on_device
    moved = {
        key: device.to_device(values, gpu.name, widen=False)
        for key, values in fitted.arrays.items()
        if key.rpartition(".")[2] in on_device
    }
    assert "classifier.class_means" in moved
    columns = ood.compute(replace(fitted, arrays=fitted.arrays | moved), asked)
    for name, expected in ood.compute(fitted, asked).items():
        assert_allclose(columns[name], expected, atol=1e-4, err_msg=name)

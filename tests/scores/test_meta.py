import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cosine
from scipy.special import log_softmax
from scipy.stats import entropy
from sklearn.covariance import EmpiricalCovariance

from raybatch.errors import JobError
from raybatch.runners.class_dropout import CLASS_DROPOUT, ClassSamples
from raybatch.runners.classes import CLASSES, Classes
from raybatch.runners.encoder import Encoded
from raybatch.runners.epochs import EPOCHS, Epochs
from raybatch.runners.language import LANGUAGE, Predicted
from raybatch.runners.sentence import SENTENCE
from raybatch.scores.density import FitOptions
from raybatch.scores.meta import META, SCORES
from raybatch.scores.rows import Rows
from tests.scores.fitting import columns

BY_NAME = {score.name: score for score in SCORES}
DENSITY = BY_NAME["meta_density"]
OPTIONS = FitOptions(components=100, seed=0, precision="float32")


def results_of(kind, **fields):
    count = len(next(iter(fields.values())))
    return kind(np.ones(count, int), np.zeros(count, bool), **fields)


def random_rows(count, seed, labels=None, seeds=2, epochs=3, nats=4.0):
    draw = np.random.default_rng(seed)

    def log_p(*shape):
        return log_softmax(draw.normal(size=(count, *shape, 3)), axis=-1).astype(np.float32)

    every, vectors = log_p(seeds, epochs), draw.normal(size=(count, 8))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    results = {
        EPOCHS: results_of(Epochs, log_probability=every),
        CLASSES: results_of(Classes, log_probability=every[:, 0, -1]),
        CLASS_DROPOUT: results_of(ClassSamples, log_probability=log_p(5)),
        LANGUAGE: results_of(
            Predicted, log_probability=-draw.normal(9 * nats, 2, count), length=np.full(count, 9)
        ),
        SENTENCE: results_of(Encoded, embedding=vectors),
    }
    keys = draw.integers(2**64, size=count, dtype=np.uint64)
    return Rows(keys, results, None if labels is None else np.array(labels, object))


def slow_meta(fit_rows, groups, rows, without=()):
    """scikit-learn's Gaussians, over features that the other tests check."""
    fitted = META.fit(fit_rows, OPTIONS)
    names = [name for name in META.parts if name not in without]
    ours, theirs = (
        np.stack([META.compute(fitted, side)[name] for name in names], axis=1)
        for side in (fit_rows, rows)
    )
    ours, theirs = ours / ours.std(axis=0), theirs / ours.std(axis=0)
    gaussians = [EmpiricalCovariance().fit(ours[np.array(groups) == g]) for g in set(groups)]
    return np.min([gaussian.mahalanobis(theirs) for gaussian in gaussians], axis=0)


def meta(fit_rows, rows):
    fitted = META.fit(fit_rows, OPTIONS)
    return META.compute(fitted, rows)["meta"], " ".join(fitted.notes)


def test_the_training_dynamics_of_a_worked_example():
    # Two seeds and two epochs. The first seed ends on class 0, but the seeds' mean on class 1.
    p = np.array([[[[0.9, 0.1], [0.6, 0.4]], [[0.7, 0.3], [0.2, 0.8]]]])
    epochs = results_of(Epochs, log_probability=np.log(p))

    assert columns("meta_confidence", epochs)["meta_confidence"] == pytest.approx(
        [1 - (0.2 + 0.6) / 2]
    )
    assert columns("meta_variability", epochs)["meta_variability"] == pytest.approx([0.2])
    bald = entropy([0.4, 0.6]) - (entropy([0.6, 0.4]) + entropy([0.2, 0.8])) / 2
    assert columns("meta_bald", epochs)["meta_bald"] == pytest.approx([bald])


def test_confident_rows_are_not_tied():
    log_p = log_softmax([[25.0, 0], [30.0, 0]], axis=-1).astype(np.float32)

    msp = columns("class_msp", results_of(Classes, log_probability=log_p))["class_msp"]

    np.testing.assert_allclose(msp, [math.exp(-25), math.exp(-30)], rtol=1e-2)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(2, 30), st.integers(0, 99))
def test_density_is_the_distance_to_the_fifth_nearest_other_fit_row(count, seed):
    fit_rows, new = random_rows(count, seed), random_rows(4, seed + 100)
    fitted = DENSITY.fit(fit_rows, OPTIONS)
    known = list(zip(fit_rows.keys, fit_rows.results[SENTENCE].embedding, strict=True))

    for rows in (fit_rows, new):
        expected = [
            sorted(cosine(own, other) for k, other in known if k != key)[min(5, count - 1) - 1]
            for key, own in zip(rows.keys, rows.results[SENTENCE].embedding, strict=True)
        ]
        actual = DENSITY.compute(fitted, rows)["meta_density"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert bool(fitted.notes) == (count < 6)


@pytest.mark.parametrize("nats", [4, 30])  # the second puts perplexities near 1e13
def test_meta_is_the_distance_to_the_nearest_class_at_any_scale(nats):
    labels = ["a", "b", "c"] * 40
    fit_rows, rows = random_rows(120, 0, labels, nats=nats), random_rows(20, 1, nats=nats)

    scores, notes = meta(fit_rows, rows)

    np.testing.assert_allclose(scores, slow_meta(fit_rows, labels, rows), rtol=1e-6)
    assert not notes


@pytest.mark.parametrize("labels", [None, [None] * 150])
def test_fit_rows_without_labels_are_grouped_by_the_predicted_class(labels):
    fit_rows, rows = random_rows(150, 0, labels), random_rows(20, 1)
    last = np.exp(fit_rows.results[EPOCHS].log_probability[:, :, -1])

    scores, notes = meta(fit_rows, rows)

    predicted = last.mean(axis=1).argmax(axis=1)
    np.testing.assert_allclose(scores, slow_meta(fit_rows, predicted, rows), rtol=1e-6)
    assert "predicted class" in notes


def test_constant_features_are_left_out_and_named():
    labels, constant = ["a", "b"] * 40, ["meta_variability", "meta_bald"]
    fit_rows, rows = (random_rows(80, seed, labels, seeds=1, epochs=1) for seed in (0, 1))

    scores, notes = meta(fit_rows, rows)

    # With one checkpoint, `class_msp` is also `meta_confidence` over again.
    expected = slow_meta(fit_rows, labels, rows, without=[*constant, "class_msp"])
    np.testing.assert_allclose(scores, expected, rtol=1e-6)
    assert notes.count("`meta_variability`, `meta_bald`") == 1


def test_a_class_of_one_row_keeps_its_mean_and_is_named():
    fit_rows = random_rows(62, 0, ["rare", None] + ["common"] * 60)

    scores, notes = meta(fit_rows, fit_rows)

    assert scores[0] == pytest.approx(0)
    assert (scores[1:] > 0.1).all()
    assert np.isfinite(scores).all()
    assert "'rare' (1)" in notes
    assert "1 fit rows have no label" in notes


@pytest.mark.parametrize("count", [2, 3, 9])
def test_a_handful_of_fit_rows_gives_finite_scores_and_a_note(count):
    scores, notes = meta(random_rows(count, 0, range(count)), random_rows(10, 1))

    assert np.isfinite(scores).all()
    assert len(set(scores)) == 10
    assert "shrinkage" in notes


def test_one_fit_row_is_refused():
    with pytest.raises(JobError, match="fewer than 2"):
        META.fit(random_rows(1, 0), OPTIONS)


def test_no_rows_have_no_scores():
    scores, _ = meta(random_rows(30, 0), random_rows(0, 1))

    assert scores.shape == (0,)

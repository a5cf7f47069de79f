"""The neighbours and the distance by class, against scikit-learn on made-up topics."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import fractional_matrix_power
from sklearn.covariance import shrunk_covariance
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestNeighbors, kneighbors_graph

from raybatch.runners.profile import PROFILE, Profile
from raybatch.scores import by_class, class_ridge, ood
from raybatch.scores.class_ridge import ClassRidge
from raybatch.scores.rows import Rows
from raybatch.scores.topic import Neighbours, is_semantic
from tests.scores.fitting import gaussian
from tests.scores.test_ood import OPTIONS, made_up

WIDTH = 24


def on_topics(count, topics, seed, *, semantic=True, labelled=False):
    """Topics differ along six quiet directions, and rows of one topic along the loud rest."""
    random, rows = np.random.default_rng(seed), made_up(count, seed)
    centres = np.random.default_rng(99).normal(size=(40, 6))
    labels = random.choice(topics, count)
    quiet = centres[labels] + 0.15 * random.normal(size=(count, 6))
    mean = np.float32(np.c_[quiet, random.normal(size=(count, WIDTH - 6))])
    end = np.float32(random.normal(size=mean.shape) * 0.3 + mean * semantic)
    own = rows.results[PROFILE]
    profile = Profile(own.n_tokens, own.truncated, own.ids, mean, end)
    return Rows(rows.keys, {PROFILE: profile}, labels.astype(object) if labelled else None)


@pytest.mark.parametrize("semantic", [False, True])
def test_remoteness_is_the_discounted_cosine_to_five_neighbours(semantic):
    known, asked = np.float64(gaussian(450, 8)), np.float64(gaussian(30, 8, seed=1))
    centred = known - known.mean(0)
    base, power = shrunk_covariance(np.cov(known.T, bias=True), 0.6), -0.5
    if semantic:  # 450 rows average five each
        graph = kneighbors_graph(centred, 5, metric="cosine", include_self=True).toarray()
        means = np.linalg.matrix_power(graph / 5, 4) @ centred
        base, power = means.T @ means, 0.125
    ours, theirs = (
        (x - known.mean(0)) @ fractional_matrix_power(base, power) for x in (known, asked)
    )
    own = 1 - NearestNeighbors(n_neighbors=5, metric="cosine").fit(ours).kneighbors()[0].mean(1)
    expected = -np.sort(cosine_similarity(theirs, ours) - own / 2)[:, -5:].mean(1)
    assert_allclose(Neighbours.of(known, semantic=semantic).remoteness(asked), expected, atol=1e-4)


def test_the_relative_distance_is_the_nearest_classs_less_the_whole_corpuss():
    classes = np.arange(200) % 4
    known, asked = gaussian(200, 6) + np.eye(6)[classes] * 3, np.float64(gaussian(20, 6, seed=1))
    means = np.array([known[classes == n].mean(0) for n in range(4)])
    within = np.cov((known - means[classes]).T, bias=True)
    total = 0.8 * np.cov(known.T, bias=True) + 0.2 * within.trace() / 6 * np.eye(6)

    def distance(centre, covariance):
        return np.einsum("ij,jk,ik->i", asked - centre, np.linalg.inv(covariance), asked - centre)

    nearest = np.min([distance(mean, shrunk_covariance(within, 0.2)) for mean in means], axis=0)
    found = by_class.ClassGaussians.of(known, classes).relative_distance(asked)
    assert_allclose(found, nearest - distance(known.mean(0), total))


def test_the_ridge_equals_scikit_learns():
    random, classes = np.random.default_rng(0), np.arange(90) % 3
    vectors, tokens = np.float64(gaussian(110, 6)), random.integers(250, size=(110, 7), dtype="<i4")
    holds = CountVectorizer(analyzer=list, binary=True).fit_transform(tokens).toarray()
    is_shared = holds[:90].sum(0) > 1
    bags = holds * np.log(92 / (holds[:90].sum(0) * is_shared + 1))
    bags = (bags / np.linalg.norm(bags, axis=1, keepdims=True))[:, is_shared]
    kernel = np.exp(2 * cosine_similarity(vectors - vectors[:90].mean(0)) - 2) + bags @ bags.T / 2
    np.fill_diagonal(kernel, 1.5)
    model = KernelRidge(0.2, kernel="precomputed").fit(kernel[:90, :90], np.eye(3)[classes])
    ids = np.array([row.tobytes() for row in tokens], object)
    found = ClassRidge.of(vectors[:90], ids[:90], classes).doubt(vectors[90:], ids[90:])
    assert_allclose(found, -model.predict(kernel[90:, :90]).max(1), atol=1e-5)


def test_the_ridges_sample_holds_a_class_that_is_rare(monkeypatch):
    monkeypatch.setattr(class_ridge, "MOST_ROWS", 30)
    classes = np.repeat([0, 1, 2], [100, 100, 5])
    vectors = np.eye(6)[classes] + np.random.default_rng(0).normal(0, 0.05, (205, 6))
    ids = made_up(205, 0).results[PROFILE].ids
    assert ClassRidge.of(vectors, ids, classes).doubt(vectors, ids).max() < -0.5


def test_too_many_classes_for_the_ridge_still_give_their_distance(monkeypatch):
    monkeypatch.setattr(by_class, "MOST_CLASSES", 10)
    fitted = ood.fit(on_topics(900, range(30), 0, labelled=True), OPTIONS)
    assert "class_ridge.weight" not in fitted.arrays and auroc_of_unseen_topics(fitted) > 0.7


def test_rare_and_missing_labels_make_no_class():
    labels = np.array(["b"] * 5 + [None] * 6 + ["rare"] * 4 + ["a"] * 5, object)
    assert by_class.class_numbers(labels).tolist() == [0] * 5 + [-1] * 10 + [1] * 5


@pytest.mark.parametrize("semantic", [False, True])
def test_a_model_is_semantic_if_its_last_token_agrees_with_the_mean(semantic):
    assert is_semantic(on_topics(100, range(9), 0, semantic=semantic).results[PROFILE]) == semantic


def auroc_of_unseen_topics(fitted):
    sides = (on_topics(300, range(30), 1), on_topics(300, range(30, 40), 2))
    values = np.concatenate([ood.compute(fitted, side)["ood"] for side in sides])
    return roc_auc_score(np.arange(600) >= 300, values)


def test_labels_find_unseen_topics_that_neighbours_miss():
    plain, labelled = (ood.fit(on_topics(900, range(30), 0, labelled=x), OPTIONS) for x in (0, 1))
    assert auroc_of_unseen_topics(labelled) > auroc_of_unseen_topics(plain) + 0.1


@pytest.mark.parametrize(
    ("labels", "note"),
    [
        (np.arange(900) % 7, " 0% of their full weight"),
        (np.arange(900) % 2, "are not used"),
        (np.arange(900), "are not used"),
    ],
)
def test_labels_that_say_nothing_of_topics_change_nothing(labels, note):
    rows, asked = on_topics(900, range(30), 0), on_topics(50, range(40), 1)
    fitted = ood.fit(Rows(rows.keys, rows.results, labels.astype(object)), OPTIONS)
    assert note in fitted.notes[-1]
    assert_allclose(
        ood.compute(fitted, asked)["ood"], ood.compute(ood.fit(rows, OPTIONS), asked)["ood"]
    )


def test_a_leading_signal_is_weighed_against_the_standardised_rest():
    fitted = ood.fit(on_topics(900, range(30), 0), OPTIONS)
    found = ood.compute(fitted, on_topics(2000, range(30), 1))
    others = np.log(3 * np.exp(2 * found["ood"]) - 2 * np.exp(2 * found["ood_topic"])) / 2
    assert (others.mean(), others.std()) == pytest.approx((0, 1), abs=0.25)

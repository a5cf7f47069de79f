"""Which rows are like the accepted ones, among made-up vectors and words."""

import numpy as np
import pytest

from raybatch.detector.erasure import Erased, without_rows
from raybatch.scores import familiar
from raybatch.scores.neighbours import unit

WIDTH, WORDS = 32, 8


def kind(rows, direction, vocabulary, seed, noise=0.15):
    """Rows around one axis, whose words are drawn from a vocabulary of 60."""
    draw = np.random.default_rng([seed, direction, vocabulary])
    vectors = unit(np.eye(WIDTH)[direction] + noise * draw.normal(size=(rows, WIDTH)))
    words = 60 * vocabulary + draw.random((rows, 60)).argsort()[:, :WORDS]
    return np.float32(vectors), np.uint32(words)


def points(*kinds):
    vectors, words = map(np.concatenate, zip(*kinds, strict=True))
    places = np.arange(len(vectors))
    return familiar.Points(vectors, places.repeat(WORDS), words.ravel(), np.uint64(places))


def share_like(arrays, rows):
    return (familiar.margins(arrays, points(rows)) >= 0).mean()


@pytest.mark.parametrize("seed", range(3))
def test_rows_with_other_vectors_or_other_words_are_not_like_the_accepted(seed):
    arrays = familiar.learn([points(kind(60, 1, 1, seed))], points(kind(500, 0, 0, seed)))
    assert share_like(arrays, kind(300, 1, 1, 9)) > 0.9
    for direction, vocabulary in [(1, 2), (2, 1), (2, 2), (0, 0)]:
        assert share_like(arrays, kind(300, direction, vocabulary, 9)) < 0.02


def test_a_loose_topic_and_stray_rows_in_one_list_do_not_widen_a_tight_topic():
    listed = points(kind(40, 1, 1, 0, noise=0.03), kind(40, 2, 2, 0), kind(15, 0, 0, 1))
    arrays = familiar.learn([listed], points(kind(500, 0, 0, 0)))
    assert share_like(arrays, kind(300, 1, 1, 9, noise=0.03)) > 0.85
    assert share_like(arrays, kind(300, 2, 2, 9)) > 0.85
    assert share_like(arrays, kind(300, 1, 1, 9)) < 0.02
    assert share_like(arrays, kind(300, 0, 0, 9)) < 0.02


def test_a_topic_that_only_a_word_sets_apart_has_a_like():
    def named(seed):
        vectors, words = kind(100, 0, 0, seed)
        words[:, 0] = 999
        return vectors, words

    arrays = familiar.learn([points(named(1))], points(kind(2000, 0, 0, 0)))
    assert share_like(arrays, named(2)) > 0.9 and share_like(arrays, kind(300, 0, 0, 9)) < 0.05


def test_an_erased_row_leaves_neither_its_vector_nor_its_words():
    listed, fit = points(kind(40, 1, 1, 0)), points(kind(100, 0, 0, 0))
    listed.words[7 * WORDS], fit.words[7 * WORDS] = 998, 999
    before = familiar.learn([listed], fit) | {"keys": listed.keys}
    saved, _ = without_rows(
        {f"accepted/{n}": v for n, v in before.items()}, Erased({7}, set(), None)
    )
    after = {name.removeprefix("accepted/"): values for name, values in saved.items()}
    assert 998 in before["words"] and 998 not in after["words"] and 999 not in after["fit_words"]
    assert np.array_equal(after["vectors"], np.delete(before["vectors"], 7, 0))
    assert np.array_equal(after["fit"], np.delete(before["fit"], 7, 0))
    assert share_like(after, kind(300, 1, 1, 9)) > 0.9


def test_three_rows_have_no_like():
    assert familiar.learn([points(kind(3, 1, 1, 0))], points(kind(50, 0, 0, 0))) == {}

"""A fit row leaves each array of `ood` that has it, and the other rows stay."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from raybatch.detector.erasure import Erased, without_rows
from raybatch.runners.profile import PROFILE
from raybatch.scores import ood
from raybatch.scores.bigrams import Bigrams
from raybatch.scores.density import FitOptions
from raybatch.scores.score import Fit
from tests.scores.test_topic import on_topics


@pytest.mark.parametrize("semantic", [False, True])
def test_a_fit_with_classes_loses_one_row_and_still_scores(semantic):
    rows = on_topics(200, range(9), 0, semantic=semantic, labelled=True)
    before = ood.fit(rows, FitOptions(10, 0, "float32")).arrays
    profile = rows.results[PROFILE]
    erased = Erased(set(), set(), profile.take(np.array([7])))
    saved, count = without_rows({f"ood/{key}": own for key, own in before.items()}, erased)
    after = {key.removeprefix("ood/"): own for key, own in saved.items()}

    assert count == 1
    assert_array_equal(after["ood_topic.points"], np.delete(before["ood_topic.points"], 7, 0))
    assert len(after["class_ridge.points"]) == len(before["class_ridge.points"]) - 1
    others = Bigrams.of(np.delete(profile.ids, 7))
    assert_array_equal(after["codes"], others.codes)
    assert_array_equal(after["counts"], others.counts)
    new = on_topics(50, range(12), 1, semantic=semantic)
    scores = [ood.compute(Fit(arrays), new)["ood"] for arrays in (before, after)]
    assert np.corrcoef(scores)[0, 1] > 0.99

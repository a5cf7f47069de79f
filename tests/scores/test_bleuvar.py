import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sacrebleu import sentence_bleu

from raybatch.runners.samples import Samples
from tests.scores.fitting import columns


def bleuvar(*rows):
    outputs = np.array(rows, dtype=object)
    samples = Samples(np.ones(len(rows), dtype=int), np.zeros(len(rows), dtype=bool), outputs)
    return columns("bleuvar", samples)["bleuvar"].tolist()


@pytest.mark.parametrize("output", ["", " ", "Ja", "Wo ist mein Paket heute?"])
def test_identical_outputs_give_0(output):
    assert bleuvar([output] * 4) == [0]


def test_outputs_with_nothing_in_common_give_the_number_of_ordered_pairs():
    assert bleuvar(["a b", "c d", ""], ["a b", "a b", "c d"]) == [6, 4]


def test_both_orders_of_a_pair_count():
    # The short output pays the brevity penalty; the long one has unmatched n-grams.
    short, long = math.exp(1 - 5 / 4), (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** (1 / 4)
    expected = (1 - short) ** 2 + (1 - long) ** 2
    assert bleuvar(["a b c d", "a b c d e"]) == pytest.approx([expected])


sentences = st.lists(st.sampled_from("abc"), min_size=1, max_size=6).map(" ".join)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(sentences, min_size=2, max_size=6))
def test_it_is_the_double_sum_over_sentence_bleu(outputs):
    expected = sum((1 - sentence_bleu(a, [b]).score / 100) ** 2 for a in outputs for b in outputs)
    assert bleuvar(outputs) == pytest.approx([expected])

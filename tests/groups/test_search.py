"""The search, on made-up topics: each is a direction, around which its rows scatter."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import power_divergence

from raybatch.groups import points, scan, search
from raybatch.groups.points import Reference, as_points, sample, vectors_of
from raybatch.groups.regions import Region, earlier_ids, labels
from raybatch.groups.search import find_groups
from raybatch.groups.words import hash_of, spelled, words_of

TOPICS = np.eye(32)
USUAL = range(6)


def rows(count, topics, seed, word=""):
    random = np.random.default_rng(seed)
    vectors = TOPICS[random.choice(topics, count)] + random.normal(0, 0.1, (count, len(TOPICS)))
    texts = [f"the w{random.integers(40)} {word} r{seed}x{n}" for n in range(count)]
    return as_points(vectors, texts)


def night(*tables):
    return sample(tables, seed=0)


def texts_of(group, dataset):
    return dataset["text"].take(group.rows).to_pylist()


@pytest.fixture(scope="module")
def reference():
    return Reference(rows(200, USUAL, 1), rows(600, USUAL, 2))


def test_each_new_topic_is_one_group_named_by_its_word(reference):
    dataset = night(rows(300, USUAL, 3), rows(90, [10], 4, "refund"), rows(30, [11], 5, "login"))
    found = find_groups(dataset, reference, 0)
    assert [len(group.rows) for group in found] == [90, 30]
    assert [spelled(g.words[:1], texts_of(g, dataset)) for g in found] == [["refund"], ["login"]]
    assert [group.expected_share for group in found] == pytest.approx([1 / 801] * 2)
    assert all(group.p_value <= 0.05 for group in found)


def test_a_word_that_is_only_somewhat_commoner_does_not_name_a_group():
    def usual(count, seed):
        return night(rows(count * 3, USUAL, seed), rows(count, USUAL, seed + 10, "an"))

    dataset = night(usual(75, 3), rows(40, [10], 4, "an excel"))
    (group,) = find_groups(dataset, Reference(usual(50, 1), usual(150, 2)), 0)
    words = spelled(group.words, texts_of(group, dataset))
    assert words[0] == "excel" and "an" not in words


def test_two_new_topics_side_by_side_are_two_groups(reference, monkeypatch):
    monkeypatch.setitem(globals(), "TOPICS", TOPICS + np.outer(np.arange(32) > 9, TOPICS[31]))
    dataset = night(rows(300, USUAL, 3), rows(50, [10], 4), rows(30, [11], 5))
    assert [len(group.rows) for group in find_groups(dataset, reference, 0)] == [50, 30]


def test_a_large_group_does_not_hide_a_small_one(reference):
    dataset = night(rows(300, USUAL, 3), rows(300, [10], 4), rows(25, [11], 5))
    assert [len(group.rows) for group in find_groups(dataset, reference, 0)] == [300, 25]


def test_half_of_a_large_dataset_is_found_with_few_calibration_rows(reference):
    dataset, few = night(rows(1500, USUAL, 3), rows(1500, [10], 4)), reference.calibration[:30]
    [group] = find_groups(dataset, replace(reference, calibration=few), 0)
    assert labels({1: group.region}, dataset).null_count == pytest.approx(1500, abs=15)


def test_a_topic_is_found_by_its_vectors_alone_and_by_its_word_alone(reference):
    for new in (rows(30, [10], 4), rows(30, USUAL, 4, "refund")):
        dataset = night(rows(300, USUAL, 3), new)
        [group] = find_groups(dataset, reference, 0)
        assert set(texts_of(group, dataset)) >= set(new["text"].to_pylist())
        assert len(group.rows) < 35


def test_a_region_holds_its_topics_rows_beyond_the_sample(reference):
    [group] = find_groups(night(rows(300, USUAL, 3), rows(60, [10], 4)), reference, 0)
    assert labels({7: group.region}, rows(500, [10], 5)).to_pylist().count(7) > 480
    assert labels({7: group.region}, rows(500, USUAL, 6)).null_count > 495


def test_repeats_of_one_text_are_no_topic(reference):
    spellings = ["Where is my refund?", "where is my refund", "WHERE  is my refund!!"] * 40
    spellings += ["where is my refund" + "?" * n for n in range(40)]
    repeats = as_points(TOPICS[[10] * len(spellings)], spellings)
    assert find_groups(night(rows(300, USUAL, 3), repeats), reference, 0) == []


def test_a_new_topic_beside_a_known_one_is_found():
    vectors = vectors_of(rows(45, [0], 4)) + 0.35 * TOPICS[10]
    beside = as_points(vectors, [f"the new{n}" for n in range(45)])
    dataset = night(rows(1500, USUAL, 3), beside)
    [group] = find_groups(dataset, Reference(rows(300, USUAL, 1), rows(1200, USUAL, 2)), 0)
    assert sum("new" in text for text in texts_of(group, dataset)) > max(25, len(group.rows) * 0.8)


def test_a_known_topic_that_has_not_even_doubled_is_no_group(reference):
    assert find_groups(night(rows(1200, [0, *USUAL], 3)), reference, 0) == []


def test_a_topic_that_only_the_fit_rows_lack_is_no_group(reference):
    live = [*USUAL, 10]
    assert not find_groups(
        night(rows(400, live, 3)), Reference(rows(200, live, 1), reference.fit), 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("fit_topics", [USUAL, [0, 1, 20]])
def test_at_most_5_percent_of_nights_without_drift_show_a_group(fit_topics, monkeypatch):
    monkeypatch.setattr(scan, "PERMUTATIONS", 99)
    for module in (scan, search):
        monkeypatch.setattr(module, "LEAST_EXCESS", 1)  # or that alone would keep the rate down
    shown = 0
    for seed in range(0, 900, 3):
        reference = Reference(rows(80, USUAL, seed), rows(160, fit_topics, seed + 1))
        shown += bool(find_groups(night(rows(80, USUAL, seed + 2)), reference, 0))
    assert 3 <= shown <= 24  # 15 of 300 are expected, with a deviation of 3.8


def test_the_statistic_is_half_of_the_g_test(reference):
    pool = scan.Pool.of(rows(200, USUAL, 3), reference)
    [value] = pool.statistic(*np.array([[30.0], [2], [8]]), excess=1)
    g_test = power_divergence([30, 10], [40 * 0.2, 40 * 0.8], lambda_="log-likelihood")
    assert value == pytest.approx(g_test.statistic / 2)


@pytest.mark.parametrize("sizes", [(0, 9, 9), (6, 0, 9), (5, 1, 0), (6, 2, 3)])
def test_a_handful_of_rows_has_no_group(sizes):
    dataset, calibration, fit = (rows(size, [n], n) for n, size in enumerate(sizes))
    saved = Reference.from_arrays(Reference(calibration, fit).to_arrays())
    assert find_groups(dataset, saved, 0) == []


def test_a_sample_is_the_same_however_the_rows_are_cut_or_ordered():
    every = rows(200, USUAL, 3)
    pieces = [every[start : start + 7] for start in reversed(range(0, 200, 7))]
    assert sample(pieces * 2, 0, most=10) == sample([every], 0, most=10)
    assert sample([every], 1, most=10) != sample([every], 0, most=10)


def test_stored_vectors_keep_their_cosines():
    vectors = np.random.default_rng(0).normal(size=(50, 384))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    stored = vectors_of(as_points(vectors, ["a"] * 50))
    np.testing.assert_allclose(stored @ stored.T, vectors @ vectors.T, atol=0.003)


def test_a_reference_of_another_version_is_not_read(reference, monkeypatch):
    arrays = reference.to_arrays()
    assert Reference.from_arrays(arrays).fit == reference.fit.drop_columns("text")
    monkeypatch.setattr(points, "VERSION", 2)
    assert Reference.from_arrays(arrays) is None


def test_words_keep_their_marks_and_chinese_goes_by_character():
    assert words_of("Café's हिन्दी, 退款v2!") == ["café", "s", "हिन्दी", "退", "款", "v2"]


def test_a_region_takes_the_id_of_the_earlier_one_with_its_rows():
    dataset = pa.concat_tables([rows(30, [10], 3, "refund"), rows(30, [11], 4), rows(30, [12], 5)])
    refund, login, other = (Region(TOPICS[n].tolist(), math.sqrt(0.5), None) for n in (10, 11, 12))
    assert earlier_ids([login, other, refund], {4: refund, 9: login}, dataset) == [9, None, 4]
    assert earlier_ids([login, login], {9: login}, dataset) == [9, None]
    wide = replace(refund, cosine=-1)
    assert earlier_ids(
        [login, refund], {4: wide}, pa.concat_tables([dataset, rows(99, [11], 6)])
    ) == [None, 4]
    of_another_model = replace(refund, centre=[1, 0], telling=hash_of("refund"))
    assert earlier_ids([refund], {4: of_another_model}, dataset) == [None]
    assert earlier_ids([refund], {4: of_another_model.after_refit()}, dataset) == [4]


def test_a_small_group_counts_only_if_earlier_nights_had_far_less_of_it():
    def sizes(count, *earlier):
        dataset = night(rows(1000 - count, USUAL, 3), rows(count, [10], 4, "refund"))
        groups = find_groups(dataset, calibrated, 0, lambda: night(*earlier))
        return [sum("refund" in text for text in texts_of(group, dataset)) for group in groups]

    calibrated = Reference(rows(1000, USUAL, 1), rows(4000, USUAL, 2))
    quiet, always = rows(2000, USUAL, 5), rows(14, [10], 6, "refund")
    assert (sizes(9), sizes(9, quiet)) == ([], [9])
    assert (sizes(12), sizes(12, quiet, always), sizes(20, quiet, always)) == ([12], [], [20])


def test_a_topic_stays_whole_if_its_two_wordings_are_too_small_to_be_groups():
    wordings = rows(13, [10], 4, "refund"), rows(12, [11], 5, "refund")
    calibrated = Reference(rows(1000, USUAL, 1), rows(2000, USUAL, 2))
    groups = find_groups(night(rows(1475, USUAL, 3), *wordings), calibrated, 0)
    assert [len(group.rows) for group in groups] == [25]

"""The day on which a rise began, and slices."""

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import betabinom, fisher_exact

from raybatch.report.stats import slices
from raybatch.report.stats.timeline import onset, rise_began

FLAG = {"score": "ood", "rate": 0.01, "threshold": 1, "calibration_rows": 1000}
CRITERIA = slices.Criteria(FLAG, level=0.005, least_share=0.03)


def since(shares, seed=0, rows=300):
    flagged = np.random.default_rng(seed).binomial(rows, shares)
    return rise_began({n: np.array([rows, rows, k]) for n, k in enumerate(flagged)}, FLAG)


@pytest.mark.parametrize(
    ("shares", "day"),
    [
        ([0.01] * 19 + [0.15], 20),
        ([0.01] * 19 + [0.15] * 11, 20),
        ([0.01] * 9 + [0.1] * 5 + [0.4] * 5, 10),  # it went on rising
        ([0.01] * 5 + [0.3] * 3 + [0.01] * 10 + [0.2] * 2, 19),  # an earlier one had ended
        ([0.04] * 14 + [0.3] * 3, 15),  # above what was usual here
        ([0.3] * 6, 1),
        ([0.01] * 9 + [0.3] * 3 + [0.01] * 2, None),
    ],
)
def test_since_is_the_first_day_of_the_current_rise(shares, day):
    assert since(shares) == (day and f"1970-01-{day:02}")


def test_months_with_no_rise_seldom_show_one():
    assert sum(since([0.01] * 30, seed) is not None for seed in range(200)) <= 3


def test_a_bad_night_too_small_to_be_a_stretch_of_its_own_is_still_dated():
    counts = {n: np.array([100, 100, k]) for n, k in enumerate([1, 0, 2, 1, 0, 1, 5])}
    assert rise_began(counts, FLAG) is None
    assert onset(counts, "time", 0.01)["day"] == "1970-01-07"


def judged(counts):
    scored, flagged = np.sum(list(counts.values()), axis=0)[1:].tolist()
    columns = {"app": {value: np.array(of_value) for value, of_value in counts.items()}}
    return slices.slices(columns, {}, scored, flagged, CRITERIA)


def test_a_slice_is_tested_against_a_rate_that_is_itself_drawn():
    # The share of ordinary rows above the 10th highest of 1,000 is Beta(10, 991).
    worse, bad = judged({"a": [100, 100, 40], "b": [100, 100, 13]})
    assert bad["rate_p_value"] == pytest.approx(2 * betabinom.sf(12, 100, 10, 991), rel=1e-3)
    assert [(s["above_rate"], s["stands_out"]) for s in (worse, bad)] == [
        (True, True),
        (True, False),
    ]


@pytest.mark.parametrize("sizes", [[250] * 4, [700, 200, 50, 30, 10, 10]])
def test_ordinary_nights_seldom_have_a_bad_slice(sizes):
    random, bad_nights = np.random.default_rng(0), 0
    for share in random.beta(10, 991, 1000):
        counts = {n: [size, size, random.binomial(size, share)] for n, size in enumerate(sizes)}
        bad_nights += any(s["above_rate"] or s["stands_out"] for s in judged(counts))
    assert bad_nights <= 5


def test_a_slice_has_fishers_p_value_times_the_number_of_slices():
    counts = {"a": [50, 50, 9], "b": [500, 500, 11], None: [3, 0, 0]}
    first, *others = judged(counts)
    expected = fisher_exact([[9, 41], [11, 489]], alternative="greater").pvalue
    assert (first["value"], first["p_value"]) == ("a", pytest.approx(3 * expected))
    assert [other["p_value"] for other in others] == [1, 1]


def test_counting_a_column_of_ids_stays_bounded_and_keeps_the_common_value(monkeypatch):
    monkeypatch.setattr(slices, "MOST_COUNTED", 40)
    total, scores = {}, pa.table({"error": pa.nulls(30), "flagged": [False] * 30})
    for shard in range(20):
        values = pa.chunked_array([[0] * 5 + [100 * (shard + 1) + n for n in range(25)]])
        slices.add_counts(total, slices.count_by(values, scores))
    assert len(total) <= 40 and total[0].tolist() == [100, 100, 0]


@pytest.mark.parametrize(("usual", "since"), [(2, None), (10, "1970-01-01")])
def test_a_burst_that_is_over_does_not_make_the_days_around_it_bad(usual, since):
    counts = {day: np.array([100, 100, 90 if day == 1 else usual]) for day in range(5)}
    start = onset(counts, "time", 0.01)
    assert (start and start["day"]) == since

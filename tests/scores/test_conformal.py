import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from raybatch.scores.conformal import p_values, rows_needed, threshold, with_ties

quick = settings(derandomize=True, max_examples=200, deadline=None)
scores = st.lists(st.integers(-10, 10) | st.floats(-1e300, 1e300), max_size=40).map(
    lambda values: np.array(values, dtype=np.float64)
)
# Rates that a p-value can equal exactly are where rounding would show.
rates = st.floats(0.001, 1) | st.builds(
    lambda a, b: min(a, b) / max(a, b), st.integers(1, 60), st.integers(1, 60)
)


def test_ties_count_as_at_least_as_high_and_nan_stays_nan():
    found = p_values(np.array([1.0, 2, 2, 3]), np.array([0, 2, 2.5, 9, np.inf, np.nan]))
    assert_array_equal(found, [1, 0.8, 0.4, 0.2, 0.2, np.nan])


@quick
@given(scores, scores)
def test_p_values_follow_the_definition(calibration, values):
    expected = [(1 + sum(calibration >= value)) / (1 + len(calibration)) for value in values]
    assert p_values(np.sort(calibration), values).tolist() == expected


@quick
@given(scores, rates)
def test_at_most_the_rate_of_exchangeable_rows_is_flagged(rows, rate):
    rows = np.sort(np.append(rows, 0))
    each_against_the_rest = [p_values(np.delete(rows, i), rows[[i]])[0] for i in range(len(rows))]
    assert np.mean(np.array(each_against_the_rest) <= rate) <= rate


@quick
@given(scores, scores, rates)
def test_a_row_is_flagged_exactly_when_it_is_above_the_threshold(calibration, values, rate):
    calibration = np.sort(calibration)
    values = np.concatenate([values, calibration, np.nextafter(calibration, np.inf), [np.inf]])
    limit = threshold(calibration, rate)
    assert (limit is None) == (len(calibration) < rows_needed(rate))
    above = values > (np.inf if limit is None else limit)
    assert_array_equal(above, p_values(calibration, values) <= rate)


@pytest.mark.parametrize(("rate", "rows"), [(0.01, 99), (0.05, 19), (0.03, 33), (0.5, 1), (1, 0)])
def test_rows_needed_for_common_rates(rate, rows):
    assert rows_needed(rate) == rows


@quick
@given(rates)
@example(1 / 3)
@example(1 / 49)
def test_one_row_fewer_than_needed_can_flag_nothing(rate):
    def smallest_p_value(rows):
        return p_values(np.zeros(rows), np.ones(1))[0]

    rows = rows_needed(rate)
    assert smallest_p_value(rows) <= rate
    assert rows == 0 or smallest_p_value(rows - 1) > rate


def test_a_lead_as_small_as_rounding_is_a_tie_and_a_real_one_is_not():
    calibration = with_ties(np.array([10.0, 20, 30, 40]))
    found = p_values(calibration, np.array([40 - 4e-5, 40 + 4e-5, 40.001]))
    assert_array_equal(found, [0.4, 0.4, 0.2])

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raybatch.runners.decoder import Beam
from tests.scores import fitting

EMPTY = (0, -math.inf, 0)


def scores(*hypotheses):
    """One row's columns, from each hypothesis's (length, log probability, entropy)."""
    length, log_probability, entropy = np.array([hypotheses], dtype=np.float32).transpose(2, 0, 1)
    beam = Beam(
        n_tokens=np.array([5]),
        truncated=np.array([False]),
        output=np.array(["out"], dtype=object),
        length=length.astype(np.int32),
        log_probability=log_probability,
        entropy=entropy,
        embedding=np.zeros((1, 2), dtype=np.float32),
    )
    columns = {}
    for name in ("usp", "msp", "nsp", "entropy"):
        columns |= fitting.columns(name, beam)
    assert all(values.dtype == np.float64 for values in columns.values())
    return {name: values.item() for name, values in columns.items()}


def test_a_beam_worked_by_hand():
    # P̄ is 0.2 and 0.6, so π is 1/4 and 3/4. A length penalty can put the smaller first.
    found = scores((2, math.log(0.04), 1.0), (3, math.log(0.216), 2.0))
    assert found == pytest.approx(
        {"usp": 0.96, "log_p": math.log(0.04), "msp": 0.4, "nsp": 0.5, "entropy": 1.75}
    )


def test_a_nearly_certain_output_keeps_its_digits():
    found = scores((2, -1e-20, 0))
    expected = [1e-20, 5e-21, 5e-21]
    assert [found["usp"], found["msp"], found["nsp"]] == pytest.approx(expected, abs=0, rel=1e-6)


def test_weights_survive_probabilities_that_underflow():
    found = scores((1, -2000, 1.0), (1, -2000, 3.0))
    assert found == {"usp": 1, "log_p": -2000, "msp": 1, "nsp": 1, "entropy": 2}


def test_an_output_of_forced_tokens_alone_is_certain():
    assert set(scores((0, 0, 0), EMPTY).values()) == {0}


def test_a_beam_with_no_hypothesis_is_as_unlikely_as_can_be():
    found = scores(EMPTY, EMPTY)
    assert found["usp"] == found["msp"] == found["nsp"] == 1
    assert -math.inf < found["log_p"] < -1e30


@settings(derandomize=True, max_examples=100, deadline=None)
@given(
    st.lists(
        st.tuples(st.integers(1, 500), st.floats(-5000, 0), st.floats(0, 12)),
        min_size=1,
        max_size=5,
    )
)
def test_empty_places_change_nothing_and_nsp_is_at_least_msp(hypotheses):
    found = scores(*hypotheses)
    assert scores(*hypotheses, EMPTY, EMPTY) == pytest.approx(found)
    assert 0 <= found["msp"] <= found["nsp"] + 1e-12 <= 1 + 1e-11

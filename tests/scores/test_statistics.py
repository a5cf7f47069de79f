import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from raybatch.errors import JobError
from raybatch.scores.statistics import SAMPLE_ROWS
from tests.scores.fitting import fit, gaussian, statistics


@settings(derandomize=True, max_examples=50, deadline=None)
@given(rows=st.integers(1, 40), shards=st.integers(1, 50), offset=st.sampled_from([0, 1e6]))
def test_merged_shards_give_the_mean_and_covariance_of_all_rows(rows, shards, offset):
    embeddings = gaussian(rows, 3) + np.float32(offset)
    merged = statistics(embeddings, shards=shards)  # more shards than rows leaves some empty
    exact = embeddings.astype(np.float64)
    assert merged.count == rows
    assert_allclose(merged.mean, exact.mean(axis=0), rtol=1e-12, atol=1e-12)
    assert_allclose(merged.covariance, np.cov(exact.T, bias=True), atol=1e-8)


@settings(derandomize=True, max_examples=20, deadline=None)
@given(shards=st.integers(1, 20), order=st.integers(0, 1000), seed=st.integers(0, 2**64))
def test_the_sample_does_not_depend_on_sharding_order_or_repeats(shards, order, seed):
    rows = gaussian(2 * SAMPLE_ROWS, 2)
    shuffled = np.random.default_rng(order).permutation(3 * SAMPLE_ROWS) % len(rows)
    merged = statistics(rows[shuffled], shuffled, shards=shards, seed=seed)
    assert_array_equal(merged.sample.embeddings, statistics(rows, seed=seed).sample.embeddings)


def test_each_seed_draws_its_own_even_sample():
    rows = np.arange(10 * SAMPLE_ROWS, dtype=np.float32)[:, None]
    one, other = (statistics(rows, seed=seed).sample.embeddings[:, 0] for seed in (0, 1))
    assert len(np.intersect1d(one, other)) / SAMPLE_ROWS == pytest.approx(0.1, abs=0.02)
    assert np.histogram(one, bins=4)[0] / SAMPLE_ROWS == pytest.approx([0.25] * 4, abs=0.03)


@pytest.mark.parametrize(("sample", "most_bytes"), [(True, 200_000), (False, 2_000)])
def test_a_million_rows_leave_statistics_of_bounded_size(sample, most_bytes):
    saved = pickle.dumps(statistics(gaussian(1_000_000, 4), shards=50, sample=sample))
    assert len(saved) < most_bytes
    assert pickle.loads(saved).count == 1_000_000


@pytest.mark.parametrize("name", ["md_enc", "rde_enc"])
class TestRefusals:
    @pytest.mark.parametrize("rows", [0, 1, 50])
    def test_fewer_than_two_different_texts(self, name, rows):
        with pytest.raises(JobError, match=f"different texts among its {rows} usable rows"):
            fit(name, gaussian(rows, 4), keys=[7] * rows, shards=3)

    def test_different_texts_with_one_embedding(self, name):
        with pytest.raises(JobError, match="the same embedding"):
            fit(name, np.repeat(gaussian(1, 4), 50, axis=0), shards=3)

    def test_states_that_are_not_finite(self, name):
        rows = gaussian(50, 4)
        rows[20, 1] = np.nan
        with pytest.raises(JobError, match="NaN or infinite"):
            fit(name, rows)

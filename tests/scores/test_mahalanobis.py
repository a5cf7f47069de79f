import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.numpy import load, save
from sklearn.covariance import OAS, EmpiricalCovariance

from raybatch.scores.density import Density
from tests.scores.fitting import fit, gaussian, layer_norm, to_bfloat16


@pytest.mark.parametrize("shards", [1, 2, 3, 8])
def test_the_worked_example_gives_4_however_it_is_sharded(shards):
    # Twice over, since it takes eight rows in two dimensions to need no shrinkage.
    rows = np.array([[1, 0], [-1, 0], [0, 2], [0, -2]] * 2, dtype=np.float32)
    density = fit("md_enc", rows, shards=shards)
    assert density.distance(np.array([[1, 2]], dtype=np.float32)) == pytest.approx([4])
    assert density.notes == ()


@pytest.mark.parametrize("name", ["md_enc", "md_dec"])
def test_four_rows_a_dimension_give_the_plain_distance(name):
    rows, new = gaussian(64, 16), gaussian(20, 16, seed=1)
    expected = EmpiricalCovariance().fit(rows.astype(np.float64)).mahalanobis(new)
    assert_allclose(fit(name, rows, shards=5).distance(new), expected, rtol=1e-9)


@pytest.mark.parametrize(("count", "width"), [(2, 16), (5, 16), (63, 16), (3, 1)])
def test_fewer_rows_are_shrunk_as_by_scikit_learn_and_noted(count, width):
    rows, new = gaussian(count, width), gaussian(20, width, seed=1)
    expected = OAS().fit(rows.astype(np.float64)).mahalanobis(new)
    density = fit("md_enc", rows, shards=2)
    assert_allclose(density.distance(new), expected, rtol=1e-9)
    assert "OAS shrinkage" in density.notes[0]


@pytest.mark.parametrize("shards", [1, 7, 100])
def test_layer_norm_states_are_measured_within_their_hyperplane(shards):
    rows, new = layer_norm(gaussian(2000, 32)), layer_norm(gaussian(50, 32, seed=1))
    # On the hyperplane the last coordinate follows from the others, so it adds nothing.
    expected = EmpiricalCovariance().fit(rows[:, :-1].astype(np.float64)).mahalanobis(new[:, :-1])
    density = fit("md_enc", rows, shards=shards)
    assert_allclose(density.distance(new), expected, rtol=1e-4)
    assert "31 of 32 directions" in density.notes[0]


def test_bfloat16_rounding_across_the_hyperplane_does_not_count():
    rows, new = layer_norm(gaussian(2000, 32)), layer_norm(gaussian(200, 32, seed=1))
    rows[:, 0] /= 50  # or the rule of 1e-8 would drop the noise by itself
    new[:, 0] /= 50
    expected = fit("md_enc", rows).distance(new)
    told = fit("md_enc", to_bfloat16(rows), precision="bfloat16")
    untold = fit("md_enc", to_bfloat16(rows))
    assert_allclose(told.distance(to_bfloat16(new)), expected, rtol=0.01)
    assert np.abs(untold.distance(to_bfloat16(new)) / expected - 1).max() > 0.1


def test_bfloat16_keeps_small_real_directions_beside_a_huge_coordinate():
    rows = to_bfloat16(layer_norm(gaussian(2000, 32)))
    assert fit("md_enc", rows, precision="bfloat16").whitening.shape == (32, 31)


def test_a_density_survives_safetensors():
    density, new = fit("md_enc", gaussian(64, 8)), gaussian(5, 8, seed=1)
    loaded = Density(**load(save({"mean": density.mean, "whitening": density.whitening})))
    assert_array_equal(loaded.distance(new), density.distance(new))

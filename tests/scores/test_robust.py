import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.covariance import EmpiricalCovariance, MinCovDet
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

from raybatch.scores import SCORES
from raybatch.scores.density import FitOptions
from raybatch.scores.statistics import SAMPLE_ROWS
from tests.scores.fitting import fit, gaussian, layer_norm, statistics, to_bfloat16

pytestmark = pytest.mark.filterwarnings("error")


def auroc_against_wider_rows(density, width):
    inside, outside = gaussian(200, width, seed=1), 4 * gaussian(200, width, seed=2)
    distances = density.distance(np.concatenate([inside, outside]))
    return roc_auc_score([0] * 200 + [1] * 200, distances)  # which refuses NaN and infinity


@pytest.mark.parametrize("name", ["rde_enc", "rde_dec"])
def test_it_is_scikit_learns_pca_then_min_cov_det(name):
    rows, new = gaussian(300, 12), gaussian(30, 12, seed=1)
    # MinCovDet's random starts pick rows by position, so it must see them in the sample's order.
    ordered = statistics(rows).sample.embeddings.astype(np.float64)
    pca = PCA(5).fit(rows.astype(np.float64))
    expected = MinCovDet(random_state=0).fit(pca.transform(ordered)).mahalanobis(pca.transform(new))
    density = fit(name, rows, shards=4, components=5)
    assert_allclose(density.distance(new), expected, rtol=1e-8)
    assert density.notes == ()


def test_outliers_among_the_fit_rows_do_not_become_familiar():
    rows = gaussian(300, 4)
    rows[:60] += 40
    assert fit("rde_enc", rows).distance(rows[:60]).min() > 100
    assert fit("md_enc", rows).distance(rows[:60]).max() < 30


def test_a_text_that_fills_70_percent_of_the_rows_counts_once():
    distinct = gaussian(301, 8)
    keys = np.array([0] * 700 + list(range(1, 301)))
    density = fit("rde_enc", distinct[keys], keys, shards=3, components=6)
    assert auroc_against_wider_rows(density, 8) > 0.95
    assert_array_equal(density.whitening, fit("rde_enc", distinct, components=6).whitening)
    assert density.notes == ("Fitted on 301 distinct rows out of 1,000.",)


@pytest.mark.parametrize("noise", [0, 1e-6])
def test_different_texts_that_share_an_embedding_get_the_plain_covariance(noise):
    rows, new = gaussian(300, 4), gaussian(30, 4, seed=1)
    rows[:210] = rows[0] + noise * gaussian(210, 4, seed=2)
    density = fit("rde_enc", rows, components=4)
    expected = EmpiricalCovariance().fit(rows.astype(np.float64)).mahalanobis(new)
    assert_allclose(density.distance(new), expected, rtol=1e-8)
    assert "plain covariance" in density.notes[0]


def test_a_million_rows_are_fitted_from_the_sample():
    density = fit("rde_enc", gaussian(1_000_000, 4), shards=50, components=3)
    assert auroc_against_wider_rows(density, 4) > 0.9
    assert density.notes == (f"Fitted on {SAMPLE_ROWS:,} distinct rows out of 1,000,000.",)


@pytest.mark.parametrize(("count", "used"), [(2, 1), (3, 1), (4, 1), (7, 1), (8, 2), (40, 10)])
def test_few_rows_get_fewer_components(count, used):
    density = fit("rde_enc", gaussian(count, 64))
    assert auroc_against_wider_rows(density, 64) > 0.7
    assert density.notes[0].startswith(f"Uses {used} of 100 components")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_no_component_crosses_a_layer_norms_hyperplane(precision):
    rows = layer_norm(gaussian(200, 8))
    rows[:, 0] /= 50
    rows = to_bfloat16(rows) if precision == "bfloat16" else rows
    assert fit("rde_enc", rows, precision=precision).whitening.shape == (8, 7)


def test_tiny_embeddings_give_the_same_distances():
    rows, new, scale = gaussian(200, 6), gaussian(30, 6, seed=1), np.float32(2**-20)
    expected = fit("rde_enc", rows).distance(new)
    assert_allclose(fit("rde_enc", rows * scale).distance(new * scale), expected, rtol=1e-8)


def test_row_order_and_float32_noise_do_not_move_the_scores():
    rows, new = gaussian(700, 40), gaussian(50, 40, seed=1)
    random = np.random.default_rng(0)
    order = random.permutation(len(rows))
    noisy = (rows * (1 + 1e-6 * random.normal(size=rows.shape))).astype(np.float32)
    expected = fit("rde_enc", rows, components=20).distance(new)
    moved = fit("rde_enc", noisy[order], order, shards=6, components=20).distance(new)
    assert_allclose(moved, expected, rtol=1e-4)


def test_statistics_without_a_sample_are_refused():
    with pytest.raises(ValueError, match="sample=True"):
        SCORES["rde_enc"].fit(
            statistics(gaussian(50, 4), sample=False), FitOptions(2, 0, "float32")
        )

"""`rde_enc` and `rde_dec`: robust density estimation (Yoo et al., 2022).

The fit takes a seeded sample of at most 4,096 distinct texts. It is a random search that keeps or
rejects each row whole, so another seed or precision can move `rde` far more than it moves `md`.
Score with a saved detector when values must be comparable.
"""

import warnings

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.scores.density import (
    ROWS_A_DIMENSION,
    SMALLEST_EIGENVALUE,
    Density,
    FitOptions,
    above_noise,
)
from raybatch.scores.score import gaussian
from raybatch.scores.statistics import SAMPLE_ROWS, Statistics


def rde(statistics: Statistics, options: FitOptions) -> Density:
    """The Mahalanobis distance after PCA, under the Minimum Covariance Determinant estimate.

    Both are fitted on the sample, where a repeated text counts once. MCD looks for the tightest
    half of the rows, and a text that fills half of them would be that half, with no spread.
    """
    if statistics.sample.capacity < SAMPLE_ROWS:
        raise ValueError("RDE needs statistics that were made with sample=True.")
    rows = statistics.sample.embeddings.astype(np.float64)
    centre = rows.mean(axis=0)
    projection = _principal_components(rows, options)
    robust = _minimum_covariance_determinant((rows - centre) @ projection, options.seed)

    notes = []
    if len(rows) < statistics.count:
        notes.append(f"Fitted on {len(rows):,} distinct rows out of {statistics.count:,}.")
    if (components := projection.shape[1]) < options.components:
        notes.append(
            f"Uses {components:,} of {options.components:,} components: each takes "
            f"{ROWS_A_DIMENSION} distinct fit rows and a direction in which they vary."
        )
    # The robust mean lies among the components; this is the embedding that projects onto it.
    mean = centre + robust.mean @ np.linalg.pinv(projection)
    return Density(mean, projection @ robust.whitening, (*notes, *robust.notes))


def _principal_components(rows: FloatArray, options: FitOptions) -> FloatArray:
    """[width, components], scaled to unit variance.

    The scale changes no distance, but `MinCovDet` compares with absolute tolerances.
    """
    from sklearn.decomposition import PCA

    most = min(options.components, rows.shape[1], max(1, len(rows) // ROWS_A_DIMENSION))
    # Rows without spread make PCA divide by zero; `above_noise` then names the cause.
    with np.errstate(invalid="ignore"):
        pca = PCA(most, svd_solver="full").fit(rows)
    axes, variances = pca.components_.T, pca.explained_variance_ * (1 - 1 / len(rows))
    kept = above_noise(variances, axes, np.square(rows).mean(axis=0), options.precision)
    return axes[:, kept] / np.sqrt(variances[kept])


def _minimum_covariance_determinant(points: FloatArray, seed: int) -> Density:
    """The robust density of centred, white points."""
    from sklearn.covariance import MinCovDet
    from threadpoolctl import threadpool_limits

    # The search is thousands of small products, which threads slow down many times over.
    with threadpool_limits(1), warnings.catch_warnings():
        # This warns of one flat candidate among hundreds. The winner is checked below.
        warnings.filterwarnings("ignore", "Determinant has increased")
        try:
            estimate = MinCovDet(random_state=seed % 2**32).fit(points)
        except ValueError as error:
            if "support data is equal to 0" not in str(error):
                raise
            return _plain(points)
    variances, axes = np.linalg.eigh(estimate.covariance_)
    if variances.min() < SMALLEST_EIGENVALUE:
        return _plain(points)
    return Density(estimate.location_, axes / np.sqrt(variances))


def _plain(points: FloatArray) -> Density:
    """For when different texts share an embedding, as they do if the model cuts them short."""
    note = (
        "Half of the distinct fit rows have no spread along some component, so the plain "
        "covariance stands in for the robust one."
    )
    return Density(np.zeros(points.shape[1]), np.eye(points.shape[1]), (note,))


SCORES = (
    gaussian("rde_enc", ENCODER, rde, "input far from the core of the fit rows", needs_sample=True),
    gaussian(
        "rde_dec",
        DECODER,
        rde,
        "output far from the core of the fit rows' outputs",
        needs_sample=True,
    ),
)

"""`md_enc` and `md_dec`: the distance to one Gaussian over the fit rows (Lee et al., 2018).

The distance is squared, and every fit row counts. With fewer than four rows for each dimension, the
covariance is shrunk by Oracle Approximating Shrinkage, and the report says so.
"""

import numpy as np

from raybatch.passes import FloatArray
from raybatch.runners.decoder import DECODER
from raybatch.runners.encoder import ENCODER
from raybatch.scores.density import ROWS_A_DIMENSION, Density, FitOptions, above_noise
from raybatch.scores.score import gaussian
from raybatch.scores.statistics import Statistics


def md(statistics: Statistics, options: FitOptions, *, shrink: bool = False) -> Density:
    """(h − μ)ᵀ Σ⁻¹ (h − μ), with the mean and maximum-likelihood covariance of the fit rows."""
    count, mean, covariance = statistics.count, statistics.mean, statistics.covariance
    width = len(mean)
    mean_square = mean**2 + covariance.diagonal()
    notes = []
    if shrink or count < ROWS_A_DIMENSION * width:
        covariance, shrinkage = _oas(covariance, count)
        notes.append(
            f"{count:,} fit rows are few for {width:,} dimensions, so the covariance has OAS "
            f"shrinkage of {shrinkage:.3g}. More rows would need none."
        )
    variances, axes = np.linalg.eigh(covariance)
    kept = above_noise(variances, axes, mean_square, options.precision)
    if not kept.all():
        notes.append(
            f"The distance uses {kept.sum():,} of {width:,} directions: "
            "along the rest the fit rows differ by rounding alone."
        )
    return Density(mean, axes[:, kept] / np.sqrt(variances[kept]), tuple(notes))


def _oas(covariance: FloatArray, count: int) -> tuple[FloatArray, float]:
    """Oracle approximating shrinkage towards a sphere: the new covariance, and the sphere's share.

    This is `sklearn.covariance.oas`, which asks for the rows although it needs only these two.
    """
    width = len(covariance)
    variance = covariance.trace() / width
    square = np.square(covariance).mean()
    anisotropy = (count + 1) * (square - variance**2 / width)
    shrinkage = min((square + variance**2) / anisotropy, 1.0) if anisotropy > 0 else 1.0
    return (1 - shrinkage) * covariance + shrinkage * variance * np.eye(width), shrinkage


SCORES = (
    gaussian("md_enc", ENCODER, md, "input far from the fit rows"),
    gaussian("md_dec", DECODER, md, "output far from the fit rows' outputs"),
)

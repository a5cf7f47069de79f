"""A fitted Gaussian measures a distance only along the directions in which the fit rows vary.

States that leave a LayerNorm lie on a hyperplane, so their covariance is singular, and inverting it
would magnify rounding. A direction is left out if its variance is below 1e-8 of the largest, or
below what rounding at the job's precision could give.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from raybatch.errors import JobError
from raybatch.models.spec import Precision
from raybatch.passes import FloatArray
from raybatch.scores.device import Array, beside, to_host

ROWS_A_DIMENSION = 4  # with fewer, a plain covariance is too noisy to invert
SMALLEST_EIGENVALUE = 1e-8  # as a share of the largest
# ε: the largest relative error
_ROUNDOFF = {"float32": 2.0**-24, "bfloat16": 2.0**-8, "int8": 2.0**-8}


@dataclass(frozen=True)
class FitOptions:
    components: int
    seed: int
    precision: Precision


@dataclass(frozen=True)
class Density:
    mean: FloatArray  # [width], float64
    whitening: FloatArray  # [width, directions], float64: W, with W Wᵀ = Σ⁻¹
    notes: tuple[str, ...] = ()  # how the fit departed from the plain formula, for the report

    def __post_init__(self) -> None:
        # safetensors saves an array's memory as it lies, whatever its strides.
        if isinstance(self.whitening, np.ndarray):
            object.__setattr__(self, "whitening", np.ascontiguousarray(self.whitening))

    def distance(self, embeddings: Array) -> FloatArray:
        """The squared Mahalanobis distance, (h − μ)ᵀ Σ⁻¹ (h − μ) = ‖(h − μ) W‖²."""
        whitened = (beside(embeddings, self.mean) - self.mean) @ self.whitening
        return to_host((whitened**2).sum(axis=-1))


def above_noise(
    variances: FloatArray,  # [directions]
    axes: FloatArray,  # [width, directions], unit vectors
    mean_square: FloatArray,  # [width], E[h²]
    precision: Precision,
) -> NDArray[np.bool_]:
    """Along which axes the rows vary by more than the arithmetic does.

    States out of a LayerNorm lie on a hyperplane. Across it there is only rounding, which
    dividing by the variance would blow up into a part of every score.

    Rounding moves a coordinate h_j by at most ε |h_j|, each on its own, so it gives an axis v a
    variance below ε² Σ_j v_j² E[h_j²]. This floor is worked out for each axis because a few
    coordinates of a transformer are far larger than the rest: one floor for all, high enough for
    bfloat16, would drop real directions.
    """
    rounding = _ROUNDOFF[precision] ** 2 * (mean_square @ np.square(axes))
    kept = variances > np.maximum(rounding, SMALLEST_EIGENVALUE * variances.max())
    if not kept.any():
        raise JobError(
            "The model gives every row of `fit` the same embedding. Give it more varied rows, "
            "and check that the prompt leaves room for the text."
        )
    return kept

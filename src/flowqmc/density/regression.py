"""The linear-Gaussian fit that a flow starts from."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg

from flowqmc.weights import effective_size

ENOUGH_ROWS = 2**17  # more would cost memory, and leave nothing that a network could not mend

_PENALTIES = 10.0 ** np.arange(-9, 4, 0.5)
_ROWS_PER_CORRELATED_COLUMN = 5


@dataclass(frozen=True, eq=False)
class Regression:
    """y ~ N(intercept + features @ slopes, factor factorᵀ). With no features it only whitens."""

    intercept: np.ndarray
    slopes: np.ndarray
    factor: np.ndarray
    directions: np.ndarray

    @classmethod
    def fit(
        cls,
        features: np.ndarray,
        y: np.ndarray,
        weights: np.ndarray | None,
        decorrelate: bool = True,
    ) -> "Regression":
        """Ridge regression, with each column's penalty chosen by generalised cross-validation."""
        shares: Any = np.full(len(y), 1 / len(y)) if weights is None else weights / weights.sum()
        n, root = effective_size(shares), np.sqrt(shares)[:, None]
        feature_mean, y_mean = shares @ features, shares @ y
        features, y = root * (features - feature_mean), root * (y - y_mean)
        slopes = _ridge_slopes(features, y, n)
        predictions = features @ slopes
        decorrelate = decorrelate and n >= _ROWS_PER_CORRELATED_COLUMN * y.shape[1]
        whitener = np.linalg.inv(_covariance_factor(y, decorrelate)).T
        explained, axes = np.linalg.eigh(whitener.T @ (predictions.T @ predictions) @ whitener)
        return cls(
            y_mean - feature_mean @ slopes,
            slopes,
            _covariance_factor(y - predictions, decorrelate),
            slopes @ whitener @ axes / np.sqrt(np.abs(explained) + 0.02),
        )

    def after(self, projection: np.ndarray) -> "Regression":
        """A regression on `features @ projection`, restated as one on the features."""
        return replace(
            self, slopes=projection @ self.slopes, directions=projection @ self.directions
        )

    def mean(self, features: np.ndarray) -> np.ndarray:
        return self.intercept + _product(features, self.slopes)

    def predictions(self, features: np.ndarray) -> np.ndarray:
        """The means, decorrelated and scaled to about unit size."""
        return _product(features, self.directions)

    def residuals(self, features: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The whitened residuals."""
        return linalg.solve_triangular(self.factor, (y - self.mean(features)).T, lower=True).T


def pooling_matrix(features: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Weights (features, dim) that pool noisy features into one sum for each coordinate of `y`.

    Each feature counts by its slopes on `y` over the variance of its noise. Let the features be
    independent given a normal `y`, each from an exponential family whose natural parameter is
    linear in `y`. By Stein's lemma the sums are then sufficient statistics, whatever the families.
    Unlike a regression of `y` on the features, this need not estimate their covariance.
    """
    y = y - y.mean(axis=0)
    slopes = np.linalg.lstsq(y.T @ y, y.T @ features)[0]
    # Rows that are neighbours in a feature's trend differ by its noise alone, however it curves.
    ordered = np.take_along_axis(features, np.argsort(y @ slopes, axis=0), axis=0)
    noise = np.mean(np.diff(ordered, axis=0) ** 2, axis=0) / 2
    matrix = (slopes / (noise + 1e-6)).T
    return np.linalg.qr(matrix)[0]  # the same sums, mixed to a size that suits ridge regression


def _product(features: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """In parts, because NumPy would first copy all the float32 features to float64."""
    return np.concatenate(
        [part @ matrix for part in np.array_split(features, 1 + len(features) // ENOUGH_ROWS)]
    )


def _ridge_slopes(features: np.ndarray, y: np.ndarray, n: float) -> np.ndarray:
    if not features.shape[1]:
        return np.zeros((0, y.shape[1]))
    variances, axes = np.linalg.eigh(features.T @ features)
    variances = np.maximum(variances, 0)
    projections = axes.T @ (features.T @ y)
    inverse = 1 / (variances + _PENALTIES[:, None])
    unexplained = (y**2).sum(axis=0) - (2 * inverse - variances * inverse**2) @ projections**2
    freedom = (variances * inverse).sum(axis=1, keepdims=True) / n
    # Near interpolation the criterion is too noisy to trust.
    scores = np.where(freedom < 0.5, unexplained / (1 - np.minimum(freedom, 0.5)) ** 2, np.inf)
    return axes @ (inverse[scores.argmin(axis=0)].T * projections)


def _covariance_factor(scaled: np.ndarray, correlated: bool) -> np.ndarray:
    """The Cholesky factor of scaledᵀ scaled, or of its diagonal."""
    covariance = scaled.T @ scaled
    if not correlated:
        covariance = np.diag(np.diag(covariance))
    return np.linalg.cholesky(covariance + 1e-12 * np.eye(len(covariance)))

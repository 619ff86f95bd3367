"""The linear-Gaussian fit that a flow starts from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg

from flowqmc.weights import effective_size

_PENALTIES = 10.0 ** np.arange(-9, 4, 0.5)
_ROWS_PER_CORRELATED_COLUMN = 5


@dataclass(frozen=True, eq=False)
class Regression:
    """y ~ N(intercept + features @ slopes, factor factorᵀ). With no features it only whitens.

    `features @ directions` are the predictions, decorrelated and scaled to about unit size.
    """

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

    def mean(self, features: np.ndarray) -> np.ndarray:
        return self.intercept + features @ self.slopes

    def residuals(self, features: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The whitened residuals."""
        return linalg.solve_triangular(self.factor, (y - self.mean(features)).T, lower=True).T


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

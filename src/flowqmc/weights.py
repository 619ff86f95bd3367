"""Small facts about weighted samples."""

import numpy as np
from numpy.typing import ArrayLike


def normalised_weights(weights: ArrayLike, n: int) -> np.ndarray:
    """Check `n` weights and scale them to mean 1."""
    array = np.asarray(weights, np.float64)
    if array.shape != (n,):
        raise ValueError(f"expected weights of shape ({n},), got {array.shape}")
    if not (np.isfinite(array).all() and array.min() >= 0 and array.max() > 0):
        raise ValueError("weights must be finite, non-negative and not all zero")
    array = array / array.max()
    return array / array.mean()


def log_sum_exp(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """log Σ exp along an axis; several times faster than SciPy's on the hot path."""
    top = np.max(values, axis=axis, keepdims=True, initial=-np.inf)
    top = np.where(np.isfinite(top), top, 0.0)
    with np.errstate(divide="ignore"):
        return np.log(np.exp(values - top).sum(axis=axis)) + top.squeeze(axis)


def from_logs(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1, or all zero if there are none."""
    total = log_sum_exp(log_weights)
    return np.exp(log_weights - total) if total > -np.inf else np.zeros(len(log_weights))


def effective_size(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights @ weights)) if weights.any() else 0.0


def systematic_resample(weights: np.ndarray, n: int, offset: float = 0.5) -> np.ndarray:
    """`n` indices in increasing order, each as often as its weight says to within one."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (np.arange(n) + offset) / n * cumulative[-1], side="right")


def weighted_quantile(values: np.ndarray, weights: np.ndarray, q: ArrayLike) -> np.ndarray:
    """Quantiles of each column of `values`, shaped (*q.shape, columns)."""
    return np.quantile(values, np.asarray(q), axis=0, weights=weights, method="inverted_cdf")

"""Checking what the user gives to `fit_density`."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.maps.box import Box
from flowqmc.weights import effective_size, normalised_weights

FEWEST_ROWS = 20
MOST_COLUMNS = 4096  # one Jacobian then takes 64 MB, and its determinant a second


@dataclass(frozen=True, eq=False)
class Dataset:
    """Finite rows of positive weight inside `box`, with the count of rows that were not finite."""

    x: np.ndarray
    context: np.ndarray | None
    weights: np.ndarray | None
    box: Box
    dropped: int


def read_dataset(
    samples: ArrayLike,
    context: ArrayLike | None,
    weights: ArrayLike | None,
    bounds: ArrayLike | None,
) -> Dataset:
    """Check and clean the data. A constant column of `samples` is held fixed."""
    x = real_array(samples, "samples")
    if not 1 <= x.ndim <= (3 if context is None else 2) or not x.size:
        raise ValueError(f"expected samples of shape (n, dim), got {x.shape}")
    if weights is not None and x.ndim == 3:
        weights = np.ravel(weights)
    x = x.reshape(-1, x.shape[-1] if x.ndim > 1 else 1).astype(float, copy=False)  # joins chains
    if x.shape[1] > MOST_COLUMNS:
        raise ValueError(
            f"a flow has at most {MOST_COLUMNS} dimensions; got {len(x)} samples of "
            f"{x.shape[1]}. Each sample must be a row"
        )
    finite = np.isfinite(x).all(axis=1)
    if context is not None:
        context = real_array(context, "context")
        if context.shape[:1] != x.shape[:1] or not context.size:
            raise ValueError(
                f"expected one context for each of the {len(x)} samples, got shape {context.shape}"
            )
        finite &= np.isfinite(context.reshape(len(x), -1)).all(axis=1)

    keep = finite
    if weights is not None:
        weights = normalised_weights(weights, len(x))
        keep = finite & (weights > 0)
        weights = weights[keep]
    dropped = int((~finite).sum())
    if keep.sum() < FEWEST_ROWS:
        raise ValueError(
            f"need at least {FEWEST_ROWS} finite rows of positive weight; got {keep.sum()} "
            f"among {len(x)}, of which {dropped} hold NaN or infinite values"
        )
    if weights is not None and effective_size(weights) < FEWEST_ROWS / 2:
        raise ValueError(
            f"the weights leave an effective sample size of {effective_size(weights):.1f}, "
            "which is too small for a fit"
        )
    if dropped:
        message = f"dropped {dropped} of {len(x)} rows that hold NaN or infinite values"
        warnings.warn(message, stacklevel=3)
    if not keep.all():
        x, context = x[keep], None if context is None else context[keep]
    if context is not None and not np.ptp(context, axis=0).any():
        raise ValueError("the context is the same in every row, so nothing can depend on it")
    return Dataset(x, context, weights, _support(x, bounds), dropped)


def real_array(values: Any, name: str) -> np.ndarray:
    """`values` as an array of floats. Float32 stays so, because long data can fill the memory."""
    try:
        array = np.asarray(values)
        if np.iscomplexobj(array):
            raise TypeError("split complex values into their real and imaginary parts")
        return array if array.dtype == np.float32 else array.astype(float, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None


def _support(x: np.ndarray, bounds: ArrayLike | None) -> Box:
    box = Box.unbounded(x.shape[1]) if bounds is None else Box.from_bounds(bounds)
    if len(box.lower) != x.shape[1]:
        raise ValueError(f"the samples have {x.shape[1]} columns but {len(box.lower)} bounds")
    # A value stored in float32 can be rounded to just beyond its bound.
    rounded = Box(box.lower - 1e-7 * np.abs(box.lower), box.upper + 1e-7 * np.abs(box.upper))
    if (outside := ~rounded.contains(x)).any():
        raise ValueError(f"{outside.sum()} samples lie outside the bounds, such as {x[outside][0]}")
    constant = (np.ptp(x, axis=0) == 0) & box.free
    if constant[box.free].all():
        raise ValueError("all samples are equal, so they have no density")
    return Box(np.where(constant, x[0], box.lower), np.where(constant, x[0], box.upper))

"""What it means for a result to be right, and the small pieces that test problems are made of."""

import math
import warnings

import jax
import numpy as np

import flowqmc as fq

LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)
# With 16 replicates, a right estimate lies this many standard errors out once in 6,000 times.
SIGMAS = 5


def log_normal(x, mean=0.0, sd=1.0):
    """The normal log density of each element, in NumPy or JAX."""
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - LOG_ROOT_TWO_PI


def standard_normal(x):
    """The log density of independent standard normals, at one point or along the last axis."""
    return log_normal(x).sum(axis=-1)


def plain(function):
    """`function` as NumPy code that JAX cannot trace."""

    def untraceable(point):
        is_array = isinstance(point, np.ndarray)
        return function(point if is_array else jax.tree.map(np.asarray, point))

    return untraceable


class Counted:
    """An untraceable function that counts the points that it is called at."""

    def __init__(self, function, interrupt_at=None):
        self.function, self.interrupt_at, self.calls = function, interrupt_at, 0

    def __call__(self, x):
        x = np.asarray(x)
        self.calls += len(x) if x.ndim == 2 else 1
        if self.interrupt_at is not None and self.calls >= self.interrupt_at:
            self.interrupt_at = None
            raise KeyboardInterrupt
        return self.function(x)


def assert_within(estimate, stderr, exact, largest_stderr):
    """The estimate agrees with `exact` by its own standard error, and that error is small."""
    report = f"{estimate} ± {stderr}, against {exact}"
    assert np.all(np.abs(estimate - np.asarray(exact)) <= SIGMAS * stderr), report
    assert np.all(stderr <= largest_stderr), f"{report}: the error exceeds {largest_stderr}"


def assert_right(result, log_evidence=None, mean=None, sd=1.0, tol=1e-3):
    """The result is reliable, meets `tol`, and agrees with the exact values that are given."""
    assert result.reliable, result.diagnostics.reasons
    if log_evidence is not None:
        assert_within(result.log_evidence, result.log_evidence_stderr, log_evidence, tol)
    if isinstance(mean, dict):
        for name, value in mean.items():
            scale = sd[name] if isinstance(sd, dict) else sd
            assert_within(result.mean[name], result.stderr[name], value, 1.5 * tol * scale)
    elif mean is not None:
        assert_within(result.mean, result.stderr, mean, 1.5 * tol * np.asarray(sd))


def integrate_quietly(*args, **kwargs):
    """`integrate`, for a problem on which a verdict of unreliable is an allowed outcome."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.UnreliableResultWarning)
        return fq.integrate(*args, **kwargs)

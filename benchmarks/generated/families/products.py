"""Products of one-dimensional densities, which the placement then rotates."""

from functools import partial

import numpy as np

from benchmarks.generated import truth
from benchmarks.generated.draws import log_uniform, signs
from benchmarks.generated.model import Model


def skewed(rng, dim):
    if rng.random() < 0.5:
        shapes = log_uniform(rng, 0.5, 8, dim)
        return _product("log-gammas", _log_gamma, shapes, signs(rng, dim))
    skews = signs(rng, dim) * rng.uniform(0.3, 0.9, dim)
    return _product("skewed hyperbolics", _hyperbolic, log_uniform(rng, 1, 5, dim), skews)


def heavy_tailed(rng, dim):
    degrees = log_uniform(rng, 2.5, 8) * np.r_[1, rng.uniform(1, 2, dim - 1)]
    name = f"Student's t, of {degrees[0]:.1f} degrees or more"
    return _product(name, _student, degrees, tail_index=degrees[0])


def kinked(rng, dim):
    if rng.random() < 0.5:
        estimates, penalties = rng.normal(0, 1.5, dim), log_uniform(rng, 0.5, 4, dim)
        return _product("lasso posteriors", _lasso, estimates, penalties)
    return _product("asymmetric Laplace densities", _check_loss, rng.uniform(0.15, 0.85, dim))


def _log_gamma(shape, side, z, xp):
    """The log of a gamma variable, at about unit scale."""
    log_ratio = side * z / np.sqrt(shape)
    return shape * (log_ratio - xp.expm1(log_ratio))


def _hyperbolic(steepness, skew, z, xp):
    return steepness * (skew * z - xp.sqrt(1 + z**2))


def _student(degrees, z, xp):
    return -(degrees + 1) / 2 * xp.log1p(z**2 / degrees)


def _lasso(estimate, penalty, z, xp):
    return -((z - estimate) ** 2) / 2 - penalty * xp.abs(z)


def _check_loss(quantile, z, xp):
    return -2 * xp.maximum(quantile * z, (quantile - 1) * z)


def _product(name, log_factor, *parameters, tail_index=np.inf):
    factors = [partial(log_factor, *own, xp=np) for own in zip(*parameters, strict=True)]
    return Model(
        f"a product of {name}",
        lambda z, xp: xp.sum(log_factor(*parameters, z, xp), axis=-1),
        truth.independent([truth.of_shape(factor) for factor in factors]),
        tail_index=tail_index,
    )

"""Standard normals, of which up to three are each shifted by a function of another."""

from functools import partial

import numpy as np

from benchmarks.generated import quadrature, truth
from benchmarks.generated.draws import log_uniform, signs
from benchmarks.generated.model import Model


def square(rng, dim):
    pairs = _count_pairs(rng, dim)
    bends = signs(rng, pairs) * log_uniform(rng, 0.2, 3, pairs)
    return _warped(f"square warps of {bends.round(2)}", dim, _parabola, bends)


def sine(rng, dim):
    pairs = _count_pairs(rng, dim)
    heights, rates = rng.uniform(1, 4, pairs), rng.uniform(0.7, 2.5, pairs)
    description = f"sine warps of heights {heights.round(1)} and rates {rates.round(1)}"
    return _warped(description, dim, _wave, heights, rates, rng.uniform(0, 2 * np.pi, pairs))


def _count_pairs(rng, dim):
    return rng.integers(1, min(dim // 2, 3) + 1)


def _parabola(bend, parent, xp):
    return bend * (parent**2 - 1)


def _wave(height, rate, phase, parent, xp):
    return height * xp.sin(rate * parent + phase)


def _warped(description, dim, shift, *parameters):
    paired = 2 * len(parameters[0])

    def log_density(z, xp):
        parents, children, rest = z[..., 0:paired:2], z[..., 1:paired:2], z[..., paired:]
        residuals = children - shift(*parameters, parents, xp)
        return -(xp.sum(parents**2 + residuals**2, axis=-1) + xp.sum(rest**2, axis=-1)) / 2

    pairs = [_pair(partial(shift, *own)) for own in zip(*parameters, strict=True)]
    exact = truth.independent([*pairs, truth.of_standard_normal(dim - paired)])
    return Model(description, log_density, exact)


def _pair(shift):
    parent, log_weights = quadrature.even(-14, 14, 2001)
    log_masses = log_weights - parent**2 / 2 + truth.LOG_2PI / 2
    variances = np.ones((len(parent), 1, 1))
    return truth.normal_given(parent, log_masses, shift(parent, np)[:, None], variances)

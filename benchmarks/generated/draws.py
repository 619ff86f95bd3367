"""The random choices that the families share."""

import numpy as np


def log_uniform(rng, lower, upper, size=None):
    return np.exp(rng.uniform(np.log(lower), np.log(upper), size))


def log_uniform_integer(rng, lower, upper):
    """Both ends are included."""
    return int(log_uniform(rng, lower, upper + 1))


def signs(rng, size=None):
    return rng.choice([-1.0, 1.0], size)


def rotation(rng, dim):
    """A uniformly distributed orthogonal matrix."""
    q, r = np.linalg.qr(rng.normal(size=(dim, dim)))
    return q * np.sign(np.diag(r))


def oblique_axes(rng, dim, aspect):
    """A matrix whose columns are orthogonal, with lengths that differ by up to `aspect` times."""
    return rotation(rng, dim) * log_uniform(rng, aspect**-0.5, aspect**0.5, dim)

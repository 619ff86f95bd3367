"""The chance that a system with normal inputs fails, in any of several ways.

Each way depends on inputs of its own, so the ways are independent.
"""

import numpy as np
from scipy import special, stats

from benchmarks.generated import quadrature, truth
from benchmarks.generated.draws import log_uniform, log_uniform_integer
from benchmarks.generated.model import Model


def several_regions(rng, dim):
    wanted, count = log_uniform(rng, 1e-7, 1e-3), log_uniform_integer(rng, 2, 12)
    ways, used = [], 0
    while len(ways) < count and used < dim:
        options = [(_half_space, 1), (_either_side, 1), (_corner, 2), (_parabolic, 2)]
        options = [(way, size) for way, size in options if used + size <= dim]
        way, size = options[rng.integers(len(options))]
        if not ways and size == dim:  # a lone way must have two regions of its own
            way, size = _either_side, 1
        fails, chance = way(rng, wanted / count * log_uniform(rng, 0.2, 2))
        ways.append((fails, slice(used, used + size), chance))
        used += size

    def happens(z, xp):
        return xp.any(xp.stack([fails(z[..., own]) for fails, own, _ in ways]), axis=0)

    probability = -np.expm1(sum(np.log1p(-chance) for *_, chance in ways))
    return Model(
        f"a chance of {probability:.1e} to fail in one of {len(ways)} ways",
        lambda z, xp: -xp.sum(z**2, axis=-1) / 2,
        truth.of_standard_normal(dim),
        event=(happens, probability),
    )


def _half_space(rng, chance):
    level = -special.ndtri(chance)
    return lambda z: z[..., 0] > level, chance


def _either_side(rng, chance):
    share = rng.uniform(0.1, 0.9)
    lower, upper = special.ndtri(share * chance), -special.ndtri((1 - share) * chance)
    return lambda z: (z[..., 0] < lower) | (z[..., 0] > upper), chance


def _corner(rng, chance):
    power = rng.uniform(0.3, 0.7)
    first, second = -special.ndtri([chance**power, chance ** (1 - power)])
    return lambda z: (z[..., 0] > first) & (z[..., 1] > second), chance


def _parabolic(rng, chance):
    """The curvature changes the chance from that asked for, by a small factor."""
    level, bend = -special.ndtri(chance), rng.uniform(-0.1, 0.3)
    across, log_weights = quadrature.even(-12, 12, 481)
    log_terms = log_weights + stats.norm.logpdf(across) + stats.norm.logsf(level + bend * across**2)
    return lambda z: z[..., 0] > level + bend * z[..., 1] ** 2, np.exp(log_terms).sum()

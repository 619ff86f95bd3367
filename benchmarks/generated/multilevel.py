"""Multilevel and state-space models of 50 to 5,000 parameters, with exact answers.

Each has two leading parameters, given which the rest can be integrated in closed form or one by
one. A product rule over those two then gives the evidence and the means.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg, special

from benchmarks.generated.draws import log_uniform, log_uniform_integer
from benchmarks.generated.integrands import Integrand
from benchmarks.generated.truth import LOG_2PI

_SCORED_LOCALS = 8  # among thousands, some would be five errors off by chance
_NEGLIGIBLE = 36.0


@dataclass(frozen=True)
class MultilevelProblem:
    """It has the interface of `Problem`. Only the `scored` means are known.

    Attributes:
        log_density: of one point, in JAX.
        given: `(a, b, scored locals) -> (log mass, their means)`, for a number a and an array b.
        ranges: of a and b, which hold all the mass. One that starts at 0 is that of a scale.
    """

    description: str
    dim: int
    log_density: Callable
    given: Callable
    ranges: np.ndarray
    nodes: int = 72

    dialect = "jax"
    f = None

    @property
    def scored(self):
        return np.r_[0, 1, np.linspace(2, self.dim - 1, _SCORED_LOCALS).astype(int)]

    @property
    def integrand(self):
        return Integrand("point", lambda x, xp: x, self.mean)

    @property
    def log_evidence(self):
        return self._truth[0]

    @property
    def mean(self):
        return self._truth[1]

    def settings(self, tol):
        return {"tol": tol}

    def target(self):
        import flowqmc as fq

        bounds = np.tile([-np.inf, np.inf], (self.dim, 1))
        bounds[:2, 0] = np.where(self.ranges[:, 0] == 0, 0, -np.inf)
        return fq.Target(self.log_density, bounds=bounds)

    @cached_property
    def _truth(self):
        ranges = self.ranges
        for _ in range(4):
            axes, log_masses, _ = self._on_grid(ranges, 24)
            is_high = log_masses > log_masses.max() - _NEGLIGIBLE
            kept = np.flatnonzero(is_high.any(axis=1)), np.flatnonzero(is_high.any(axis=0))
            padded = (
                np.r_[low, axis, high] for axis, (low, high) in zip(axes, ranges, strict=True)
            )
            ranges = [axis[[own[0], own[-1] + 2]] for axis, own in zip(padded, kept, strict=True)]
        (a, b), log_masses, means = self._on_grid(ranges, self.nodes)
        shares = special.softmax(log_masses)
        leading = shares.sum(axis=1) @ a, shares.sum(axis=0) @ b
        return special.logsumexp(log_masses), np.r_[leading, np.tensordot(shares, means)]

    def _on_grid(self, ranges, count):
        roots, weights = np.polynomial.legendre.leggauss(count)
        a, b = (low + (high - low) * (roots + 1) / 2 for low, high in ranges)
        log_masses, means = zip(
            *(self.given(own, b, self.scored[2:] - 2) for own in a), strict=True
        )
        log_weights = np.log(np.outer(weights, weights) * np.prod(np.diff(ranges) / 2))
        return (a, b), np.array(log_masses) + log_weights, np.array(means)


def generate_multilevel(family, seed, dim=None):
    build, *dims = MULTILEVEL_FAMILIES[family]
    rng = np.random.default_rng([zlib.crc32(family.encode()), seed])
    drawn_dim = log_uniform_integer(rng, *dims)
    return build(rng, dim or drawn_dim)


def group_counts(rng, dim):
    """Binomial or Poisson counts with an effect for each group, in (τ, μ, effects)."""
    effects = rng.normal(rng.normal(0, 0.7), log_uniform(rng, 0.15, 1.5), dim - 2)
    is_binomial, is_centred = rng.random(2) < 0.5
    sizes = rng.choice(rng.integers(1, 13, 3), dim - 2)
    if is_binomial:
        y = rng.binomial(sizes, special.expit(effects))
    else:
        y = rng.poisson(sizes / 4 * np.exp(effects))

    def log_likelihoods(a, y, sizes, xp):
        return y * a - sizes * (xp.logaddexp(0, a) if is_binomial else xp.exp(a) / 4)

    def log_density(x):
        import jax.numpy as jnp

        tau, mu, own = x[0], x[1], x[2:]
        a = own if is_centred else mu + tau * own
        levels = _log_normal(a, mu, tau, jnp) if is_centred else _log_normal(own, 0, 1.0, jnp)
        prior = _log_half_normal(tau, 1.0) + _log_normal(mu, 0, 2.0, jnp)
        return prior + jnp.sum(levels + log_likelihoods(a, y, sizes, jnp))

    kinds, kind_of, counts = np.unique(
        np.c_[y, sizes], axis=0, return_inverse=True, return_counts=True
    )
    eta, step = np.linspace(-10, 10, 601, retstep=True)

    def given(tau, mu, scored):
        a = mu[:, None, None] + tau * eta
        terms = log_likelihoods(a, kinds[:, :1], kinds[:, 1:], np) + _log_normal(eta, 0, 1.0, np)
        log_mass = (special.logsumexp(terms, axis=2) + np.log(step)) @ counts
        shares = special.softmax(terms[:, kind_of.ravel()[scored]], axis=2)
        means = (shares * (a if is_centred else eta)).sum(axis=2)
        return log_mass + _log_half_normal(tau, 1.0) + _log_normal(mu, 0, 2.0, np), means

    name = f"{_form(is_centred)} {'binomial' if is_binomial else 'Poisson'} counts"
    return MultilevelProblem(name, dim, log_density, given, np.array([[0, 5], [-6, 6.0]]))


def varying_slopes(rng, dim):
    """A line for each group, whose intercept and slope are correlated, in (τ₁, τ₂, pairs)."""
    groups, unit, rho = (dim - 2) // 2, log_uniform(rng, 0.03, 30), rng.uniform(-0.8, 0.8)
    is_centred, root = rng.random() < 0.5, np.linalg.cholesky([[1, rho], [rho, 1]])
    design = np.stack([np.ones((groups, 4)), rng.normal(1, 1, (groups, 4))], axis=2)
    design *= rng.random((groups, 4, 1)) < 0.7  # unequal groups
    lines = rng.normal(size=(groups, 2)) @ root.T * unit * log_uniform(rng, 0.1, 3, 2)
    y = rng.normal(np.einsum("gij,gj->gi", design, lines), unit)

    def log_density(x):
        import jax.numpy as jnp

        tau, own = x[:2], x[2:].reshape(groups, 2)
        white = own / tau @ np.linalg.inv(root).T if is_centred else own
        log_volume = groups * jnp.log(tau * np.diag(root)).sum() * is_centred
        fitted = (design * (white @ root.T * tau)[:, None]).sum(axis=2)
        prior = _log_half_normal(tau, 2 * unit).sum() + _log_normal(white, 0, 1.0, jnp).sum()
        return prior - log_volume + _log_normal(y, fitted, unit, jnp).sum()

    def given(first, second, scored):
        tau = np.c_[np.full(len(second), first), second]
        factors = tau[:, None, :, None] * root
        log_fits, means = _white_posterior(design @ factors / unit, y / unit)
        means = (factors @ means[..., None])[..., 0] if is_centred else means
        log_mass = log_fits.sum(axis=1) - y.size * np.log(unit)
        return log_mass + _log_half_normal(tau, 2 * unit).sum(axis=1), _rows(means)[:, scored]

    name, ranges = f"{_form(is_centred)} varying slopes", np.array([[0, 18 * unit]] * 2)
    return MultilevelProblem(name, 2 + 2 * groups, log_density, given, ranges)


def state_space(rng, dim):
    """An autoregression that is seen with noise, in (its step's sd, the noise's sd, states)."""
    length, unit = dim - 2, log_uniform(rng, 0.03, 30)
    phi = 1 - log_uniform(rng, 0.01, 0.7)
    band = np.array([np.ones(length), np.full(length, -phi)])
    states = linalg.solve_banded((1, 0), band, rng.normal(size=length))
    y = unit * rng.normal(log_uniform(rng, 0.1, 2) * states)

    def log_density(x):
        import jax.numpy as jnp

        own = x[2:]
        steps = _log_normal(own, phi * jnp.append(0, own[:-1]), x[0], jnp)
        return _log_half_normal(x[:2], 2 * unit).sum() + jnp.sum(
            steps + _log_normal(y, own, x[1], jnp)
        )

    diagonal = np.r_[np.full(length - 1, 1 + phi**2), 1]
    precisions, axes = linalg.eigh_tridiagonal(diagonal, band[1, 1:])
    turned = y @ axes

    def given(step, noise, scored):
        signal = step**2 / precisions
        total = signal + noise[:, None] ** 2
        log_mass = _log_normal(turned, 0, np.sqrt(total), np).sum(axis=1)
        prior = _log_half_normal(step, 2 * unit) + _log_half_normal(noise, 2 * unit)
        return log_mass + prior, signal / total * turned @ axes[scored].T

    name, ranges = f"an autoregression of {phi:.2f}", np.array([[0, 18 * unit]] * 2)
    return MultilevelProblem(name, dim, log_density, given, ranges, nodes=160)


def crossed_effects(rng, dim):
    """Normal data with an effect of each of two factors, in (τ₁, τ₂, effects)."""
    unit, is_centred = log_uniform(rng, 0.03, 30), rng.random() < 0.5
    factor_of = (np.arange(dim - 2) >= rng.integers(6, dim // 2)).astype(int)
    cells = np.transpose([rng.choice(np.flatnonzero(factor_of == k), 3 * dim) for k in (0, 1)])
    effects = rng.normal(0, unit * log_uniform(rng, 0.1, 3, 2)[factor_of])
    y, design = rng.normal(effects[cells].sum(axis=1), unit), np.eye(dim - 2)[cells].sum(axis=1)

    def log_density(x):
        import jax.numpy as jnp

        tau, own = x[:2][factor_of], x[2:]
        levels = _log_normal(own, 0, tau if is_centred else 1.0, jnp).sum()
        fitted = (own if is_centred else tau * own)[cells].sum(axis=1)
        return (
            _log_half_normal(x[:2], 2 * unit).sum()
            + levels
            + _log_normal(y, fitted, unit, jnp).sum()
        )

    def given(first, second, scored):
        tau = np.c_[np.full(len(second), first), second]
        log_fits, means = _white_posterior(design * tau[:, None, factor_of] / unit, y / unit)
        log_mass = log_fits - y.size * np.log(unit) + _log_half_normal(tau, 2 * unit).sum(axis=1)
        return log_mass, (means * tau[:, factor_of] if is_centred else means)[:, scored]

    name, ranges = f"{_form(is_centred)} crossed effects", np.array([[0, 18 * unit]] * 2)
    return MultilevelProblem(name, dim, log_density, given, ranges)


MULTILEVEL_FAMILIES = {
    "group_counts": (group_counts, 50, 5000),
    "varying_slopes": (varying_slopes, 50, 5000),
    "state_space": (state_space, 50, 5000),
    "crossed_effects": (crossed_effects, 50, 150),
}


def _white_posterior(design, y):
    """The log evidence and the mean of standard normals z, given y ~ N(design z, 1)."""
    precision = design.mT @ design + np.eye(design.shape[-1])
    natural = design.mT @ y[..., None]
    means = np.linalg.solve(precision, natural)
    fit = (means * natural).sum(axis=(-2, -1)) - np.linalg.slogdet(precision)[1]
    return fit / 2 + _log_normal(y, 0, 1.0, np).sum(axis=-1), means[..., 0]


def _log_normal(x, mean, sd, xp):
    return -(((x - mean) / sd) ** 2) / 2 - xp.log(sd) - LOG_2PI / 2


def _log_half_normal(x, sd):
    return _log_normal(x, 0, sd, np) + np.log(2)


def _rows(array):
    return array.reshape(len(array), -1)


def _form(is_centred):
    return "centred" if is_centred else "non-centred"

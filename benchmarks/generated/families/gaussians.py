"""Gaussians: plain, cut by bounds or by a wall, and as narrow likelihoods under wide priors."""

import numpy as np
from scipy import stats

from benchmarks.generated import priors, quadrature, truth
from benchmarks.generated.draws import log_uniform, oblique_axes, signs
from benchmarks.generated.model import Model


def correlated(rng, dim):
    aspect = log_uniform(rng, 1, 100)
    axes = oblique_axes(rng, dim, aspect)
    log_density, log_mass = _quadratic(axes @ axes.T)
    exact = truth.of_normal(log_mass, np.zeros(dim), axes @ axes.T)
    return Model(f"a Gaussian of aspect up to {aspect:.0f}", log_density, exact, rotates=False)


def bounded(rng, dim):
    """The coordinates share one factor, so they are independent truncated normals given it."""
    loadings = signs(rng, dim) * rng.uniform(0.3, 0.98, dim)
    residuals = np.sqrt(1 - loadings**2)
    cut = rng.integers(1, min(dim, 6) + 1)
    bounds = np.tile([-np.inf, np.inf], (dim, 1))
    for k in range(cut):
        lower, width = rng.uniform(-2.5, 0.5), rng.choice([np.inf, rng.uniform(1.5, 6)])
        bounds[k] = np.sort(signs(rng) * np.array([lower, lower + width]))

    log_density, log_mass = _quadratic(np.outer(loadings, loadings) + np.diag(residuals**2))
    factor, log_weights = quadrature.even(-12, 12, 601)
    log_masses = log_mass + log_weights + stats.norm.logpdf(factor)
    exact = truth.of_truncated_normals(log_masses, np.outer(factor, loadings), residuals, bounds)
    return Model(f"a Gaussian with {cut} bounded", log_density, exact, bounds=bounds)


def walled(rng, dim):
    wall = rng.uniform(-2, 1)

    def log_density(z, xp):
        return xp.where(z[..., 0] > wall, -xp.sum(z**2, axis=-1) / 2, -xp.inf)

    support = [(wall, np.inf)] + [(-np.inf, np.inf)] * (dim - 1)
    log_mass = np.array([dim / 2 * truth.LOG_2PI])
    exact = truth.of_truncated_normals(log_mass, np.zeros((1, dim)), 1.0, support)
    return Model(f"a Gaussian that is zero below {wall:.2f} sd", log_density, exact)


def under_wide_priors(rng, dim):
    axes = oblique_axes(rng, dim, log_uniform(rng, 1, 30))
    covariance, ratio = axes @ axes.T, log_uniform(rng, 100, 1e5)
    widths = np.sqrt(np.diag(covariance)) * ratio * log_uniform(rng, 0.5, 2, dim)
    # A uniform prior ends at least 10 sd from the peak, so it cuts off nothing.
    is_flat, centres = rng.random(dim) < rng.random(), widths * rng.uniform(-0.8, 0.8, dim)
    chosen = [
        priors.uniform(centre - width, centre + width) if flat else priors.normal(centre, width)
        for flat, centre, width in zip(is_flat, centres, widths, strict=True)
    ]

    prior_precision = np.where(is_flat, 0, widths**-2.0)
    posterior = np.linalg.inv(np.linalg.inv(covariance) + np.diag(prior_precision))
    mean = posterior @ (prior_precision * centres)
    log_likelihood, _ = _quadratic(covariance)
    log_prior = sum(prior.in_scipy().logpdf(m) for prior, m in zip(chosen, mean, strict=True))
    log_evidence = log_prior + log_likelihood(mean, np) + _quadratic(posterior)[1]
    exact = truth.of_normal(log_evidence, mean, posterior)
    return Model(f"priors {ratio:.0f} times too wide", log_likelihood, exact, priors=chosen)


def _quadratic(covariance):
    """A Gaussian log density that is 0 at its peak, and the log of its integral."""
    whitening = np.linalg.inv(np.linalg.cholesky(covariance))
    log_mass = np.linalg.slogdet(2 * np.pi * covariance)[1] / 2
    return lambda z, xp: -xp.sum((z @ whitening.T) ** 2, axis=-1) / 2, log_mass

"""Parameters of which the data fix only the product or the sum."""

import numpy as np
from scipy import stats

from benchmarks.generated import priors, quadrature, truth
from benchmarks.generated.draws import log_uniform
from benchmarks.generated.model import Model


def product(rng, dim):
    """A gain a times signals b: a hyperbola, with a second branch unless the priors forbid it."""
    noise, centres = log_uniform(rng, 0.05, 0.5), rng.uniform(0, 2) * rng.uniform(0, 1, dim)
    actual = rng.normal(centres)
    y = rng.normal(actual[0] * actual[1:], noise)

    def log_likelihood(z, xp):
        return -xp.sum((y - z[..., :1] * z[..., 1:]) ** 2, axis=-1) / (2 * noise**2)

    a, log_weights = quadrature.even(-12, 12, 6001)
    gram = (a[:, None, None] / noise) ** 2 * np.eye(dim - 1)
    log_fits, *moments = truth.linear_posterior(gram, np.outer(a, y) / noise**2, centres[1:], 1.0)
    log_masses = log_weights + stats.norm.logpdf(a, centres[0]) + log_fits - y @ y / (2 * noise**2)
    return Model(
        f"a·b measured to {noise:.2f}",
        log_likelihood,
        truth.normal_given(a, log_masses, *moments),
        priors=[priors.normal(centre, 1) for centre in centres],
    )


def total(rng, dim):
    """Pairs of positive parameters: thin straight ridges that end at the priors' edges."""
    pairs = dim // 2
    noises = log_uniform(rng, 0.003, 0.1, pairs)
    options = [priors.uniform(0, rng.uniform(0.5, 2)), priors.Prior("HalfNormal", (0.5,))]
    a_priors = [options[k] for k in rng.integers(2, size=pairs)]
    actual = [prior.in_scipy().ppf(rng.random()) + rng.random() for prior in a_priors]
    y = rng.normal(actual, noises)

    def log_likelihood(z, xp):
        sums = z[..., 0 : 2 * pairs : 2] + z[..., 1 : 2 * pairs : 2]
        return -xp.sum(((y - sums) / noises) ** 2, axis=-1) / 2

    blocks = [_pair(*own) for own in zip(a_priors, y, noises, strict=True)]
    chosen = [prior for a_prior in a_priors for prior in (a_prior, priors.uniform(0, 1))]
    if dim % 2:  # a parameter that the data say nothing about
        blocks.append(truth.of_normal(0.0, np.zeros(1), np.eye(1)))
        chosen.append(priors.normal(0, 1))
    description = f"a + b measured to {noises.round(3)}"
    return Model(description, log_likelihood, truth.independent(blocks), priors=chosen)


def _pair(a_prior, y, noise):
    """Given a, b is a normal that its uniform prior truncates."""
    distribution = a_prior.in_scipy()
    end = min(distribution.support()[1], y + 12 * noise)
    edges = np.linspace(0, end, int(end / noise) + 2)
    a, log_weights = (part.ravel() for part in quadrature.panels(edges[:-1], np.diff(edges)))
    log_masses = log_weights + distribution.logpdf(a) + np.log(noise) + truth.LOG_2PI / 2
    return truth.of_truncated_normals(log_masses, y - a[:, None], noise, [(0, 1)], nodes=a)

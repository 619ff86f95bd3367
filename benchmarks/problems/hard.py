"""Inputs on which a fit has missed mass. `HARD_INPUTS` maps each name to its builder."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions
from scipy import special, stats

import flowqmc as fq
from benchmarks.generated import priors
from benchmarks.generated.families.hierarchies import Hierarchy
from benchmarks.generated.families.searches import period_search
from benchmarks.problems import kepler


@dataclass(frozen=True)
class HardInput:
    """What `integrate` is given, and what it should find.

    Attributes:
        headline: a function that picks one number from `result.mean`, and that number's exact
            value, where log Z alone would not show the failure.
        log_evidence_error: the standard error of `log_evidence`, where that is not exact.
    """

    target: fq.Target
    log_evidence: float
    f: Callable | None = None
    settings: dict = field(default_factory=lambda: {"tol": 1e-2})
    headline: tuple[Callable, float] | None = None
    log_evidence_error: float = 1e-9


def narrow_second_mode(dim, distance, xp):
    """0.7 N(0, I) + 0.3 N(m, 0.5² I), with m on the diagonal."""

    def log_density(x):
        x = xp.asarray(x)
        wide = np.log(0.7) - xp.sum(x**2, axis=-1) / 2
        narrow = np.log(0.3 * 2**dim) - 2 * xp.sum((x - distance / dim**0.5) ** 2, axis=-1)
        return xp.logaddexp(wide, narrow) - dim / 2 * np.log(2 * np.pi)

    return HardInput(fq.Target(log_density, dim, vectorized=xp is np), 0.0)


def short_period():
    """A narrow peak at 3.52 holds the mass, and a broad one near 400 is far easier to find."""
    rng = np.random.default_rng(0)
    t = np.sort(rng.uniform(-550, 550, 60))
    y = 7 * np.sin(2 * np.pi * t / 3.52 + 1) + 4 * np.sin(2 * np.pi * t / 400)
    y += rng.normal(0, 3, 60)
    model = period_search(t, y, 3.0, np.ones((60, 1)), (1.25, 1e4), prior_sd=10.0)
    target = fq.Target.from_prior(
        {name: prior.in_scipy() for name, prior in zip("PABC", model.priors, strict=True)},
        lambda p: model.log_density(np.stack([p[name] for name in "PABC"], axis=-1), np),
        vectorized=True,
    )
    period = (lambda mean: mean["P"], model.truth.mean[0])
    return HardInput(target, model.truth.log_evidence, headline=period)


def planets(count):
    survey = kepler.Survey.simulate(count)
    target = fq.Target.from_prior(
        survey.priors, survey.log_likelihood, periodic=survey.angles, vectorized=True
    )
    error = kepler.LOG_EVIDENCE_ERROR
    return HardInput(target, kepler.LOG_EVIDENCE[count], log_evidence_error=error)


def twenty_regions(dim=20, level=5.33):
    return HardInput(
        fq.Target(lambda z: -jnp.sum(z**2) / 2, dim),
        dim / 2 * np.log(2 * np.pi),
        f=lambda z: z.max() > level,
        settings={"rtol": 2e-2},
        headline=(lambda mean: mean, -np.expm1(dim * special.log_ndtr(level))),
    )


def centred_hierarchy():
    y, s = np.array([-1.65, -3.17, -2.41, -1.93]), np.array([1.13, 0.81, 1.34, 1.07])
    model = Hierarchy(y, s, priors.Prior("HalfCauchy", (3.0,))).centred()
    target = fq.Target(
        lambda x: model.log_density(np.asarray(x), np), bounds=model.bounds, vectorized=True
    )
    return HardInput(target, model.truth.log_evidence)


def non_centred_hierarchy():
    y, s = np.array([1.9, -0.4, 0.8, 2.7, 1.1]), np.array([1.2, 0.9, 1.0, 1.4, 0.8])

    def model():
        mu = numpyro.sample("mu", distributions.Normal(0, 10))
        tau = numpyro.sample("tau", distributions.HalfNormal(3))
        with numpyro.plate("groups", len(y)):
            eta = numpyro.sample("eta", distributions.Normal())
            numpyro.sample("y", distributions.Normal(mu + tau * eta, s), obs=y)

    exact = Hierarchy(y, s, priors.Prior("HalfNormal", (3.0,))).non_centred().truth
    return HardInput(fq.Target.from_numpyro(model), exact.log_evidence, settings={"tol": 1e-3})


def rotated_curved_tail(dim=5, distance=2.0):
    """A correlated Gaussian with its first coordinate positive, and given by its logarithm."""
    covariance, rotation = 0.9 + 0.1 * np.eye(dim), _rotation(dim)
    precision = np.linalg.inv(covariance)

    def log_density(x):
        z = jnp.asarray(x) @ rotation
        offset = z.at[0].set(jnp.exp(z[0])) - distance
        return z[0] - offset @ precision @ offset / 2

    log_evidence = np.linalg.slogdet(2 * np.pi * covariance)[1] / 2 + special.log_ndtr(distance)
    return HardInput(fq.Target(log_density, dim), log_evidence, settings={"tol": 5e-3})


def rotated_skewed_wave():
    """Logs of gamma variables, of which the second is shifted by a sine of the first."""
    shapes, rotation = np.array([1.0, 4.0, 1.5, 2.0, 3.0]), _rotation(5)

    def log_density(x):
        z = jnp.asarray(x) @ rotation
        z = z.at[1].add(-1.5 * jnp.sin(1.5 * z[0]))
        return jnp.sum(shapes * z - jnp.exp(z))

    return HardInput(fq.Target(log_density, 5), special.gammaln(shapes).sum())


def eggbox():
    """108 peaks, most of which the faces of the box cut."""

    def log_likelihood(x):
        return (2 + np.prod(np.cos(np.asarray(x) / 2), axis=-1)) ** 5

    # The midpoint rule on one period of a periodic function converges geometrically.
    axis = (np.arange(100) + 0.5) * 2 * np.pi / 100
    grid = np.stack(np.meshgrid(axis, axis, axis), axis=-1)
    log_evidence = special.logsumexp(log_likelihood(grid)) - 3 * np.log(len(axis))
    box = [(0, 10 * np.pi)] * 3
    target = fq.Target(
        lambda x: log_likelihood(x) - 3 * np.log(10 * np.pi), bounds=box, vectorized=True
    )
    return HardInput(target, log_evidence)


def five_unlabelled_means(prior_sd=20.0):
    """The clusters lie so far apart that only the 120 relabellings of one assignment count."""
    clusters = np.random.default_rng(0).normal([-27, -13, 0, 14, 29], 1, (10, 5)).T
    y, count = clusters.ravel(), len(clusters)

    def log_density(means):
        means = np.asarray(means)
        log_terms = stats.norm.logpdf(y, means[..., None]) - np.log(count)
        log_prior = stats.norm.logpdf(means, 0, prior_sd).sum(axis=-1)
        return log_prior + special.logsumexp(log_terms, axis=-2).sum(axis=-1)

    size = clusters.shape[1]
    marginal = stats.multivariate_normal(cov=np.eye(size) + prior_sd**2)
    log_one_mode = marginal.logpdf(clusters).sum() - len(y) * np.log(count)
    return HardInput(
        fq.Target(log_density, count, vectorized=True),
        log_one_mode + np.log(math.factorial(count)),
        headline=(lambda mean: mean[0], y.mean() * size / (size + prior_sd**-2)),
    )


def underflowing_sum(dim=40, sd=0.05):
    """Written naively, so that it is -inf in nearly all of the box."""

    def log_density(x):
        a, b = (-np.sum((np.asarray(x) - m) ** 2, axis=-1) / (2 * sd**2) for m in (-0.02, 0.03))
        with np.errstate(divide="ignore"):
            return np.log(np.exp(a) + np.exp(b))

    target = fq.Target(log_density, bounds=[(-1, 1)] * dim, vectorized=True)
    return HardInput(target, np.log(2) + dim / 2 * np.log(2 * np.pi * sd**2))


def many_modes_in_a_hurry(concentration=8.0):
    """48 modes on a torus, a point at a time, and ten seconds."""

    def log_density(x):
        return concentration * np.cos(np.asarray(x) * [4, 4, 3] - 1).sum()

    return HardInput(
        fq.Target(log_density, bounds=[(0, 2 * np.pi)] * 3, periodic=[0, 1, 2]),
        3 * np.log(2 * np.pi * special.i0(concentration)),
        settings={"tol": 1e-2, "max_seconds": 10},
    )


def _rotation(dim):
    return np.linalg.qr(np.random.default_rng(1).normal(size=(dim, dim)))[0]


HARD_INPUTS = {
    "second_mode_6d_jax": partial(narrow_second_mode, 6, 8.0, jnp),
    "second_mode_6d_numpy": partial(narrow_second_mode, 6, 8.0, np),
    "second_mode_3d_jax": partial(narrow_second_mode, 3, 6.0, jnp),
    "second_mode_3d_numpy": partial(narrow_second_mode, 3, 6.0, np),
    "short_period": short_period,
    "one_planet": partial(planets, 1),
    "two_planets": partial(planets, 2),
    "twenty_regions": twenty_regions,
    "centred_hierarchy": centred_hierarchy,
    "rotated_curved_tail": rotated_curved_tail,
    "rotated_skewed_wave": rotated_skewed_wave,
    "non_centred_hierarchy": non_centred_hierarchy,
    "eggbox": eggbox,
    "five_unlabelled_means": five_unlabelled_means,
    "underflowing_sum": underflowing_sum,
    "many_modes_in_a_hurry": many_modes_in_a_hurry,
}

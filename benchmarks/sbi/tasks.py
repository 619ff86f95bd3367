"""The ten tasks in NumPy: priors, simulators and, for five of them, likelihoods.

Every function takes a batch of parameters (n, dim). The data folder holds one `<task>.npz` each.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from scipy import special, stats

SIMULATION_SEED = 2
NAMES = (
    "gaussian_linear",
    "gaussian_linear_uniform",
    "gaussian_mixture",
    "two_moons",
    "slcp",
    "slcp_distractors",
    "bernoulli_glm",
    "bernoulli_glm_raw",
    "sir",
    "lotka_volterra",
)


@dataclass(frozen=True)
class Uniform:
    dim: int
    edge: float

    @property
    def bounds(self):
        return [(-self.edge, self.edge)] * self.dim

    def sample(self, n, rng):
        return rng.uniform(-self.edge, self.edge, (n, self.dim))

    def log_prob(self, theta):
        return np.full(len(theta), -self.dim * np.log(2 * self.edge))


@dataclass(frozen=True)
class Normal:
    mean: np.ndarray
    covariance: np.ndarray

    @property
    def bounds(self):
        return [(-np.inf, np.inf)] * len(self.mean)

    def sample(self, n, rng):
        return rng.multivariate_normal(self.mean, self.covariance, n, method="cholesky")

    def log_prob(self, theta):
        return np.atleast_1d(stats.multivariate_normal(self.mean, self.covariance).logpdf(theta))


class LogNormal(Normal):
    @property
    def bounds(self):
        return [(0, np.inf)] * len(self.mean)

    def sample(self, n, rng):
        return np.exp(super().sample(n, rng))

    def log_prob(self, theta):
        return super().log_prob(np.log(theta)) - np.log(theta).sum(1)


@dataclass(frozen=True)
class Task:
    prior: Uniform | Normal
    simulator: Callable  # (theta, rng) -> x
    log_likelihood: Callable | None  # (theta, one observation) -> (n,)
    observations: np.ndarray
    references: np.ndarray

    def simulate(self, n, seed=SIMULATION_SEED):
        rng = np.random.default_rng(seed)
        theta = self.prior.sample(n, rng)
        return theta, self.simulator(theta, rng)


def load_task(folder: Path, name: str) -> Task:
    with np.load(Path(folder) / f"{name}.npz") as file:
        data = {key: file[key].astype(float) for key in file}
    return Task(*_define(name, data), data["observation"], data["reference_samples"])


def _define(name, data):
    if name.startswith("bernoulli_glm"):
        prior = Normal(np.zeros(10), np.linalg.inv(data["prior_precision"]))
        design = data["design_matrix"]
        if name.endswith("raw"):
            return prior, partial(spikes, design), None
        return prior, partial(spike_summary, design), partial(spike_summary_likelihood, design)
    sir_prior = LogNormal(np.log([0.4, 0.125]), np.diag([0.5, 0.2]) ** 2)
    predation_prior = LogNormal(np.array([-0.125, -3, -0.125, -3]), 0.25 * np.eye(4))
    return {
        "gaussian_linear": (Normal(np.zeros(10), 0.1 * np.eye(10)), gaussian_linear, None),
        "gaussian_linear_uniform": (Uniform(10, 1), gaussian_linear, None),
        "gaussian_mixture": (Uniform(2, 10), gaussian_mixture, gaussian_mixture_likelihood),
        "two_moons": (Uniform(2, 1), two_moons, two_moons_likelihood),
        "slcp": (Uniform(5, 3), slcp, slcp_likelihood),
        "slcp_distractors": (Uniform(5, 3), partial(slcp_distractors, data), None),
        "sir": (sir_prior, sir, sir_likelihood),
        "lotka_volterra": (predation_prior, lotka_volterra, None),
    }[name]


def gaussian_linear(theta, rng):
    return rng.normal(theta, np.sqrt(0.1))


def gaussian_mixture(theta, rng):
    return rng.normal(theta, rng.choice([1.0, 0.1], (len(theta), 1)))


def gaussian_mixture_likelihood(theta, x):
    wide, narrow = (stats.norm.logpdf(x, theta, scale).sum(1) for scale in (1.0, 0.1))
    return np.logaddexp(wide, narrow) - np.log(2)


def _moon_centre(theta):
    a, b = theta.T / np.sqrt(2)
    return np.column_stack([0.25 - np.abs(a + b), b - a])


def two_moons(theta, rng):
    angle = rng.uniform(-np.pi / 2, np.pi / 2, len(theta))
    radius = rng.normal(0.1, 0.01, (len(theta), 1))
    return _moon_centre(theta) + radius * np.column_stack([np.cos(angle), np.sin(angle)])


def two_moons_likelihood(theta, x):
    u, v = (x - _moon_centre(theta)).T
    radius = np.hypot(u, v)
    return np.where(u > 0, stats.norm.logpdf(radius, 0.1, 0.01) - np.log(np.pi * radius), -np.inf)


def _slcp_factor(theta):
    """The entries a, b, c of the covariance's Cholesky factor [[a, 0], [b, c]], each (n, 1)."""
    first, second = theta[:, 2:3] ** 2, theta[:, 3:4] ** 2
    a = np.sqrt(first**2 + 1e-6)
    b = np.tanh(theta[:, 4:]) * first * second / a
    return a, b, np.sqrt(second**2 + 1e-6 - b**2)


def slcp(theta, rng):
    a, b, c = _slcp_factor(theta)
    u, v = rng.normal(size=(2, len(theta), 4))
    return np.stack([theta[:, :1] + a * u, theta[:, 1:2] + b * u + c * v], axis=2).reshape(-1, 8)


def slcp_likelihood(theta, x):
    a, b, c = _slcp_factor(theta)
    u = (x[0::2] - theta[:, :1]) / a
    v = (x[1::2] - theta[:, 1:2] - b * u) / c
    return (-(u**2 + v**2) / 2 - np.log(2 * np.pi * a * c)).sum(1)


def slcp_distractors(data, theta, rng):
    n = len(theta)
    informative = slcp(theta, rng)
    component = rng.integers(20, size=n)
    noise = rng.normal(size=(n, 92)) / np.sqrt(rng.chisquare(2, (n, 1)) / 2)
    for k, factor in enumerate(data["distractor_scale_tril"]):
        noise[component == k] = data["distractor_loc"][k] + noise[component == k] @ factor.T
    return np.hstack([informative, noise])[:, data["permutation"].astype(int)]


def spikes(design, theta, rng):
    return rng.binomial(1, special.expit(theta @ design.T)).astype(float)


def spike_summary(design, theta, rng):
    return spikes(design, theta, rng) @ design


def spike_summary_likelihood(design, theta, x):
    return theta @ x - np.logaddexp(0, theta @ design.T).sum(1)


def _observe_ode(slope, state, step, steps_between):
    """The state at ten equally spaced times from zero, by RK4, on a new last axis."""
    seen = [state]
    for _ in range(9):
        for _ in range(steps_between):
            a = slope(state)
            b = slope(state + step / 2 * a)
            c = slope(state + step / 2 * b)
            state = state + step / 6 * (a + 2 * (b + c) + slope(state + step * c))
        seen.append(state)
    return np.stack(seen, axis=-1)


def _infected_share(theta):
    beta, gamma = theta.T

    def slope(state):
        infections = beta * state[0] * state[1]
        return np.stack([-infections, infections - gamma * state[1]])

    start = np.outer([1 - 1e-6, 1e-6], np.ones(len(theta)))
    with np.errstate(all="ignore"):  # the steps blow up far outside the prior's mass
        return np.clip(_observe_ode(slope, start, 0.25, 68)[1], 0, 1)


def sir(theta, rng):
    return rng.binomial(1000, _infected_share(theta)).astype(float)


def sir_likelihood(theta, x):
    return stats.binom.logpmf(x, 1000, _infected_share(theta)).sum(1)


def lotka_volterra(theta, rng):
    alpha, beta, gamma, delta = theta.T

    def slope(logs):
        prey, predators = np.exp(logs)
        return np.stack([alpha - beta * predators, delta * prey - gamma])

    start = np.outer([np.log(30), 0], np.ones(len(theta)))
    logs = np.hstack(_observe_ode(slope, start, 0.025, 84))
    return np.exp(rng.normal(np.clip(logs, np.log(1e-10), np.log(1e4)), 0.1))

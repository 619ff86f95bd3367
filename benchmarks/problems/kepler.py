"""Planets in 120 simulated radial velocities, with a reference for the evidence.

    python -m benchmarks.problems.kepler

The reference is told the orbits that made the data, so it has nothing to search for. The signals
are strong enough that no other peak matters.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

ORBIT_PRIORS = {
    "period": stats.loguniform(1.25, 1e4),
    "amplitude": stats.loguniform(0.5, 100),
    "eccentricity": stats.uniform(0, 0.9),
    "periastron": stats.uniform(0, 2 * np.pi),
    "phase": stats.uniform(0, 2 * np.pi),
}
STAR_PRIORS = {"offset": stats.norm(0, 20), "jitter": stats.halfnorm(scale=5)}
ORBITS = ((42.4, 14.0, 0.3, 2.6, 3.4), (11.7, 8.0, 0.35, 3.5, 2.8))
STAR = (3.0, 1.5)
LOG_EVIDENCE = {1: -296.6818, 2: -331.0806}  # by the number of planets, as printed by this module
LOG_EVIDENCE_ERROR = 8e-4


@dataclass(frozen=True)
class Survey:
    planets: int
    times: np.ndarray
    errors: np.ndarray
    velocities: np.ndarray

    @classmethod
    def simulate(cls, planets):
        rng = np.random.default_rng(planets)
        times, errors = np.sort(rng.uniform(-400, 400, 120)), rng.uniform(1.5, 2.5, 120)
        signal = sum(velocity(times, *orbit) for orbit in ORBITS[:planets])
        return cls(planets, times, errors, rng.normal(STAR[0] + signal, np.hypot(errors, STAR[1])))

    @property
    def priors(self):
        planets = range(self.planets)
        return {f"{n}{k}": p for k in planets for n, p in ORBIT_PRIORS.items()} | STAR_PRIORS

    @property
    def angles(self):
        return [name for name in self.priors if name.startswith(("periastron", "phase"))]

    def log_likelihood(self, parameters):
        p = {name: np.asarray(value)[..., None] for name, value in parameters.items()}
        orbits = ([p[f"{name}{k}"] for name in ORBIT_PRIORS] for k in range(self.planets))
        fitted = p["offset"] + sum(velocity(self.times, *orbit) for orbit in orbits)
        variances = self.errors**2 + p["jitter"] ** 2
        terms = (self.velocities - fitted) ** 2 / variances + np.log(2 * np.pi * variances)
        return -terms.sum(axis=-1) / 2


def velocity(times, period, amplitude, eccentricity, periastron, phase):
    mean_anomaly = 2 * np.pi * times / period + phase
    anomaly = mean_anomaly + 0.85 * eccentricity * np.sign(np.sin(mean_anomaly))
    for _ in range(6):  # Newton's method on Kepler's equation
        excess = anomaly - eccentricity * np.sin(anomaly) - mean_anomaly
        anomaly = anomaly - excess / (1 - eccentricity * np.cos(anomaly))
    stretch = np.sqrt((1 + eccentricity) / (1 - eccentricity))
    true_anomaly = 2 * np.arctan(stretch * np.tan(anomaly / 2))
    return amplitude * (np.cos(true_anomaly + periastron) + eccentricity * np.cos(periastron))


def reference(survey, batches):
    """Log Z and its standard error, by adaptive importance sampling from the true orbits."""
    rng = np.random.default_rng(0)
    mean = np.r_[np.ravel(ORBITS[: survey.planets]), STAR]
    covariance = np.diag(np.r_[[3e-3, 0.3, 0.02, 0.05, 0.05] * survey.planets, 0.3, 0.3] ** 2)

    def weighted_draws():
        proposal = stats.multivariate_t(mean, covariance, df=6, seed=rng)
        x = proposal.rvs(4000)
        priors = zip(survey.priors.values(), x.T, strict=True)
        log_weights = sum(prior.logpdf(column) for prior, column in priors) - proposal.logpdf(x)
        inside = np.isfinite(log_weights)
        named = dict(zip(survey.priors, x[inside].T, strict=True))
        log_weights[inside] += survey.log_likelihood(named)
        return x, log_weights

    for _ in range(6):
        x, log_weights = weighted_draws()
        weights = special.softmax(log_weights)
        mean, covariance = weights @ x, np.cov(x.T, aweights=weights)
    log_weights = np.concatenate([weighted_draws()[1] for _ in range(batches)])
    log_mass = special.logsumexp(log_weights) - np.log(len(log_weights))
    relabellings = math.factorial(survey.planets)
    return log_mass + np.log(relabellings), stats.sem(np.exp(log_weights - log_mass))


if __name__ == "__main__":
    for count in LOG_EVIDENCE:
        print(count, "planets: {:.4f} ± {:.4f}".format(*reference(Survey.simulate(count), 250)))

"""Black-box problems: SciPy priors and vectorised NumPy likelihoods that count their calls.

flowqmc and its peers run this same code, so it imports nothing but NumPy and SciPy.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from scipy import integrate, special, stats

from benchmarks.problems.files import read_data

WITH_DATA = ("eight_schools", "gp_regression", "lotka_volterra")
NAMES = (*WITH_DATA, "warped")
DENSITIES = ("bananas10", "mixture30")

_MU_PRIOR, _TAU_PRIOR = stats.norm(0, 5), stats.halfcauchy(scale=5)  # of eight_schools


@dataclasses.dataclass
class BlackBox:
    """Independent scalar priors, and a likelihood from a dict of (n,) arrays to an (n,) array."""

    priors: dict
    function: Callable
    log_evidence: float | None = None  # where it is known exactly
    calls: int = 0  # points evaluated so far, in this process

    def log_likelihood(self, parameters):
        # Far out in a prior the arithmetic overflows, where the likelihood is as good as zero.
        with np.errstate(all="ignore"):
            values = self.function({name: np.asarray(parameters[name]) for name in self.priors})
        self.calls += len(values)
        return np.where(np.isnan(values), -np.inf, values)

    def log_likelihood_of_rows(self, points):
        """The same for an (n, dim) array, with columns in the order of `priors`."""
        return self.log_likelihood(dict(zip(self.priors, np.atleast_2d(points).T, strict=True)))

    def target(self):
        import flowqmc as fq

        return fq.Target.from_prior(self.priors, self.log_likelihood, vectorized=True)


def load(name, folder):
    """Build one of `NAMES` or `DENSITIES`, with its counter at zero."""
    builders = {
        f.__name__: f
        for f in (eight_schools, gp_regression, lotka_volterra, warped, bananas10, mixture30)
    }
    if name not in builders:
        raise ValueError(f"Unknown problem {name!r}; choose from {', '.join(builders)}.")
    return builders[name](read_data(name, folder)) if name in WITH_DATA else builders[name]()


def _log_normal(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi)


def _columns(parameters, stem, count):
    return np.column_stack([parameters[f"{stem}{k}"] for k in range(count)])


def eight_schools(data):
    y, sigma = data["y"], data["sigma"]
    priors = {f"z{j}": stats.norm() for j in range(len(y))}
    priors |= {"mu": _MU_PRIOR, "tau": _TAU_PRIOR}

    def log_likelihood(p):
        theta = p["mu"][:, None] + p["tau"][:, None] * _columns(p, "z", len(y))
        return _log_normal(y, theta, sigma).sum(axis=1)

    return BlackBox(priors, log_likelihood, float(np.log(eight_schools_moment(data, 0))))


def eight_schools_moment(data, power):
    """The evidence times E[tau^power], by quadrature: given tau, everything else is Gaussian."""

    def integrand(tau):
        covariance = np.diag(data["sigma"] ** 2 + tau**2) + _MU_PRIOR.var()
        likelihood = stats.multivariate_normal.pdf(data["y"], cov=covariance)
        return tau**power * _TAU_PRIOR.pdf(tau) * likelihood

    return integrate.quad(integrand, 0, np.inf, epsabs=0, epsrel=1e-12)[0]


def gp_regression(data):
    x, y = data["x"], data["y"]
    squared_distances = (x[:, None] - x) ** 2
    priors = {
        "rho": stats.gamma(25, scale=1 / 4),
        "alpha": stats.halfnorm(scale=2),
        "sigma": stats.halfnorm(scale=1),
    }

    def log_likelihood(p):
        # Unlike a Cholesky factor, an eigendecomposition exists however small sigma is.
        correlations = np.exp(-squared_distances / (2 * p["rho"][:, None, None] ** 2))
        values, vectors = np.linalg.eigh(np.nan_to_num(correlations, nan=1.0))
        variances = p["alpha"][:, None] ** 2 * np.maximum(values, 0) + p["sigma"][:, None]
        return _log_normal(y @ vectors, 0, np.sqrt(variances)).sum(axis=1)

    return BlackBox(priors, log_likelihood)


def lotka_volterra(data, steps_per_year=8):
    log_counts = np.log(np.vstack([data["y_init"], data["y"]]))
    rate, coupling = stats.truncnorm(-2, np.inf, 1, 0.5), stats.truncnorm(-1, np.inf, 0.05, 0.05)
    priors = {"theta0": rate, "theta1": coupling, "theta2": rate, "theta3": coupling}
    priors |= {f"z_init{k}": stats.lognorm(1, scale=10) for k in range(2)}
    priors |= {f"sigma{k}": stats.lognorm(1, scale=np.exp(-1)) for k in range(2)}

    def log_likelihood(p):
        growth = np.column_stack([p["theta0"], -p["theta2"]])
        interaction = np.column_stack([-p["theta1"], p["theta3"]])

        def slope(state):  # of (log prey, log predators)
            return growth + interaction * np.exp(state[:, ::-1])

        h = 1 / steps_per_year
        state, sigma = np.log(_columns(p, "z_init", 2)), _columns(p, "sigma", 2)
        total = _log_normal(log_counts[0], state, sigma)
        for observed in log_counts[1:]:
            for _ in range(steps_per_year):
                k1 = slope(state)
                k2 = slope(state + h / 2 * k1)
                k3 = slope(state + h / 2 * k2)
                k4 = slope(state + h * k3)
                state = state + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
            total += _log_normal(observed, state, sigma)
        return total.sum(axis=1) - log_counts.sum()

    return BlackBox(priors, log_likelihood)


def warped():
    """The normalised density of that name, under a uniform prior that reaches 8 sd beyond it."""
    low, side = -3.0, 10.0
    components = [
        stats.multivariate_normal(mean, np.array(shape) / 16)
        for mean, shape in [
            ([1.0, 1.0], [[2, 0.6], [0.6, 1]]),
            ([2.0, 3.6], [[2, -0.4], [-0.4, 2]]),
            ([3.3, 2.8], [[3, 0.8], [0.8, 2]]),
            ([1.1, 2.9], [[3, 0], [0, 0.5]]),
        ]
    ]

    def log_likelihood(p):
        x = np.column_stack([p["x0"], p["x1"] - 0.4 * np.sin(1.5 * p["x0"])])
        terms = [np.atleast_1d(component.logpdf(x)) for component in components]
        return special.logsumexp(terms, axis=0) - np.log(len(components))

    priors = {"x0": stats.uniform(low, side), "x1": stats.uniform(low, side)}
    return BlackBox(priors, log_likelihood, float(-2 * np.log(side)))


def bananas10():
    """The density of that name in `flowqmc.problems`."""
    q, r = np.linalg.qr(np.random.default_rng(1).standard_normal((10, 10)))
    rotation = q * np.sign(np.diag(r))

    def log_density(x):
        a, b = (x @ rotation).reshape(len(x), 5, 2).T
        return (_log_normal(a, 0, 1) + _log_normal(b, 0.3 * a**2 - 1, np.sqrt(0.5))).sum(axis=0)

    mean, variance = rotation @ np.tile([0, -0.7], 5), rotation**2 @ np.tile([1, 0.68], 5)
    return _under_a_matched_prior(log_density, mean, variance)


def mixture30():
    """The density of that name in `flowqmc.problems`, which is a product over its coordinates."""
    offsets, sd = np.array([2.0, 2.0] + [0.0] * 28), np.sqrt(0.5)

    def log_density(x):
        both = np.logaddexp(_log_normal(x, offsets, sd), _log_normal(x, -offsets, sd))
        return (both - np.log(2)).sum(axis=1)

    return _under_a_matched_prior(log_density, np.zeros(30), offsets**2 + sd**2)


def _under_a_matched_prior(log_density, mean, variance):
    """Integrators on a cube need a map to it, so all get logistic priors with the true moments."""
    scale = np.sqrt(3 * variance) / np.pi

    def log_likelihood(p):
        x = _columns(p, "x", len(mean))
        return log_density(x) - stats.logistic.logpdf(x, mean, scale).sum(axis=1)

    priors = {f"x{k}": stats.logistic(mean[k], scale[k]) for k in range(len(mean))}
    return BlackBox(priors, log_likelihood, 0.0)

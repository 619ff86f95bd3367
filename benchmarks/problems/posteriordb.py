"""Ten posteriors from posteriordb, as NumPyro priors and JAX likelihoods with every constant.

    posterior = load("garch11", folder)
    result = fq.integrate(posterior.target())
    posterior.reference.z_scores(result.mean, result.stderr)

Each likelihood passes over all of its data, as it would under NUTS. A prior that is not a product
of named distributions is declared flat on its support, and its density joins the likelihood.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.stats import norm
from numpyro.distributions import constraints
from scipy.special import ndtr

from benchmarks.problems.files import read_data, read_reference


@dataclasses.dataclass(frozen=True)
class Reference:
    """Moments of 10,000 NUTS draws: one entry for each label, such as `sigma` or `beta[0]`."""

    labels: tuple[str, ...]
    mean: np.ndarray
    sd: np.ndarray
    mcse: np.ndarray

    def align(self, outputs):
        """Turn a dict of outputs, such as `result.mean`, into a vector in the order of `labels`."""
        scalars = {}
        for name, value in outputs.items():
            if np.ndim(value) == 0:
                scalars[name] = value
            else:
                scalars |= {f"{name}[{i}]": entry for i, entry in enumerate(value)}
        return np.array([scalars[label] for label in self.labels], dtype=float)

    def z_scores(self, mean, stderr):
        """Return each mean's distance from the reference, in combined standard errors."""
        return (self.align(mean) - self.mean) / np.hypot(self.align(stderr), self.mcse)


@dataclasses.dataclass(frozen=True)
class Model:
    priors: dict
    log_likelihood: Callable
    derived: bool = False  # whether the likelihood also returns a dict of outputs
    has_evidence: bool = True  # an improper prior leaves it undefined

    def evaluate(self, parameters):
        """Return the log density on the constrained scale, and all outputs, without flowqmc."""
        value = self.log_likelihood(parameters)
        log_likelihood, derived = value if self.derived else (value, {})
        log_prior = sum(jnp.sum(p.log_prob(parameters[name])) for name, p in self.priors.items())
        return log_prior + log_likelihood, parameters | derived


@dataclasses.dataclass(frozen=True)
class Posterior:
    name: str
    model: Model
    reference: Reference

    def target(self):
        import flowqmc as fq

        model = self.model
        return fq.Target.from_prior(model.priors, model.log_likelihood, derived=model.derived)


def load(name, folder):
    """Build one of `NAMES` from the files in `folder`."""
    if name not in _MODELS:
        raise ValueError(f"Unknown posterior {name!r}; choose from {', '.join(NAMES)}.")
    file = name.removesuffix("_centred")
    with jax.enable_x64(True):  # some distributions turn their constants into JAX arrays
        model = _MODELS[name](read_data(file, folder))
        origin = {key: jnp.ones(prior.shape()) for key, prior in model.priors.items()}
        outputs = jax.eval_shape(model.evaluate, origin)[1]
    rows = read_reference(file, folder)
    labels = tuple(label for label in rows if label.partition("[")[0] in outputs)
    columns = (np.array([rows[label][s] for label in labels]) for s in ("mean", "sd", "mcse_mean"))
    return Posterior(name, model, Reference(labels, *columns))


def _flat(support, *shape):
    return dist.ImproperUniform(support, (), shape)


def _half_t3(scale):
    return dist.FoldedDistribution(dist.StudentT(3.0, 0.0, scale))


def _log_normal(y, mean, sd):
    """The joint log density of independent normals, with one logarithm for each distinct sd."""
    z = (y - mean) / sd
    return -0.5 * jnp.sum(z**2) - z.size * (jnp.mean(jnp.log(sd)) + 0.5 * np.log(2 * np.pi))


def _zero_if_nan(log_likelihood):
    """For solvers that break down only where the likelihood is as good as zero."""
    return jnp.where(jnp.isnan(log_likelihood), -jnp.inf, log_likelihood)


def eight_schools(data):
    y, sigma = data["y"].astype(float), data["sigma"].astype(float)
    priors = {
        "z": dist.Normal().expand(y.shape),
        "mu": dist.Normal(0.0, 5.0),
        "tau": dist.HalfCauchy(5.0),
    }
    return Model(priors, lambda p: _log_normal(y, p["mu"] + p["tau"] * p["z"], sigma))


def eight_schools_centred(data):
    y, sigma = data["y"].astype(float), data["sigma"].astype(float)
    priors = {
        "theta": _flat(constraints.real_vector, len(y)),
        "mu": dist.Normal(0.0, 5.0),
        "tau": dist.HalfCauchy(5.0),
    }

    def log_likelihood(p):
        return _log_normal(p["theta"], p["mu"], p["tau"]) + _log_normal(y, p["theta"], sigma)

    return Model(priors, log_likelihood)


def kilpisjarvi(data):
    priors = {
        "alpha": dist.Normal(float(data["pmualpha"]), float(data["psalpha"])),
        "beta": dist.Normal(float(data["pmubeta"]), float(data["psbeta"])),
        "sigma": _flat(constraints.positive),
    }

    def log_likelihood(p):
        return _log_normal(data["y"], p["alpha"] + p["beta"] * data["x"], p["sigma"])

    return Model(priors, log_likelihood, has_evidence=False)


def mesquite(data):
    sizes = ("diam1", "diam2", "canopy_height", "total_height", "density")
    y = np.log(data["weight"])
    design = np.column_stack([np.ones_like(y), *(np.log(data[k]) for k in sizes), data["group"]])
    priors = {
        "beta": _flat(constraints.real_vector, design.shape[1]),
        "sigma": _flat(constraints.positive),
    }
    return Model(
        priors, lambda p: _log_normal(y, design @ p["beta"], p["sigma"]), has_evidence=False
    )


def diamonds(data):
    carat = data["carat"][:, None]
    log_sizes = np.column_stack([data["log_x"], data["log_y"], data["log_z"]])
    contrasts = [
        data[f"{factor}_contrasts"][data[factor]] for factor in ("cut", "color", "clarity")
    ]
    design = np.hstack([carat, log_sizes, *contrasts, carat * log_sizes])
    design -= design.mean(axis=0)
    priors = {
        "b": dist.Normal().expand(design.shape[1:]),
        "intercept": dist.StudentT(3.0, 8.0, 10.0),
        "sigma": _half_t3(10.0),
    }

    def log_likelihood(p):
        return _log_normal(data["y"], p["intercept"] + p["b"] @ design.T, p["sigma"])

    return Model(priors, log_likelihood)


def ar5(data, order=5):
    y = data["y"]
    lags = np.column_stack([y[order - k : -k] for k in range(1, order + 1)])
    priors = {
        "alpha": dist.Normal(0.0, 10.0),
        "beta": dist.Normal(0.0, 10.0).expand([order]),
        "sigma": dist.HalfCauchy(2.5),
    }
    return Model(
        priors, lambda p: _log_normal(y[order:], p["alpha"] + lags @ p["beta"], p["sigma"])
    )


def garch11(data):
    """The prior is flat on a triangle, which beta1 = (1 - alpha1) share maps to a square."""
    y, first_variance = data["y"], float(data["sigma1"]) ** 2
    priors = {
        "mu": _flat(constraints.real),
        "alpha0": _flat(constraints.positive),
        "alpha1": dist.Uniform(),
        "share": dist.Uniform(),
    }

    def log_likelihood(p):
        beta1 = (1 - p["alpha1"]) * p["share"]

        def step(variance, observed):
            shock = p["alpha1"] * (observed - p["mu"]) ** 2
            return p["alpha0"] + shock + beta1 * variance, variance

        _, variances = jax.lax.scan(step, jnp.full_like(beta1, first_variance), y)
        log_jacobian = jnp.log1p(-p["alpha1"])
        return _log_normal(y, p["mu"], jnp.sqrt(variances)) + log_jacobian, {"beta1": beta1}

    return Model(priors, log_likelihood, derived=True, has_evidence=False)


def hmm_gaussian(data):
    y, centres = data["y"], np.array([3.0, 10.0])
    # The prior mass of 0 < mu[0] < mu[1]. Both conditions fail at once with a chance below 1e-23.
    log_mass = np.log(ndtr(centres[0]) - ndtr((centres[0] - centres[1]) / np.sqrt(2)))
    priors = {
        "theta1": dist.Dirichlet(np.ones(2)),
        "theta2": dist.Dirichlet(np.ones(2)),
        "mu": _flat(constraints.positive_ordered_vector, 2),
    }

    def log_likelihood(p):
        # The forward recursion, rescaled at each step: as safe as logs, with fewer of them.
        log_emissions = norm.logpdf(y[:, None], p["mu"][None])
        peaks = log_emissions.max(axis=1, keepdims=True)

        def step(predicted, emission):
            joint = predicted * emission
            total = joint[0] + joint[1]
            return (joint[0] * p["theta1"] + joint[1] * p["theta2"]) / total, total

        _, totals = jax.lax.scan(step, jnp.full_like(p["mu"], 0.5), jnp.exp(log_emissions - peaks))
        log_prior = _log_normal(p["mu"], centres, 1.0) - log_mass
        return log_prior + _zero_if_nan(jnp.sum(jnp.log(totals)) + jnp.sum(peaks))

    return Model(priors, log_likelihood)


def gp_regression(data):
    x, y = data["x"], data["y"]
    squared_distances = (x[:, None] - x) ** 2
    priors = {
        "rho": dist.Gamma(25.0, 4.0),
        "alpha": dist.HalfNormal(2.0),
        "sigma": dist.HalfNormal(1.0),
    }

    def log_likelihood(p):
        signal = p["alpha"] ** 2 * jnp.exp(-squared_distances / (2 * p["rho"] ** 2))
        factor = jnp.linalg.cholesky(signal + p["sigma"] * np.eye(len(y)))  # sigma, not its square
        z = solve_triangular(factor, y, lower=True)
        return _zero_if_nan(_log_normal(z, 0.0, 1.0) - jnp.sum(jnp.log(jnp.diag(factor))))

    return Model(priors, log_likelihood)


def lotka_volterra(data, steps_per_year=8):
    log_counts = np.log(np.vstack([data["y_init"], data["y"]]))
    centres, scales = np.array([1.0, 0.05, 1.0, 0.05]), np.array([0.5, 0.05, 0.5, 0.05])
    priors = {
        "theta": dist.TruncatedNormal(centres, scales, low=0.0),
        "z_init": dist.LogNormal(np.log(10.0), 1.0).expand([2]),
        "sigma": dist.LogNormal(-1.0, 1.0).expand([2]),
    }

    def log_likelihood(p):
        birth, predation, death, feeding = p["theta"]
        h = 1 / steps_per_year

        def slope(log_prey, log_predators):
            return birth - predation * jnp.exp(log_predators), feeding * jnp.exp(log_prey) - death

        def runge_kutta(_, state):
            u, v = state
            du1, dv1 = slope(u, v)
            du2, dv2 = slope(u + h / 2 * du1, v + h / 2 * dv1)
            du3, dv3 = slope(u + h / 2 * du2, v + h / 2 * dv2)
            du4, dv4 = slope(u + h * du3, v + h * dv3)
            return (
                u + h / 6 * (du1 + 2 * du2 + 2 * du3 + du4),
                v + h / 6 * (dv1 + 2 * dv2 + 2 * dv3 + dv4),
            )

        def year(state, _):
            state = jax.lax.fori_loop(0, steps_per_year, runge_kutta, state)
            return state, jnp.stack(state)

        start = jnp.log(p["z_init"])
        _, later = jax.lax.scan(year, tuple(start), length=len(log_counts) - 1)
        path = jnp.vstack([start, later])
        return _zero_if_nan(_log_normal(log_counts, path, p["sigma"][None]) - log_counts.sum())

    return Model(priors, log_likelihood)


def motorcycle_gp(data):
    """Two Gaussian processes in a spectral basis: f is the mean, and g the log of the sd."""
    priors = {}
    for h, centre, scale in [("f", -13.0, 36.0), ("g", 0.0, 10.0)]:
        priors |= {
            f"c_{h}": dist.StudentT(3.0, centre, scale),
            f"a_{h}": _half_t3(36.0),
            f"l_{h}": dist.InverseGamma(1.124909, 0.0177),
            f"z_{h}": dist.Normal().expand(data[f"omega_{h}"].shape),
        }

    def curve(p, h):
        length = p[f"l_{h}"]
        # The root is taken by hand: that of an underflowed spectral density has a NaN gradient.
        decay = jnp.exp(-((length * data[f"omega_{h}"]) ** 2) / 4)
        weights = p[f"a_{h}"] * (2 * np.pi) ** 0.25 * jnp.sqrt(length) * decay
        return p[f"c_{h}"] + data[f"basis_{h}"] @ (weights * p[f"z_{h}"])

    def log_likelihood(p):
        log_sd = curve(p, "g")
        z = (data["y"] - curve(p, "f")) * jnp.exp(-log_sd)
        return _log_normal(z, 0.0, 1.0) - jnp.sum(log_sd)

    return Model(priors, log_likelihood)


_MODELS = {
    model.__name__: model
    for model in (
        eight_schools,
        kilpisjarvi,
        mesquite,
        diamonds,
        ar5,
        garch11,
        hmm_gaussian,
        gp_regression,
        lotka_volterra,
        motorcycle_gp,
        eight_schools_centred,
    )
}
NAMES = tuple(_MODELS)

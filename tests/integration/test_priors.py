"""Targets made of a prior and a likelihood, against conjugate answers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import special, stats

import flowqmc as fq

from .checks import assert_right, log_normal, plain

ROUGH = 5e-3
Y = np.array([0.3, 1.9, 1.1, 0.8])
NORMAL_EVIDENCE = stats.multivariate_normal(np.ones(4), np.eye(4) + 4).logpdf(Y)
NORMAL_MEAN, NORMAL_SD = (0.25 + Y.sum()) / 4.25, 4.25**-0.5


def no_data(parameters):
    return 0.0


def log_beta(alpha):
    return special.gammaln(alpha).sum() - special.gammaln(np.sum(alpha))


@pytest.mark.parametrize("library", ["numpyro", "scipy"])
def test_real_positive_interval_and_fixed_parameters(dialect, library):
    xp = dialect.xp
    priors = {
        "numpyro": {"mu": dist.Normal(1, 2), "rate": dist.Gamma(3, 2), "p": dist.Beta(2, 5)},
        "scipy": {"mu": stats.norm(1, 2), "rate": stats.gamma(3, scale=0.5), "p": stats.beta(2, 5)},
    }[library] | {"count": 7}

    def log_likelihood(p):
        poisson = p["count"] * xp.log(p["rate"]) - p["rate"]
        return log_normal(Y, p["mu"]).sum() + poisson + 4 * xp.log(p["p"])

    log_evidence = NORMAL_EVIDENCE + log_beta([6, 5]) - log_beta([2, 5])
    log_evidence += math.lgamma(10) - math.lgamma(3) + 3 * math.log(2) - 10 * math.log(3)
    result = dialect.solves(
        fq.Target.from_prior(priors, dialect.wrap(log_likelihood)),
        log_evidence,
        {"mu": NORMAL_MEAN, "rate": 10 / 3, "p": 6 / 11, "count": 7},
        {"mu": NORMAL_SD, "rate": 1.06, "p": 0.144, "count": 1e-9},
    )
    assert list(result.mean) == list(result.sample(2)) == ["mu", "rate", "p", "count"]


COVARIANCE = np.array([[1.0, 0.6], [0.6, 2.0]])
PRIORS = {
    "half-normal": (lambda: dist.HalfNormal(3.0), 3 * math.sqrt(2 / math.pi), 1.81),
    "truncated": (lambda: dist.TruncatedNormal(0, 1, high=0), -math.sqrt(2 / math.pi), 0.6),
    "far and narrow": (lambda: dist.Normal(1e6, 1e-3), 1e6, 1e-3),
    "float32 constants": (lambda: dist.Beta(3e4, 1e4), 0.75, 2.2e-3),
    "batch": (lambda: dist.Uniform(np.array([0.0, 2.0]), 4.0), [2, 3], 1.16),
    "matrix": (lambda: dist.Normal(1.0).expand([2, 2]).to_event(2), np.ones((2, 2)), 1.0),
    "multivariate": (lambda: dist.MultivariateNormal(np.array([1.0, 2]), COVARIANCE), [1, 2], 1.5),
    "correlation": (lambda: dist.LKJ(2, 2.0), np.eye(2), 0.45),
    "scipy batch": (lambda: stats.uniform([0, 2], [4, 2]), [2, 3], 1.16),
    "scipy multivariate": (lambda: stats.multivariate_normal([1, 2], COVARIANCE), [1, 2], 1.5),
    "scipy random variable": (lambda: stats.Normal(mu=1.0, sigma=2.0), 1.0, 2.0),
    "scipy random vector": (lambda: stats.Uniform(a=[0, 2], b=4), [2, 3], 1.16),
}


@pytest.mark.parametrize("name", PRIORS)
def test_a_prior_alone_has_unit_evidence(name):
    prior, mean, sd = PRIORS[name]
    result = fq.integrate(fq.Target.from_prior({"x": prior()}, no_data), tol=ROUGH)
    assert_right(result, 0.0, {"x": mean}, sd, ROUGH)
    assert np.shape(result.mean["x"]) == np.shape(mean)


@pytest.mark.parametrize("prior", [dist.Dirichlet, stats.dirichlet], ids=["numpyro", "scipy"])
@pytest.mark.parametrize(
    ("alpha", "counts"), [([1, 2, 0.5], [4, 0, 7]), ([0.1] * 3, [5, 0, 0])], ids=["dense", "sparse"]
)
def test_a_simplex(prior, alpha, counts):
    alpha, counts = np.array(alpha), np.array(counts)
    target = fq.Target.from_prior({"p": prior(alpha)}, lambda p: counts @ jnp.log(p["p"]))
    result, posterior = fq.integrate(target), stats.dirichlet(alpha + counts)
    log_evidence = log_beta(alpha + counts) - log_beta(alpha)
    assert_right(result, log_evidence, {"p": posterior.mean()}, np.sqrt(posterior.var()))
    assert target.dim == 2
    np.testing.assert_allclose(result.points["p"].sum(axis=1), 1)


@pytest.mark.parametrize(
    ("support", "log_density", "mean"),
    [
        (constraints.ordered_vector, log_normal, np.array([-1, 1]) / math.sqrt(math.pi)),
        (constraints.positive_ordered_vector, lambda x: -x, [0.5, 1.5]),
    ],
    ids=["real", "positive"],
)
def test_an_ordered_vector(support, log_density, mean):
    prior = {"x": dist.ImproperUniform(support, (), (2,))}
    result = fq.integrate(fq.Target.from_prior(prior, lambda p: log_density(p["x"]).sum()))
    assert_right(result, -math.log(2), {"x": mean})
    assert np.all(np.diff(result.points["x"]) >= 0)


@pytest.mark.parametrize(
    ("prior", "periodic", "concentration"),
    [
        (dist.VonMises(math.pi, 2.0), (), 2),
        (stats.vonmises(2.0, loc=math.pi), (), 2),
        (stats.uniform(-math.pi, 2 * math.pi), ["phase"], 0),
    ],
    ids=["numpyro", "scipy", "by name"],
)
def test_a_periodic_parameter(prior, periodic, concentration):
    priors = {"fixed": 1.0, "other": stats.norm(), "phase": prior}
    target = fq.Target.from_prior(priors, lambda p: -8 * jnp.cos(p["phase"]), periodic=periodic)
    result = fq.integrate(target, lambda p: jnp.cos(p["phase"]))
    total = special.i0(8 + concentration)
    mean = -special.i1(8 + concentration) / total
    assert_right(result, math.log(total / special.i0(concentration)), mean, 0.1)
    assert len(result.transport.strata) == 1


def test_a_prior_with_no_sampler():
    class Triangle(dist.Distribution):
        support = constraints.unit_interval

        def log_prob(self, value):
            return jnp.log(2 * value)

    result = fq.integrate(fq.Target.from_prior({"x": Triangle()}, no_data))
    assert_right(result, 0.0, {"x": 2 / 3}, 0.24)


def test_a_prior_that_the_user_also_compiles_in_float32():
    centre = np.array([1e4 + 1e-4, 0.1])
    prior = dist.Normal(centre, 1e-3)
    before = jax.jit(prior.log_prob)(jnp.ones(2))
    result = fq.integrate(fq.Target.from_prior({"x": prior}, no_data))
    assert_right(result, 0.0, {"x": centre}, 1e-3)
    np.testing.assert_allclose(jax.jit(lambda x: prior.log_prob(x))(jnp.ones(2)), before)


def test_the_sampler_of_a_prior_is_compiled_once():
    shapes = []

    class Watched(dist.Normal):
        def sample(self, key, sample_shape=()):
            shapes.append(sample_shape)
            return super().sample(key, sample_shape)

    target = fq.Target.from_prior({"mu": Watched(1, 2)}, lambda p: log_normal(Y, p["mu"]).sum())
    for seed in range(2):
        assert_right(fq.integrate(target, seed=seed), NORMAL_EVIDENCE)
    assert len(shapes) == 1


def in_place(cube):
    cube[0] = 1 + 2 * special.ndtri(cube[0])
    return cube


CUBE_TRANSFORMS = {
    "jax": lambda cube: 1 + 2 * jax.scipy.special.ndtri(cube),
    "scipy": lambda cube: 1 + 2 * special.ndtri(cube),
    "list": lambda cube: [1 + 2 * special.ndtri(cube[0])],
    "in place": in_place,
}


@pytest.mark.parametrize("name", CUBE_TRANSFORMS)
def test_a_prior_as_a_transform_of_the_cube(name):
    target = fq.Target.from_prior(
        CUBE_TRANSFORMS[name], lambda x: log_normal(Y, x[0]).sum(), dim=1, names=["mu"]
    )
    result = fq.integrate(target, tol=ROUGH)
    assert_right(result, NORMAL_EVIDENCE, [NORMAL_MEAN], NORMAL_SD, ROUGH)
    assert "mu" in repr(result)


def test_a_transform_of_the_cube_into_a_dict():
    target = fq.Target.from_prior(
        lambda cube: {"mu": 1 + 2 * special.ndtri(cube[0])},
        lambda p: log_normal(Y, p["mu"]).sum(),
        dim=1,
    )
    result = fq.integrate(target, tol=ROUGH)
    assert_right(result, NORMAL_EVIDENCE, {"mu": NORMAL_MEAN}, NORMAL_SD, ROUGH)


@pytest.mark.parametrize("vectorized", [False, True])
def test_derived_quantities_are_outputs_and_reach_the_integrand(dialect, vectorized):
    def log_likelihood(p):
        residuals = Y - p["mu"][..., None]
        return log_normal(residuals).sum(axis=-1), {"residuals": residuals}

    target = fq.Target.from_prior(
        {"mu": stats.norm(1, 2)}, dialect.wrap(log_likelihood), derived=True, vectorized=vectorized
    )
    exact = {"mu": NORMAL_MEAN, "residuals": Y - NORMAL_MEAN}
    result = dialect.solves(target, NORMAL_EVIDENCE, exact, NORMAL_SD)
    assert result.sample(5)["residuals"].shape == (5, 4)
    dialect.solves(target, mean=Y[1], sd=1e-6, f=lambda p: p["residuals"][1] + p["mu"])


def test_derived_quantities_of_a_density_that_raises_far_out():
    def log_density(x):
        if abs(x[0]) > 6:
            raise OverflowError
        return log_normal(x[0]), {"square": x[0] ** 2}

    result = fq.integrate(fq.Target(plain(log_density), names=["a"], derived=True), tol=ROUGH)
    assert_right(result, -2e-9, {"a": 0, "square": 1}, 1.42, ROUGH)


@pytest.mark.parametrize(
    "prior", [dist.Poisson(2.0), dist.Bernoulli(0.5), stats.poisson(2), stats.randint(0, 3)]
)
def test_a_discrete_parameter_is_refused_by_name(prior):
    with pytest.raises(ValueError, match="'count' is discrete"):
        fq.Target.from_prior({"mu": stats.norm(), "count": prior}, no_data)


@pytest.mark.parametrize(
    ("prior", "options", "message"),
    [
        ({}, {}, "empty"),
        ({"a": 1.0}, {}, "free coordinates"),
        ({"a": "normal"}, {}, "'a' must be a NumPyro or SciPy distribution"),
        ({"a": dist.Normal}, {}, "'a' .*arguments"),
        ({"a": stats.gamma}, {}, "'a' .*arguments"),
        ({"a": stats.norm(0, -1)}, {}, "'a' has invalid arguments"),
        ({"a": stats.norm(), "b": math.nan}, {}, "'b' .*finite"),
        ({"a": stats.norm()}, {"periodic": ["a"]}, "'a' needs two finite bounds"),
        ({"a": stats.norm()}, {"periodic": ["b"]}, "no parameters"),
        ({"a": stats.norm()}, {"dim": 1}, "omit them"),
        (lambda cube: cube, {}, "needs dim="),
        ([stats.norm()], {}, "a dict or a function"),
    ],
)
def test_a_faulty_prior_is_named(prior, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fq.Target.from_prior(prior, no_data, **options)


@pytest.mark.parametrize(
    ("derived", "value", "message"),
    [
        (True, 0.0, r"\(log density, dict\)"),
        (False, (0.0, {"b": 1.0}), "derived=True"),
        (True, (0.0, {"a": 1.0}), "names of parameters"),
    ],
)
def test_faulty_derived_quantities_are_named(derived, value, message):
    target = fq.Target.from_prior({"a": stats.norm()}, lambda p: value, derived=derived)
    with pytest.raises((TypeError, ValueError), match=message):
        fq.integrate(target, tol=0.1)

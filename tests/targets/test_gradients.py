"""Gradients on R^dim: the user's own, JAX's, and those of SciPy priors."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import flowqmc as fq
from flowqmc.budget import Budget, OutOfBudget
from flowqmc.execution import Runner, running_on
from flowqmc.storage.journal import Journal
from flowqmc.targets.density import Density

CENTRE = np.array([0.5, 1.0, -1.5])
U = np.random.default_rng(0).normal(size=(70, 3))
MASS = CENTRE + U[:16]


def normal(x):
    return -0.5 * np.sum((np.asarray(x) - CENTRE) ** 2, axis=-1)


def slope(x):
    return CENTRE - x


def density_of(target, budget=None, runner=None):
    return Density(target, budget or Budget(), runner or Runner())


def assert_matches_differences(density, u):
    log_density, gradient = density.gradient(u)
    np.testing.assert_allclose(log_density, density.log_prob(u), rtol=1e-10, atol=1e-10)
    steps = 1e-5 * np.eye(density.dim)
    rises = np.array([density.log_prob(u + step) - density.log_prob(u - step) for step in steps])
    np.testing.assert_allclose(gradient, rises.T / 2e-5, rtol=1e-5, atol=1e-5)


FORMS = {
    "apart": (normal, {"gradient": slope}),
    "together": (lambda x: (normal(x), slope(x)), {"gradient": True}),
    "apart, derived": (lambda x: (normal(x), {"y": 2 * x}), {"gradient": slope, "derived": True}),
    "together, derived": (
        lambda x: (normal(x), slope(x).tolist(), {"y": 2 * x}),
        {"gradient": True, "derived": True},
    ),
}


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_gradient_and_is_counted(form, vectorized):
    function, options = FORMS[form]
    density = density_of(fq.Target(function, 3, vectorized=vectorized, **options))
    assert density.differentiable
    assert not density.model.traceable
    for u in U, U[:1]:
        before = density.budget.evaluations
        log_density, gradient = density.gradient(u)
        np.testing.assert_allclose(log_density, normal(u))
        np.testing.assert_array_equal(gradient, slope(u))
        assert density.budget.evaluations == before + len(u)
    density.check_at_mass(MASS)


def test_bounds_and_a_fixed_coordinate():
    def gradient(x):
        return [CENTRE[0] - x[0], np.nan, CENTRE[2] - x[2]]

    density = density_of(fq.Target(normal, bounds=[(0, None), (2, 2), (-3, 1)], gradient=gradient))
    a, b = U[:, :2].T
    x, y = np.exp(a), -3 + 4 * special.ndtr(b)
    exact = [(CENTRE[0] - x) * x + 1, (CENTRE[2] - y) * 4 * stats.norm.pdf(b) - b]
    np.testing.assert_allclose(density.gradient(U[:, :2])[1].T, exact, atol=1e-10)
    density.check_at_mass(U[:16, :2])


def test_a_periodic_coordinate_whose_cut_has_moved():
    target = fq.Target(
        lambda x: 2 * np.cos(x[0]),
        bounds=[(0, 2 * np.pi)],
        periodic=[0],
        gradient=lambda x: -2 * np.sin(x[0]),
    )
    density = density_of(target)
    density.cuts = np.array([0.3])
    u = U[:, 0]
    angle = 2 * np.pi * (special.ndtr(u) + 0.3)
    exact = -4 * np.pi * np.sin(angle) * stats.norm.pdf(u) - u
    np.testing.assert_allclose(density.gradient(U[:, :1])[1][:, 0], exact, atol=1e-8)
    density.check_at_mass(U[:16, :1])


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("library", ["scipy", "numpyro"])
def test_the_gradient_of_a_likelihood_is_a_dict(library, vectorized):
    counts, ones = np.array([3.0, 1.0, 4.0]), np.ones(3)
    priors = {
        "scipy": {"w": stats.dirichlet(ones), "power": 2.0, "a": stats.gamma(3)},
        "numpyro": {"w": dist.Dirichlet(ones), "power": 2.0, "a": dist.Gamma(3.0)},
    }
    target = fq.Target.from_prior(
        priors[library],
        lambda p: np.log(p["w"]) @ counts - p["a"] ** p["power"],
        gradient=lambda p: {"a": -2 * p["a"], "w": counts / p["w"]},
        vectorized=vectorized,
    )
    density = density_of(target)
    a = np.exp(U[:, 2])
    np.testing.assert_allclose(density.gradient(U)[1][:, 2], 3 - a - 2 * a**2, atol=1e-6)
    assert_matches_differences(density, U)
    density.check_at_mass(U[:16])


@pytest.mark.parametrize("together", [False, True])
def test_a_whole_run(together):
    function, options = FORMS["together" if together else "apart"]
    result = fq.integrate(fq.Target(function, 3, **options), tol=5e-3)
    assert result.reliable
    assert np.all(np.abs(result.mean - CENTRE) < 5 * result.stderr)
    exact = 1.5 * np.log(2 * np.pi)
    assert result.log_evidence == pytest.approx(exact, abs=5 * result.log_evidence_stderr)
    with pytest.raises(fq.DensityError, match=r"wrong in x\[0\]"):
        fq.integrate(fq.Target(normal, 3, gradient=lambda x: slope(x) * [-1, 1, 1]))


def test_a_loop_that_jax_runs_but_cannot_differentiate():
    def log_density(x):
        halved = jax.lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] / 2), (0, x))[1]
        return -halved @ halved

    assert not density_of(fq.Target(log_density, 3)).differentiable
    density = density_of(fq.Target(log_density, 3, gradient=lambda x: -x / 2))
    assert density.model.compiled
    assert not density.model.traceable
    np.testing.assert_array_equal(density.gradient(U[:3])[1], -U[:3] / 2)


def test_a_density_that_overwrites_its_argument():
    def log_density(x):
        x[:] -= CENTRE
        return -0.5 * x @ x

    density = density_of(fq.Target(log_density, 3, gradient=slope))
    np.testing.assert_array_equal(density.gradient(U)[1], slope(U))


@pytest.mark.parametrize("vectorized", [False, True])
def test_numerical_exceptions_count_as_zero_density(vectorized):
    def gradient(x):
        if np.any(x[..., 0] < -1):
            raise FloatingPointError("far out")
        return slope(x)

    density = density_of(fq.Target(normal, 3, gradient=gradient, vectorized=vectorized))
    log_density, found = density.gradient(U)
    failed = U[:, 0] < -1
    np.testing.assert_allclose(log_density, np.where(failed, -np.inf, normal(U)))
    np.testing.assert_array_equal(found, np.where(failed[:, None], np.nan, slope(U)))
    assert density.invalid_count == failed.sum()
    assert np.isnan(density.gradient(U[failed])[1]).all()
    with pytest.raises(FloatingPointError, match="far out"):
        density.check_at_mass(U[failed])


def test_no_gradient_is_needed_where_the_density_is_zero():
    target = fq.Target(
        lambda x: (normal(x), slope(x)) if x[0] > 0 else (-np.inf, None), 3, gradient=True
    )
    density = density_of(target)
    np.testing.assert_array_equal(density.gradient(U)[1], np.where(U[:, :1] > 0, slope(U), np.nan))
    assert density.invalid_count == 0


class Recorded:
    """The gradient, which counts its calls and may do something at one of them."""

    def __init__(self, at=None, action=None):
        self.calls, self.at, self.action = 0, at, action

    def __call__(self, x):
        self.calls += 1
        if self.calls == self.at:
            self.action()
        return slope(x)


def interrupt():
    raise KeyboardInterrupt


def test_the_limit_on_evaluations():
    density = density_of(fq.Target(normal, 3, gradient=(gradient := Recorded())), Budget(60))
    with pytest.raises(OutOfBudget, match="max_evaluations"):
        density.gradient(U)
    assert gradient.calls == 0


def test_the_deadline_ends_a_batch(monkeypatch):
    later = time.time() + 7200
    gradient = Recorded(40, lambda: monkeypatch.setattr(time, "time", lambda: later))
    density = density_of(fq.Target(normal, 3, gradient=gradient), Budget(max_seconds=3600))
    before = density.budget.evaluations
    with pytest.raises(OutOfBudget, match="max_seconds"):
        density.gradient(U)
    assert density.budget.evaluations - before == gradient.calls == 40


def test_an_interrupted_batch_is_counted_and_resumed_from_the_journal():
    entries, gradient = {}, Recorded(60, interrupt)
    first, second = (density_of(fq.Target(normal, 3, gradient=gradient)) for _ in range(2))
    first.journal = second.journal = Journal(entries)
    before = first.budget.evaluations
    with pytest.raises(KeyboardInterrupt):
        first.gradient(U)
    assert first.budget.evaluations == before + 60
    np.testing.assert_array_equal(second.gradient(U)[1], slope(U))
    assert second.budget.evaluations == before + len(U)
    assert gradient.calls - 60 < len(U) / 2


def test_a_run_with_a_gradient_resumes_from_its_checkpoint(tmp_path):
    def crash():
        raise SystemExit

    options = {"tol": 1e-2, "checkpoint": tmp_path / "run"}
    expected = fq.integrate(fq.Target(normal, 3, gradient=(whole := Recorded())), tol=1e-2)
    with pytest.raises(SystemExit):
        fq.integrate(fq.Target(normal, 3, gradient=Recorded(whole.calls // 2, crash)), **options)
    result = fq.integrate(fq.Target(normal, 3, gradient=(rest := Recorded())), **options)
    np.testing.assert_array_equal(result.mean, expected.mean)
    assert rest.calls < whole.calls


def test_gradients_are_taken_on_the_workers():
    here = []

    def gradient(p):
        here.append(1)
        return {"a": -np.cos(p["a"])}

    priors = {"a": stats.norm(np.zeros(3))}
    target = fq.Target.from_prior(priors, lambda p: -np.sin(p["a"]).sum(), gradient=gradient)
    with running_on(1) as runner:
        found = density_of(target, runner=runner).gradient(U)[1]
    np.testing.assert_allclose(found, -np.cos(U) - U, atol=1e-8)
    assert not here
    with ThreadPoolExecutor(2) as pool, running_on(pool) as runner:
        np.testing.assert_array_equal(density_of(target, runner=runner).gradient(U)[1], found)


@pytest.mark.parametrize(
    "spoil",
    [np.negative, lambda g: 1.2 * g, lambda g: 0.0, lambda g: g + 0.2, lambda g: np.nan],
    ids=["sign", "factor", "zero", "term", "nan"],
)
@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_a_wrong_gradient_is_refused_by_name(spoil, scale):
    def gradient(x):
        a, b, c = slope(x / scale)
        return np.array([a, spoil(b), c]) / scale

    target = fq.Target(lambda x: normal(x / scale), names=["a", "b", "c"], gradient=gradient)
    with pytest.raises(fq.DensityError, match="gradient is wrong in b: it gives"):
        density_of(target).check_at_mass(scale * MASS)


def test_a_wrong_gradient_is_seen_on_a_thin_ridge_and_in_traced_code():
    def log_density(x):
        return -0.5 * (x[0] ** 2 + ((x[1] - x[0]) / 1e-3) ** 2)

    def gradient(x):
        return np.array([-x[0] + (x[1] - x[0]) / 1e-6, (x[1] - x[0]) / 1e-6])

    density = density_of(fq.Target(log_density, 2, gradient=gradient))
    assert density.model.traceable
    with pytest.raises(fq.DensityError, match=r"wrong in x\[1\]"):
        density.check_at_mass(U[:16, :1] + [0, 1e-3] * U[:16, 1:])


def test_a_gradient_that_includes_the_prior_is_refused_by_name():
    target = fq.Target.from_prior(
        {"fixed": 1.0, "b": stats.norm(np.zeros(3))},
        lambda p: normal(p["b"]),
        gradient=lambda p: {"b": slope(p["b"]) - [0, 0, 1] * p["b"]},
    )
    with pytest.raises(fq.DensityError, match=r"wrong in b\[2\]"):
        density_of(target).check_at_mass(MASS)


AWKWARD = {
    "kinks": (lambda x: -np.abs(x).sum(), lambda x: -np.sign(x + 1e-300)),
    "walls": (lambda x: normal(x) if x.min() >= 0 else -np.inf, slope),
    "steps": (lambda x: normal(x) + np.floor(4 * x).sum(), slope),
    "cusps": (
        lambda x: -np.sqrt(np.abs(x + 1e-9)).sum(),
        lambda x: -0.5 * np.sign(x + 1e-9) / np.sqrt(np.abs(x + 1e-9)),
    ),
    "ripples": (lambda x: np.sin(300 * x).sum(), lambda x: 300 * np.cos(300 * x)),
    "float32": (lambda x: np.float32(normal(x) - 3e5), lambda x: np.float32(slope(x))),
    "float32 inside": (
        lambda x: float(np.float32(normal(x) - 3e4)) + x.sum(),
        lambda x: slope(x) + 1,
    ),
    "float32 points": (lambda x: normal(np.float32(x + 1e4).astype(float) - 1e4), slope),
    "a solver's noise": (lambda x: normal(x) + 1e-4 * np.sin(1e9 * x).sum(), slope),
    "a large constant": (lambda x: normal(x) - 1e13, slope),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_a_right_gradient_of_an_awkward_density_passes(name):
    function, gradient = AWKWARD[name]
    target = fq.Target(lambda x: function(np.asarray(x)), 3, gradient=gradient)
    for seed in range(40):
        rng = np.random.default_rng(seed)
        points = np.abs(rng.normal(size=(16, 3)))
        # Many lie on a kink, a wall or a step, or just beside one.
        points[rng.random((16, 3)) < 0.4] = rng.choice([0, 1e-7, 1e-4, 1e-2])
        density_of(target).check_at_mass(points)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"gradient": lambda x: x[:2]}, r"shape, \(3,\); got \(2,\)"),
        ({"gradient": lambda x: 1.0}, r"shape, \(3,\); got \(\)"),
        ({"gradient": lambda x: None}, "real numbers"),
        ({"gradient": lambda x: [1, [2, 3]]}, "real numbers"),
        ({"gradient": lambda x: x.T, "vectorized": True}, r"shape, \(70, 3\); got \(3, 70\)"),
        ({"gradient": True}, r"must return \(log density, gradient\)"),
        ({"gradient": np.ones(3)}, "must be a function or True"),
    ],
)
def test_a_gradient_of_the_wrong_form_is_named(options, cause):
    with pytest.raises(TypeError, match=cause):
        density_of(fq.Target(normal, 3, **options)).gradient(U)


@pytest.mark.parametrize("gradient", [lambda p: p["a"], lambda p: {}, lambda p: p | {"b": 1}])
def test_a_dict_of_priors_needs_a_dict_with_its_keys(gradient):
    priors = {"a": stats.norm(np.zeros(3))}
    target = fq.Target.from_prior(priors, lambda p: normal(p["a"]), gradient=gradient)
    with pytest.raises(TypeError, match=r"dict with the keys \['a'\]"):
        density_of(target).gradient(U)


def test_gradients_that_cannot_be_used_are_refused():
    with pytest.raises(ValueError, match="unit cube"):
        fq.Target.from_prior(special.ndtri, normal, dim=3, gradient=slope)
    with pytest.raises(ValueError, match="there is none"):
        fq.Target(bounds=[(0, 1)], gradient=slope)
    with pytest.raises(TypeError, match="gradient=True"):
        density_of(fq.Target(FORMS["together"][0], 3))


@pytest.mark.parametrize(("centre", "sd"), [(0, 1), (2459000.5, 0.01), (1e51, 1e50), (0, 1e-9)])
def test_scipy_priors_of_any_scale_keep_the_gradient_of_a_jax_likelihood(centre, sd):
    priors = {"t": stats.t(3, centre, sd), "rate": stats.gamma([2.0, 5.0])}
    density = density_of(fq.Target.from_prior(priors, lambda p: jnp.sin(p["rate"]).sum()))
    assert density.differentiable
    assert not density.model.traceable
    u = U * [sd, 1, 1] + [centre, 0, 0]
    z, rate = (u[:, :1] - centre) / sd, np.exp(u[:, 1:])
    exact = np.hstack([-4 * z / (3 + z**2), [2, 5] - rate + rate * np.cos(rate)])
    log_density, gradient = density.gradient(u)
    np.testing.assert_allclose(gradient * [sd, 1, 1], exact, atol=1e-6)
    np.testing.assert_allclose(log_density, density.log_prob(u), atol=1e-12)


def test_joint_and_periodic_scipy_priors_take_one_call_for_a_batch(monkeypatch):
    covariance, calls = np.array([[2.0, 0.9], [0.9, 1.0]]), []
    joint = stats.multivariate_normal([1, 2], covariance)
    logpdf = joint.logpdf
    monkeypatch.setattr(joint, "logpdf", lambda x: calls.append(1) or logpdf(x))
    priors = {"angle": stats.vonmises(2), "b": joint, "w": stats.dirichlet([2, 3, 4, 5])}
    density = density_of(fq.Target.from_prior(priors, lambda p: jnp.sin(p["angle"]) * p["w"][0]))
    density.cuts, u = np.array([0.4]), np.hstack([U, U[::-1]])
    calls.clear()
    gradient = density.gradient(u)[1]
    assert len(calls) == 1
    exact = ([1, 2] - u[:, 1:3]) @ np.linalg.inv(covariance)
    np.testing.assert_allclose(gradient[:, 1:3], exact, atol=1e-8)
    assert_matches_differences(density, u)

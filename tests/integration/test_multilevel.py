"""Models with many local parameters, from end to end."""

import math
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import flowqmc as fq
from flowqmc.errors import BudgetError

from .checks import assert_right, integrate_quietly, log_normal, plain, standard_normal

GROUPS = 300
Y = np.random.default_rng(0).normal(0, 1.3, GROUPS)


def centred(x):
    """y ~ N(a, 1) and a ~ N(0, τ), with log τ ~ N(0, 1) last; and the gradient."""
    a, log_tau = x[:, :-1], x[:, -1:]
    levels = log_normal(a, 0, np.exp(log_tau)) + log_normal(Y, a)
    pulls = a * np.exp(-2 * log_tau)
    slopes = np.c_[Y - a - pulls, (pulls * a - 1).sum(axis=1) - log_tau[:, 0]]
    return levels.sum(axis=1) + standard_normal(log_tau), slopes


def exact():
    """The log evidence, and the means of the first effect and of log τ."""
    log_tau, step = np.linspace(-9, 3, 2001, retstep=True)
    variance = np.exp(2 * log_tau)
    logs = log_normal(Y[:, None], 0, np.sqrt(1 + variance)).sum(axis=0) + log_normal(log_tau)
    means = special.softmax(logs) @ np.c_[Y[0] * variance / (1 + variance), log_tau]
    return special.logsumexp(logs) + math.log(step), means


def target(log_density=centred):
    return fq.Target(plain(log_density), GROUPS + 1, gradient=True, vectorized=True)


def ends(x):
    return x[np.array([0, -1])]


@pytest.fixture(scope="module")
def result():
    return fq.integrate(target(), tol=1e-2)


def assert_exact(found, tol=1e-2):
    log_evidence, means = exact()
    assert_right(found, log_evidence, tol=tol)
    errors = ends(found.stderr)
    assert np.all(np.abs(ends(found.mean) - means) < 5 * errors)
    assert np.all(errors < tol)


def test_a_centred_hierarchy_with_a_gradient_of_the_users(result):
    assert_exact(result)
    assert "locals=300" in repr(result.transport)


def test_the_table_starts_with_the_globals(result):
    assert str(result).splitlines()[1].startswith(f"x[{GROUPS}]")


def test_a_saved_map_serves_again(result, tmp_path):
    result.save(tmp_path / "result.fq")
    transport = fq.load(tmp_path / "result.fq").transport
    assert_exact(fq.integrate(target(), tol=1e-3, seed=1, transport=transport), 1e-3)


def test_workers_and_a_checkpoint_change_nothing(result, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first = fq.integrate(target(), tol=1e-2, executor=pool, checkpoint=tmp_path / "run")
    again = fq.integrate(target(), tol=1e-2, checkpoint=tmp_path / "run")
    np.testing.assert_array_equal(first.mean, result.mean)
    np.testing.assert_array_equal(again.mean, result.mean)


def test_given_draws_replace_the_chains(result):
    found = fq.integrate(target(), tol=1e-2, samples=result.sample(1000))
    assert_exact(found)
    assert found.n_evaluations < result.n_evaluations


def test_every_evaluation_is_counted_and_the_limit_holds():
    calls = []

    def counted(x):
        calls.append(len(x))
        return centred(x)

    found = integrate_quietly(target(counted), tol=1e-9, max_evaluations=60_000)
    assert found.stop_reason == "max_evaluations"
    assert sum(calls) == pytest.approx(found.n_evaluations, abs=100)
    assert 45_000 < sum(calls) <= 60_000
    with pytest.raises(BudgetError, match="structure"):
        fq.integrate(target(), max_evaluations=3000)


def test_a_wrong_gradient_is_refused():
    def wrong(x):
        value, slopes = centred(x)
        return value, slopes * np.append(np.ones(GROUPS), 2)

    with pytest.raises(fq.DensityError, match="gradient"):
        fq.integrate(target(wrong), tol=1e-2)


def test_a_large_target_needs_gradients():
    with pytest.raises(ValueError, match=r"300 coordinates.*needs gradients"):
        fq.integrate(fq.Target(plain(standard_normal), 300))


def test_skewed_locals_get_their_own_shapes():
    """Each is the log of a gamma variable, whose scale is global."""
    shapes = np.linspace(1.5, 6, 40)

    def log_density(x):
        own = x[1:] - x[0]
        return log_normal(x[0]) + jnp.sum(shapes * own - jnp.exp(own) - special.gammaln(shapes))

    found = fq.integrate(fq.Target(log_density, 41), tol=1e-2, search="quick")
    assert "shaped" in repr(found.transport)
    assert_right(found, 0.0, np.append(0, special.digamma(shapes)), 1.4, 1e-2)


@pytest.mark.parametrize(
    "other",
    [(20.0, 1.0), (-300.0, 1.0), (0.0, 100.0)],
    ids=["a second mode", "a remote mode", "a wide base"],
)
def test_one_local_with_mass_out_of_reach_is_flagged(other):
    def with_mixture(x):
        value, slopes = centred(x[:, 1:])
        terms = np.array([log_normal(x[:, 0]), log_normal(x[:, 0], *other)])
        pulls = np.array([-x[:, 0], (other[0] - x[:, 0]) / other[1] ** 2])
        own = (special.softmax(terms, axis=0) * pulls).sum(axis=0)
        return value + np.logaddexp(*terms), np.c_[own, slopes]

    wider = fq.Target(plain(with_mixture), GROUPS + 2, gradient=True, vectorized=True)
    found = integrate_quietly(wider, tol=3e-2, search="quick")
    assert "several modes or a far tail" in " ".join(found.diagnostics.reasons)


def test_a_rare_event_in_the_locals_is_flagged():
    found = integrate_quietly(target(), lambda x: x[5] > 6, rtol=0.1, search="quick")
    assert "An output is rare" in " ".join(found.diagnostics.reasons)

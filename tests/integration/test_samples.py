"""Starting from the user's draws, good and bad."""

import math

import numpy as np
import pytest
from scipy import stats

import flowqmc as fq

from .checks import assert_right, log_normal

MEAN, SD = [0.0, 2.0], [1.0, 1.42]
BOUNDS = [(None, None), (0, None)]
DRAWS = np.column_stack(
    [stats.norm.rvs(size=600, random_state=0), stats.gamma.rvs(2, size=600, random_state=1)]
)


def log_density(x, xp=np):
    return log_normal(x[0]) + xp.log(x[1]) - x[1]


@pytest.fixture(scope="module")
def target():
    return fq.Target(log_density, bounds=BOUNDS, names=["a", "b"])


@pytest.mark.parametrize(
    "samples",
    [
        DRAWS.reshape(3, 200, 2),
        DRAWS.tolist(),
        {"b": DRAWS[:, 1], "lp__": np.zeros(600), "a": DRAWS[:, 0]},
        {"a": DRAWS[:, 0].reshape(3, 200), "b": DRAWS[:, 1].reshape(3, 200)},
    ],
    ids=["chains", "lists", "extra columns", "chains by name"],
)
@pytest.mark.slow
def test_the_layout_of_draws_does_not_matter(target, samples):
    expected = fq.integrate(target, n=64, samples=DRAWS)
    result = fq.integrate(target, n=64, samples=samples)
    assert_right(result, 0.0, MEAN, SD, 1e-2)
    assert result.log_evidence == expected.log_evidence


POOR_DRAWS = {
    "repeated rows": np.repeat(DRAWS[:5], 100, axis=0),
    "one row": DRAWS[:1],
    "stuck chain": np.tile(DRAWS[0], (500, 1)),
    "stuck column": np.column_stack([np.zeros(600), DRAWS[:, 1]]),
    "too narrow": MEAN + 0.01 * (DRAWS - MEAN),
    "too wide": 20 * DRAWS,
    "elsewhere": DRAWS + 30,
    "on a bound": np.vstack([DRAWS, [0, 0]]),
    "outlier": np.vstack([DRAWS, [1e12, 1e12]]),
}


@pytest.mark.parametrize("name", POOR_DRAWS)
@pytest.mark.slow
def test_poor_draws_cost_time_only(dialect, name):
    target = dialect.target(lambda x: log_density(x, dialect.xp), bounds=BOUNDS)
    dialect.solves(target, 0.0, MEAN, SD, samples=POOR_DRAWS[name])


def two_modes(xp, centre, sd):
    return lambda x: xp.logaddexp(log_normal(x).sum(), log_normal(x, centre, sd).sum())


def test_draws_from_one_of_two_modes(dialect):
    draws = np.random.default_rng(0).normal(size=(2000, 2))
    target = dialect.target(two_modes(dialect.xp, 12.0, 1.0), 2)
    dialect.solves(target, math.log(2), [6, 6], 6.1, samples=draws)


@pytest.mark.parametrize("weighted", [False, True])
def test_draws_reveal_a_mode_that_no_search_would_find(dialect, weighted):
    rng, rows = np.random.default_rng(0), 20 if weighted else 1000
    draws = np.vstack([rng.normal(size=(1000, 2)), rng.normal(7, 1e-3, size=(rows, 2))])
    weights = np.append(np.ones(1000), np.full(rows, 1000 / rows)) if weighted else None
    target = dialect.target(two_modes(dialect.xp, 7.0, 1e-3), 2)
    dialect.solves(target, math.log(2), [3.5, 3.5], 3.6, samples=draws, weights=weights)


def test_draws_by_name_for_a_prior_with_a_simplex_and_a_fixed_parameter():
    priors = {"p": stats.dirichlet([2, 3, 5]), "fixed": 4.0, "s": stats.expon()}
    draws = {name: priors[name].rvs(500, random_state=0) for name in ("s", "p")}
    result = fq.integrate(fq.Target.from_prior(priors, lambda p: 0.0), tol=5e-3, samples=draws)
    assert_right(result, 0.0, {"p": [0.2, 0.3, 0.5], "s": 1.0}, tol=5e-3)


@pytest.mark.parametrize(
    ("samples", "weights", "message"),
    [
        (np.empty((0, 2)), None, "empty"),
        (np.ones((9, 3)), None, r"shape \(draws, 2\).*\(9, 3\)"),
        (DRAWS.T, None, r"got \(2, 600\)"),
        (np.vstack([DRAWS, [np.nan, 1]]), None, "NaN.*row 600"),
        (np.vstack([DRAWS, [1, -1]]), None, "outside the support.*row 600"),
        ({"a": DRAWS[:, 0]}, None, r"lacks \['b'\]"),
        ({"a": DRAWS[:, 0], "b": DRAWS[:9, 1]}, None, "different numbers"),
        (DRAWS, np.ones(9), "weights of shape"),
        (DRAWS, -np.ones(600), "non-negative"),
    ],
)
def test_faulty_draws_are_named(target, samples, weights, message):
    with pytest.raises(ValueError, match=message):
        fq.integrate(target, samples=samples, weights=weights)


def test_draws_where_the_density_is_zero_are_named():
    target = fq.Target(lambda x: -x[0] if x[0] > 0 else -np.inf, 1)
    with pytest.raises(fq.DensityError, match=r"zero at \d+ of the \d+ draws"):
        fq.integrate(target, samples=-DRAWS[:, 1])

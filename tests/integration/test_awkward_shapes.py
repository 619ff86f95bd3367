"""Densities that are flat, shifted, badly scaled, periodic, multimodal or heavy-tailed."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import flowqmc as fq

from .checks import assert_right, assert_within, integrate_quietly, log_normal, standard_normal

UNIFORM_SD = 12**-0.5
# For problems with no answer, on which any amount of work could be spent.
BRIEFLY = {"max_evaluations": 60_000, "method": fq.Method(flow=False)}


@pytest.mark.parametrize("constant", [0, -3.5, 1e4])
def test_a_constant_likelihood_returns_that_constant(dialect, constant):
    target = dialect.target(lambda x: constant, bounds=[(0, 1), (2, 3)])
    result = dialect.solves(target, constant, [0.5, 2.5], UNIFORM_SD)
    assert result.log_evidence == pytest.approx(constant, abs=1e-4)


def test_a_likelihood_that_is_flat_in_one_direction(dialect):
    target = dialect.target(lambda x: log_normal(x[0], 1, 0.1), bounds=[(-5, 5), (0, 4)])
    dialect.solves(target, math.log(4), [1, 2], [0.1, 4 * UNIFORM_SD])


def test_a_staircase(dialect):
    heights = np.exp(np.arange(4))
    mean = heights @ (np.arange(4) + 0.5) / heights.sum()
    target = dialect.target(lambda x: dialect.xp.floor(x[0]), bounds=[(0, 4)])
    dialect.solves(target, math.log(heights.sum()), [mean], 0.85)


def test_a_small_high_plateau_on_a_flat_floor(dialect):
    def plateau(x):
        return dialect.xp.where(dialect.xp.abs(x - 0.75).max() < 0.1, math.log(100), 0.0)

    evidence = 1 + 99 * 0.04
    mean = (0.5 + 99 * 0.04 * 0.75) / evidence
    result = fq.integrate(dialect.target(plateau, bounds=[(0, 1)] * 2), tol=5e-3)
    assert_right(result, math.log(evidence), [mean] * 2, 0.18, 5e-3)


def test_a_peak_with_a_flat_top(dialect):
    target = dialect.target(lambda x: dialect.xp.minimum(0, 1 - x @ x / 2), 2)
    dialect.solves(target, math.log(4 * math.pi), [0, 0], 1.12)


@pytest.mark.parametrize("constant", [-1e6, 4e4])
@pytest.mark.slow
def test_an_added_constant_moves_the_log_evidence_and_nothing_else(dialect, constant):
    def skewed(x):
        return (2 * x - dialect.xp.exp(x)).sum()

    exact = {"mean": [special.digamma(2)] * 2, "sd": 0.81}
    tidy = dialect.solves(dialect.target(skewed, 2), 0.0, **exact)
    moved = dialect.solves(dialect.target(lambda x: skewed(x) + constant, 2), constant, **exact)
    # Rounding can send two fits as different ways as two seeds do, whose costs differ by 15%.
    assert moved.n_evaluations == pytest.approx(tidy.n_evaluations, rel=0.3)
    # The sums are therefore compared under one map.
    first, second = (
        fq.integrate(dialect.target(g, 2), n=256, transport=tidy.transport)
        for g in (skewed, lambda x: skewed(x) + constant)
    )
    np.testing.assert_allclose(second.mean, first.mean, atol=1e-9)


def correlated(rho):
    return np.array([[1, 0], [rho, math.sqrt(1 - rho**2)]])


GAUSSIANS = {
    "tiny": ([0, 0], 1e-8 * np.eye(2)),
    "huge": ([0, 0], 1e8 * np.eye(2)),
    "mixed scales": ([1e-7, 3, -2e8], np.diag([1e-8, 1, 1e8])),
    "far": ([1e6, -3e4], np.eye(2)),
    "far and narrow": ([1e4, 50], 1e-4 * np.eye(2)),
    "correlated": ([1, 2], correlated(0.99999)),
    "all at once": ([1e-5, 1e9], np.array([[1e-6], [1e6]]) * correlated(-0.99999)),
}


@pytest.mark.parametrize("name", GAUSSIANS)
def test_scale_place_and_correlation_cost_no_accuracy(dialect, name):
    mean, root = map(np.array, GAUSSIANS[name])
    whitener, log_volume = np.linalg.inv(root), np.log(np.diag(root)).sum()
    target = dialect.target(lambda x: standard_normal((x - mean) @ whitener.T), len(mean))
    result = dialect.solves(target, log_volume, mean, np.linalg.norm(root, axis=1))
    assert result.n_evaluations < 100 / dialect.tol


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_scale_of_a_positive_parameter(dialect, scale):
    target = dialect.target(lambda x: -x[0] / scale, bounds=[(0, np.inf)])
    dialect.solves(target, math.log(scale), [scale], scale)


@pytest.mark.parametrize(("centre", "sd", "side"), [(3.0, 1.0, 1e8), (0.3, 1e-8, 1.0)])
def test_a_peak_far_narrower_than_its_bounds(dialect, centre, sd, side):
    target = dialect.target(lambda x: log_normal(x, centre, sd).sum(), bounds=[(-side, side)] * 2)
    dialect.solves(target, 0.0, [centre] * 2, sd)


@pytest.mark.parametrize(
    ("bounds", "mass", "mean"),
    [((None, None), 1, 0), ((0, None), 0.5, 0.79788456), ((-np.inf, 0), 0.5, -0.79788456)],
)
def test_one_dimension(dialect, bounds, mass, mean):
    # The elementwise form returns shape (1,), as code for one dimension tends to.
    dialect.solves(dialect.target(log_normal, bounds=[bounds]), math.log(mass), [mean])


def test_equal_bounds_hold_a_parameter_fixed(dialect):
    target = dialect.target(
        lambda x: log_normal(x[1], x[0], 1.0) + x[2], bounds=[(3, 3), (None, None), (0.1, 0.1)]
    )
    result = dialect.solves(target, 0.1, [3, 3, 0.1])
    assert target.dim == 1
    assert result.mean[[0, 2]].tolist() == [3, 0.1]
    assert result.stderr[[0, 2]].max() < 1e-12


@pytest.mark.parametrize("concentration", [1.0, 50.0])
@pytest.mark.slow
def test_an_angle_costs_the_same_wherever_the_cut_lies(dialect, concentration):
    xp, costs = dialect.xp, []
    log_evidence = math.log(2 * math.pi * special.i0(concentration))
    length = special.i1(concentration) / special.i0(concentration)
    for centre in math.pi, 6.2:
        target = dialect.target(
            lambda x, centre=centre: concentration * xp.cos(x[0] - centre) + log_normal(x[1]),
            bounds=[(0, 2 * math.pi), (None, None)],
            periodic=[0],
        )
        result = dialect.solves(
            target, log_evidence, length, f=lambda x, centre=centre: xp.cos(x[0] - centre)
        )
        assert np.all((result.points[:, 0] >= 0) & (result.points[:, 0] <= 2 * math.pi))
        costs.append(result.n_evaluations)
    assert max(costs) <= 2.5 * min(costs)


MIXTURES = {
    "unequal masses": ([0.97, 0.03], [[-4, 0], [5, 3]], [1.0, 1.0]),
    "unequal widths": ([0.5, 0.5], [[-3, 0], [3, 1]], [1.0, 0.05]),
    "low and wide": ([0.2, 0.7, 0.1], [[0, 0], [15, -10], [-6, 6]], [0.1, 3.0, 0.5]),
    "spike on a slab": ([0.6, 0.4], [[0, 0], [0.5, 0]], [2.0, 0.1]),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_modes_of_unequal_width_and_mass(dialect, name):
    masses, centres, sds = map(np.array, MIXTURES[name])

    def log_density(x):
        terms = np.log(masses) + log_normal(x, centres, sds[:, None]).sum(axis=1)
        return terms.max() + dialect.xp.log(dialect.xp.exp(terms - terms.max()).sum())

    mean = masses @ centres
    sd = np.sqrt(masses @ ((centres - mean) ** 2 + sds[:, None] ** 2))
    dialect.solves(dialect.target(log_density, 2), 0.0, mean, sd)


def test_label_switching_finds_every_labelling(dialect):
    centres = np.array([-3.0, 0.5, 4.0])

    def log_density(x):
        return log_normal(dialect.xp.sort(x), centres, 0.2).sum()

    target = dialect.target(log_density, bounds=[(-10, 10)] * 3)
    dialect.solves(target, math.log(6), [centres.mean()] * 3, centres.std())


def student(xp, dof, dim):
    """An unnormalised multivariate t, and its log evidence."""
    log_evidence = math.lgamma(dof / 2) - math.lgamma((dof + dim) / 2)
    log_evidence += dim / 2 * math.log(dof * math.pi)
    return lambda x: -(dof + dim) / 2 * xp.log1p(x @ x / dof), log_evidence


@pytest.mark.parametrize(("dof", "dim"), [(3, 1), (4, 2)])
def test_power_law_tails_with_a_mean(dialect, dof, dim):
    log_density, log_evidence = student(dialect.xp, dof, dim)
    dialect.solves(dialect.target(log_density, dim), log_evidence, [0] * dim, 1.8)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_bounded_integrand_under_cauchy_tails(dialect, dim):
    log_density, log_evidence = student(dialect.xp, 1, dim)
    target = dialect.target(log_density, dim)
    dialect.solves(target, log_evidence, 0.5, 0.36, f=lambda x: 1 / (1 + x[0] ** 2))


def test_a_pareto_tail_on_a_half_line(dialect):
    target = dialect.target(lambda x: -4 * dialect.xp.log(x[0]), bounds=[(1, None)])
    dialect.solves(target, -math.log(3), [1.5], 0.87)


def test_a_pole_at_a_bound(dialect):
    target = dialect.target(lambda x: -0.5 * dialect.xp.log(x * (1 - x)), bounds=[(0, 1)])
    dialect.solves(target, math.log(math.pi), [0.5], 0.36)


@pytest.mark.parametrize(("bounds", "power"), [((0, 1), 1e-3), ((1, 2), 0.1)])
def test_mass_closer_to_a_bound_than_float64_resolves_is_unreliable(bounds, power):
    target = fq.Target(lambda x: (power - 1) * jnp.log(x[0] - bounds[0]), bounds=[bounds])
    with pytest.warns(fq.UnreliableResultWarning, match="closer to a bound"):
        fq.integrate(target, n=256)


NO_MEAN = {
    "Cauchy": (lambda xp: student(xp, 1, 1)[0], lambda xp: None, math.log(math.pi)),
    "square under t": (
        lambda xp: student(xp, 1.5, 1)[0],
        lambda xp: lambda x: x[0] ** 2,
        student(np, 1.5, 1)[1],
    ),
    "fast growth": (lambda xp: standard_normal, lambda xp: lambda x: xp.exp(x @ x / 2), 0.0),
    "pole": (lambda xp: standard_normal, lambda xp: lambda x: 1 / xp.abs(x[0] - 0.3), 0.0),
}


@pytest.mark.parametrize("name", NO_MEAN)
@pytest.mark.slow
def test_an_integrand_with_no_mean_is_unreliable(dialect, name):
    log_density, f, log_evidence = NO_MEAN[name]
    target, f = dialect.target(log_density(dialect.xp), 1), f(dialect.xp)
    with pytest.warns(fq.UnreliableResultWarning, match="mean may not exist"):
        result = fq.integrate(target, f and dialect.wrap(f), 5e-3, **BRIEFLY)
    assert not result.reliable
    assert_within(result.log_evidence, result.log_evidence_stderr, log_evidence, 5e-3)


IMPROPER = {
    "flat direction": (lambda xp: lambda x: -(x[0] ** 2), {"dim": 2}),
    "flat ridge": (lambda xp: lambda x: -((x[0] + x[1]) ** 2), {"dim": 2}),
    "slow tails": (lambda xp: lambda x: -0.5 * xp.log1p(x @ x), {"dim": 1}),
    "scale prior": (lambda xp: lambda x: -xp.log(x[0]) - x[0], {"bounds": [(0, None)]}),
    "rising": (lambda xp: lambda x: x[0], {"dim": 1}),
    "floor": (lambda xp: lambda x: xp.logaddexp(-(x @ x), -6.0), {"dim": 1}),
}


@pytest.mark.parametrize("name", IMPROPER)
@pytest.mark.slow
def test_an_improper_density_is_unreliable(dialect, name):
    log_density, space = IMPROPER[name]
    target = dialect.target(log_density(dialect.xp), **space)
    result = integrate_quietly(target, tol=5e-3, **BRIEFLY)
    assert not result.reliable
    assert "proper" in " ".join(result.diagnostics.reasons)


@pytest.mark.parametrize("dim", [2, 5])  # in one dimension, the replicates bend the weights
def test_constant_weights_raise_no_false_alarm(dialect, dim):
    method = fq.Method(base="normal", widening=1.0, curved=False, flow=False)
    target = dialect.target(standard_normal, dim)
    result = fq.integrate(target, n=256, method=method)
    assert_right(result, 0.0, [0] * dim, tol=5e-3)
    assert result.diagnostics.ess_share > 0.999

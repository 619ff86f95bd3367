"""The generator's exact answers agree with calculations that see only what flowqmc is given."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import flowqmc as fq
from benchmarks import fresh_fits
from benchmarks.generated import (
    FAMILIES,
    MULTILEVEL_FAMILIES,
    generate,
    integrands,
    quadrature,
    truth,
)
from benchmarks.generated.families.mixtures import Mixture

SEARCHES = ("period", "narrow_event")
REPLICATES, POINTS = 16, 2**14
Z_LIMIT = 6  # for Student's t of 15 degrees, in some hundreds of comparisons


def log_posterior(problem, x):
    """With the priors and the bounds."""
    if problem.priors is not None:
        pairs = zip(problem.priors.values(), x.T, strict=True)
        log_prior = sum(prior.in_scipy().logpdf(column) for prior, column in pairs)
    elif problem.bounds is not None:
        lower, upper = problem.bounds.T
        log_prior = np.where(np.all((lower < x) & (x < upper), axis=1), 0, -np.inf)
    else:
        log_prior = 0
    return np.where(np.isfinite(log_prior), log_prior + problem.in_numpy(x), -np.inf)


def every_integrand(problem):
    kinds = integrands.point, integrands.squares, integrands.indicators, integrands.exponentials
    rng = np.random.default_rng(0)
    return list(filter(None, (kind(rng, problem.model, problem.placement) for kind in kinds)))


def wide_sample(problem, seed):
    """Scrambled Sobol' points of Student's t, and their log density. The truth only centres it."""
    exact, placement = problem.model.truth, problem.placement
    t = stats.t.ppf(stats.qmc.Sobol(problem.dim, rng=seed).random(POINTS) + 2.0**-31, 2)
    factor = np.linalg.cholesky(exact.covariance)
    x = placement.shift + (exact.mean + t @ factor.T) @ placement.matrix.T
    return x, stats.t.logpdf(t, 2).sum(axis=1) - np.linalg.slogdet(placement.matrix @ factor)[1]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in SEARCHES])
def test_answers_match_importance_sampling(family, seed):
    problem = generate(family, seed, dim=max(FAMILIES[family][1], 1 + seed))
    asked, sums = every_integrand(problem), []
    for replicate in range(REPLICATES):
        x, log_proposal = wide_sample(problem, replicate)
        weights = np.exp(log_posterior(problem, x) - log_proposal - problem.log_evidence)
        x, weights = x[weights > 0], weights[weights > 0]
        values = np.hstack([each.function(x, np) - each.mean for each in asked])
        sums.append(np.r_[weights.sum() - POINTS, weights @ values] / POINTS)
    stderr = stats.sem(sums)
    assert stderr[0] < 0.03
    one_point = 1 / POINTS  # at a step, every replicate may count the same points
    np.testing.assert_array_less(np.abs(np.mean(sums, axis=0)), Z_LIMIT * stderr + one_point)


def integrate_quadratic(problem, first):
    """The log mass and mean of the other coordinates, from differences of the log density."""
    count, units = problem.dim - 1, np.diag(problem.placement.matrix)[1:]

    def at(step):
        rest = np.tile(problem.placement.shift[1:] + units * step, (len(first), 1))
        return log_posterior(problem, np.c_[first, rest])

    steps, centre = np.eye(count), at(np.zeros(count))
    ahead = np.array([at(step) for step in steps])
    precision = np.empty((len(first), count, count))
    for i, j in itertools.combinations_with_replacement(range(count), 2):
        curvature = ahead[i] + ahead[j] - centre - at(steps[i] + steps[j])
        precision[:, i, j] = precision[:, j, i] = curvature
    slope = (ahead - centre).T + np.einsum("nii->ni", precision) / 2
    peak = np.linalg.solve(precision, slope[..., None])[..., 0]
    log_volume = np.log(units).sum() - np.linalg.slogdet(precision / (2 * np.pi))[1] / 2
    log_mass = centre + np.sum(slope * peak, axis=1) / 2 + log_volume
    return log_mass, problem.placement.shift[1:] + units * peak


@pytest.mark.parametrize(
    ("family", "seed"),
    [("period", 0), ("narrow_event", 0), ("a_times_b", 0), ("non_centred", 0), ("non_centred", 1)],
)
def test_answers_match_a_fixed_grid(family, seed):
    problem = generate(family, seed, dim=FAMILIES[family][1] + 1)
    lower, upper = problem.priors["x0"].in_scipy().ppf([1e-14, 1 - 1e-12])
    # A period's peaks are even in frequency, and a scale's mass in its logarithm.
    edges = {
        "period": lambda: 1 / np.linspace(1 / upper, 1 / lower, 4000)[::-1],
        "non_centred": lambda: np.geomspace(lower, upper, 200),
    }.get(family, lambda: np.linspace(lower, upper, 4000))()
    first, log_weights = (part.ravel() for part in quadrature.panels(edges[:-1], np.diff(edges)))
    log_masses, means = integrate_quadratic(problem, first)
    log_masses += log_weights

    assert special.logsumexp(log_masses) == pytest.approx(problem.log_evidence, abs=1e-7)
    exact = integrands.point(None, problem.model, problem.placement).mean
    np.testing.assert_allclose(special.softmax(log_masses) @ np.c_[first, means], exact, rtol=1e-6)


@pytest.mark.parametrize(
    "distribution", [stats.t(2.5), stats.loggamma(0.5), stats.laplace_asymmetric(2.0)]
)
def test_a_shape_matches_closed_forms(distribution):
    exact = truth.of_shape(distribution.logpdf)
    found = exact.log_evidence, exact.mean[0], exact.covariance[0, 0]
    np.testing.assert_allclose(found, (0, *distribution.stats("mv")), atol=1e-10)
    for level in -1.5, 0.7:
        assert exact.marginals[0].tail(level) == pytest.approx(distribution.sf(level), abs=1e-11)


@pytest.mark.parametrize("seed", range(8))
def test_rare_events_match_widened_sampling(seed):
    problem = generate("rare_event", seed, dim=1 + seed // 2)
    z = np.random.default_rng(seed).normal(0, 2.5, (500_000, problem.dim))
    x = problem.placement.shift + z @ problem.placement.matrix.T
    log_proposal = stats.norm.logpdf(z, 0, 2.5).sum(axis=1) - problem.placement.log_determinant
    terms = problem.f(x)[:, 0] * np.exp(problem.in_numpy(x) - problem.log_evidence - log_proposal)
    assert abs(terms.mean() - problem.mean[0]) < 4 * stats.sem(terms) < 0.2 * problem.mean[0]


def test_a_basin_is_the_share_of_the_volume_above_the_saddle():
    # Peaks of one height part where the distances from them are as their widths.
    axes = np.array([np.eye(3), 0.5 * np.eye(3)])
    mixture = Mixture(np.array([8, 1]) / 9, np.array([[0.0, 0, 0], [9, 0, 0]]), axes)
    np.testing.assert_allclose(mixture.basins(), [8 / 9, 1 / 9])


@pytest.mark.parametrize("family", FAMILIES)
def test_the_dialects_agree_and_only_one_can_be_traced(family, float64):
    problem = generate(family, 5)
    x = integrands.point(None, problem.model, problem.placement).mean
    point = x if problem.priors is None else dict(zip(problem.priors, x, strict=True))
    assert jax.jit(problem.in_jax)(point) == pytest.approx(problem.in_numpy(point), abs=1e-9)
    with pytest.raises(jax.errors.TracerArrayConversionError):
        jax.jit(problem.in_numpy)(point)
    if problem.f is not None:
        np.testing.assert_allclose(jax.jit(problem.f)(point), problem.f(point), rtol=1e-9)
        assert problem.f(point).shape == problem.mean.shape


@pytest.mark.parametrize("family", FAMILIES)
def test_a_seed_fixes_the_problem_and_neighbours_differ_in_dialect(family):
    problem, again, other = (generate(family, seed) for seed in (0, 0, 1))
    assert (problem.log_evidence, *problem.mean) == (again.log_evidence, *again.mean)
    assert {problem.dialect, other.dialect} == {"jax", "numpy"}
    assert (problem.target().dim, other.target().dim) == (problem.dim, other.dim)


@pytest.mark.slow
def test_a_ridge_of_little_mass_at_long_periods_is_not_left_out_of_the_mean():
    # A millionth of the mass, at 500 times the best period, moves its mean by ten errors.
    problem = generate("period", 3000)
    result = fq.integrate(problem.target(), problem.f, tol=1e-2)
    scores, _ = fresh_fits.errors(problem, result)
    assert result.converged
    assert np.abs(scores).max() < Z_LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("family", MULTILEVEL_FAMILIES)
def test_a_multilevel_truth_agrees_with_a_finer_rule_and_with_its_density(family):
    problem = generate(family, 1, dim=14)
    finer = dataclasses.replace(problem, nodes=problem.nodes + 30)
    assert finer.log_evidence == pytest.approx(problem.log_evidence, abs=1e-7)
    # Given the two leading parameters, the rest are integrated by importance sampling.
    leading, rng = problem.mean[:2], np.random.default_rng(0)
    with jax.enable_x64(True):

        def conditional(own):
            return problem.log_density(jax.numpy.append(leading, own))

        mode, slope, hessian = (
            np.zeros(12),
            jax.jit(jax.grad(conditional)),
            jax.jit(jax.hessian(conditional)),
        )
        for _ in range(20):
            mode -= np.linalg.solve(hessian(mode), slope(mode))
        proposal = stats.multivariate_t(mode, np.linalg.inv(-hessian(mode)), 20, seed=rng)
        points = proposal.rvs(40_000)
        log_weights = np.asarray(jax.jit(jax.vmap(conditional))(points)) - proposal.logpdf(points)
    (log_mass,), (means,) = problem.given(leading[0], leading[1:], np.arange(12))
    weights = np.exp(log_weights - log_mass)
    terms = weights[:, None] * np.c_[np.ones(len(points)), (points - means) / points.std(axis=0)]
    stderr = terms.std(axis=0) / np.sqrt(len(points))
    assert np.all(np.abs(terms.mean(axis=0) - np.eye(13)[0]) < 4 * stderr)
    assert stderr.max() < 0.01

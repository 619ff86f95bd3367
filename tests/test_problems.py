"""Each problem's density, draws and exact answers agree with one another."""

import jax
import numpy as np
import pytest
from scipy import integrate, stats

from flowqmc.problems import PROBLEM_NAMES, get_problem

DRAWS = 20_000
Z_LIMIT = 5  # in standard errors; under a thousand comparisons are made in all


def log_densities(problem, points):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(jax.vmap(problem.log_density))(points))


def assert_mean_is(values, expected):
    stderr = stats.sem(values, axis=0)
    np.testing.assert_array_less(np.abs(values.mean(axis=0) - expected), Z_LIMIT * stderr)


@pytest.mark.parametrize(
    ("name", "first_axis", "second_axis"),
    [
        ("banana", (-9, 9, 150), (-8, 30, 150)),
        ("square", (-9, 9, 100), (-9, 9, 100)),
        ("mixture2", (-3, 7, 150), (-3, 7, 150)),
        ("needle", (-3, 7, 700), (-2, 7, 700)),
        ("warped", (-3, 7, 200), (-3, 7, 200)),
        ("shells2", (-7, 7, 300), (-3.5, 3.5, 150)),
    ],
)
def test_planar_answers_match_quadrature(name, first_axis, second_axis):
    # The trapezoid rule converges geometrically on a smooth density that vanishes at the edges.
    problem = get_problem(name)
    (a, da), (b, db) = (np.linspace(*axis, retstep=True) for axis in (first_axis, second_axis))
    grid = np.stack(np.meshgrid(a, b)).reshape(2, -1)
    masses = np.exp(log_densities(problem, grid.T)) * da * db
    weights = masses / masses.sum()
    assert np.log(masses.sum()) == pytest.approx(problem.log_evidence, abs=1e-12)
    assert np.sum(weights * grid, axis=1) == pytest.approx(problem.mean, abs=1e-12)
    assert np.sum(weights * grid**2, axis=1) == pytest.approx(problem.second_moment, rel=1e-12)
    assert np.cov(grid, aweights=weights, bias=True) == pytest.approx(problem.covariance, abs=1e-11)


@pytest.mark.parametrize("name", sorted(set(PROBLEM_NAMES) - {"funnel", "student"}))
def test_draws_have_the_stated_moments(name):
    problem = get_problem(name)
    x = problem.draw(DRAWS, seed=0)
    assert x.shape == (DRAWS, problem.dim)
    assert_mean_is(x, problem.mean)
    assert_mean_is(x**2, problem.second_moment)


@pytest.mark.parametrize("name", ["mixture30", "bananas10", "turned30", "rosenbrock", "shells10"])
def test_draws_follow_the_density(name):
    # Stein's identity: E[∇log π] = 0 and E[x ∂log π/∂x] = -1 in each coordinate.
    problem = get_problem(name)
    x = problem.draw(DRAWS, seed=1)
    with jax.enable_x64(True):
        score = np.asarray(jax.jit(jax.vmap(jax.grad(problem.log_density)))(x))
    assert_mean_is(score, 0)
    assert_mean_is(x * score, -1)


@pytest.mark.parametrize(
    ("name", "entropy"),
    [
        ("bananas10", 5 * stats.norm(scale=np.sqrt([1, 0.5])).entropy().sum()),
        ("rosenbrock", 5 * stats.norm(scale=np.sqrt([0.5, 1 / 200])).entropy().sum()),
    ],
)
def test_bent_gaussians_keep_their_entropy(name, entropy):
    # Bending and rotating preserve volume, so a wrong constant would show here.
    problem = get_problem(name)
    assert_mean_is(-log_densities(problem, problem.draw(DRAWS, seed=2)), entropy)


def test_mixture30_matches_scipy_and_turned30_is_its_linear_image():
    plain, turned = get_problem("mixture30"), get_problem("turned30")
    x, y = plain.draw(100, seed=0), turned.draw(100, seed=0)
    means = [np.r_[a, b, np.zeros(28)] for a in (-2, 2) for b in (-2, 2)]
    expected = np.log(np.mean([stats.multivariate_normal.pdf(x, m, 0.5) for m in means], axis=0))
    assert log_densities(plain, x) == pytest.approx(expected, abs=1e-11)

    matrix = np.linalg.lstsq(x, y)[0]
    assert np.linalg.svdvals(matrix)[[0, -1]] == pytest.approx([100, 0.01])
    log_det = np.linalg.slogdet(matrix).logabsdet
    assert log_densities(turned, y) == pytest.approx(expected - log_det, abs=1e-9)


def test_funnel_matches_scipy():
    problem = get_problem("funnel")
    x = problem.draw(DRAWS, seed=0)
    neck, rest = stats.norm(scale=3), stats.norm(scale=np.exp(x[:, :1] / 2))
    expected = neck.logpdf(x[:, 0]) + rest.logpdf(x[:, 1:]).sum(axis=1)
    np.testing.assert_allclose(log_densities(problem, x), expected, atol=1e-11)
    uniforms = np.column_stack([neck.cdf(x[:, 0]), rest.cdf(x[:, 1:])])
    assert np.min(stats.kstest(uniforms, stats.uniform.cdf).pvalue) > 1e-5
    assert problem.second_moment == pytest.approx([9] + [stats.lognorm(3).mean()] * 9)


def test_student_matches_scipy():
    problem = get_problem("student")
    shape = np.where(np.eye(5), 1.0, 0.9)
    x = problem.draw(DRAWS, seed=0)
    expected = stats.multivariate_t(shape=shape, df=3).logpdf(x)
    np.testing.assert_allclose(log_densities(problem, x), expected, atol=1e-11)
    distances = np.sum(x * np.linalg.solve(shape, x.T).T, axis=1)
    assert stats.kstest(distances / 5, stats.f(5, 3).cdf).pvalue > 1e-4
    assert problem.second_moment == pytest.approx(np.full(5, stats.t(3).var()))


def test_shells10_matches_radial_quadrature():
    problem = get_problem("shells10")
    r = np.linspace(1, 3, 201)
    ray = np.zeros((len(r), 10))
    ray[:, 0] = 3.5 + r  # leads away from the other shell
    radial = np.exp(log_densities(problem, ray)) * r**9
    sphere_area = np.pi**5 / 12
    evidence = 2 * sphere_area * integrate.trapezoid(radial, r)
    assert np.log(evidence) == pytest.approx(problem.log_evidence, abs=1e-12)
    assert np.average(r**2, weights=radial) / 10 == pytest.approx(problem.second_moment[1], 1e-12)


def test_one_problem_serves_both_precisions():
    problem = get_problem("turned30")
    x = problem.draw(3, seed=0)
    double = log_densities(problem, x)
    with jax.enable_x64(False):
        single = jax.jit(jax.vmap(problem.log_density))(x.copy())
    assert (single.dtype, double.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(single, double, rtol=1e-4)
    np.testing.assert_array_equal(log_densities(problem, x), double)


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match=r"'bananna'.*banana, square"):
        get_problem("bananna")

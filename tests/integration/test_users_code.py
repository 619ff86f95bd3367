"""Functions that keep state, hide exceptions, round, are random, or are compiled already."""

import contextlib
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import flowqmc as fq
from flowqmc.budget import Budget
from flowqmc.execution import Runner
from flowqmc.targets.density import Density

from .checks import assert_right, assert_within, log_normal, plain, standard_normal

ROUGH = 5e-3


@pytest.mark.parametrize("fallback", [-np.inf, -1e10, 0.0])
def test_code_that_swallows_every_exception(fallback):
    def log_density(x):
        try:
            return float(standard_normal(x - 1))
        except Exception:
            return fallback

    assert_right(fq.integrate(fq.Target(log_density, 2), tol=ROUGH), 0.0, [1, 1], tol=ROUGH)


def test_jax_code_that_updates_its_argument():
    target = fq.Target(lambda x: standard_normal((x @ np.eye(2)).at[0].add(-1.0)), 2)
    assert_right(fq.integrate(target, tol=ROUGH), 0.0, [1, 0], tol=ROUGH)


def test_code_that_drops_one_term_on_an_exception():
    def log_density(x):
        try:
            tilt = math.fsum(x)
        except Exception:
            tilt = 0.0
        return standard_normal(x) + tilt

    assert_right(fq.integrate(fq.Target(log_density, 2), tol=ROUGH), 1.0, [1, 1], tol=ROUGH)


@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
def test_a_swallowed_branch_that_matters_only_near_the_mass(xp):
    def log_density(x):
        try:
            bonus = 1.0 if abs(x[0] - 500) < 10 else 0.0
        except Exception:
            bonus = 0.0
        return xp.sum(log_normal(x, 500.0)) + bonus

    assert_right(fq.integrate(fq.Target(log_density, 1), tol=2e-2), 1.0, [500], tol=2e-2)


def test_a_swallowed_branch_in_a_tail():
    def log_density(x):
        try:
            if x[0] > 2.5:
                return -np.inf
        except Exception:
            pass
        return log_normal(x[0], 1.5, 0.4)

    exact = stats.truncnorm(-np.inf, 2.5, 1.5, 0.4)
    result = fq.integrate(fq.Target(log_density, bounds=[(-1, 3.5)]))
    assert_right(result, stats.norm.logcdf(2.5), [exact.mean()], 0.4)


def test_a_swallowed_assignment_in_a_helper():
    """JAX refuses this with a plain TypeError, in a frame that adds nothing to the trace."""

    def fill(array, where, value):
        with contextlib.suppress(Exception):
            array[where] = value

    def log_density(x):
        terms = log_normal(x, 1.5, 0.4)
        fill(terms, x > 2.5, -np.inf)
        return terms.sum()

    exact = stats.truncnorm(-np.inf, 2.5, 1.5, 0.4)
    result = fq.integrate(fq.Target(log_density, bounds=[(-1, 3.5)]))
    assert_right(result, stats.norm.logcdf(2.5), [exact.mean()], 0.4)


def test_an_integrand_that_swallows_the_exception_of_a_rare_branch():
    def f(x):
        try:
            return x[0] + (10.0 if x[0] > 2.5 else 0.0)
        except Exception:
            return x[0]

    result = fq.integrate(fq.Target(standard_normal, 1), f, tol=ROUGH)
    assert_right(result, 0.0, 10 * stats.norm.sf(2.5), 1.4, ROUGH)


def test_code_that_remembers_its_last_argument():
    class Memoised:
        last = value = None

        def __call__(self, x):
            if self.last is None or not np.array_equal(x, self.last):
                self.last, self.value = x, standard_normal(x - 1)
            return self.value

    assert_right(fq.integrate(fq.Target(Memoised(), 2), tol=ROUGH), 0.0, [1, 1], tol=ROUGH)


def test_code_that_computes_something_on_its_first_call():
    cache = {}

    def log_density(x):
        if not cache:
            cache["centre"] = 0 * x + 1
        return standard_normal(x - cache["centre"])

    assert_right(fq.integrate(fq.Target(log_density, 2), tol=ROUGH), 0.0, [1, 1], tol=ROUGH)
    assert isinstance(cache["centre"], np.ndarray)


def test_code_that_asks_for_the_type_of_its_argument():
    def log_density(x):
        return standard_normal(x - 1 if isinstance(x, np.ndarray) else x)

    assert_right(fq.integrate(fq.Target(log_density, 2), tol=ROUGH), 0.0, [1, 1], tol=ROUGH)


@pytest.mark.parametrize("vectorized", [False, True])
def test_code_that_overwrites_its_argument_and_reuses_a_buffer(vectorized):
    buffer = np.zeros(2)

    def log_density(x):
        x[..., 0] -= 1
        return standard_normal(x)

    def f(x):
        buffer[:] = x
        x[:] = 0
        return buffer

    result = fq.integrate(fq.Target(log_density, 2, vectorized=vectorized), f, tol=ROUGH)
    assert_right(result, 0.0, [1, 0], tol=ROUGH)
    np.testing.assert_allclose(np.exp(result.log_weights) @ result.points, [1, 0], atol=0.03)


def test_a_callback_out_of_jax():
    on_host = plain(standard_normal)

    def log_density(x):
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(x.shape[:1], x.dtype), x)

    result = fq.integrate(fq.Target(log_density, 1, vectorized=True), tol=ROUGH)
    assert_right(result, 0.0, [0], tol=ROUGH)


def test_a_loop_that_jax_cannot_differentiate():
    def log_density(x):
        halve = lambda state: (state[0] + 1, state[1] / 2)  # noqa: E731
        return standard_normal(jax.lax.while_loop(lambda state: state[0] < 2, halve, (0, x))[1])

    assert_right(fq.integrate(fq.Target(log_density, 2)), math.log(16), [0, 0], 4)


@pytest.mark.parametrize("offset", [0.0, -3e4])
def test_a_density_in_float32_stops_with_errors_that_allow_for_it(dialect, offset):
    target = dialect.target(lambda x: (log_normal(x[0]) + offset).astype(np.float32), 1)
    result = fq.integrate(target, tol=1e-11)
    assert result.stop_reason == "precision"
    assert_right(result, offset, [0], tol=1e-2 if offset else 1e-5)
    assert result.n_evaluations < 10**6


def partly_in_float32(x):
    return log_normal(x[0]).astype(np.float32).astype(float) + log_normal(x[1])


def test_float32_inside_a_traced_density_is_noticed():
    result = fq.integrate(fq.Target(partly_in_float32, 2), tol=1e-11)
    assert result.stop_reason == "precision"
    assert_right(result, 0.0, [0, 0], tol=1e-5)


def test_float32_hidden_inside_plain_code_shows_in_the_errors():
    target = fq.Target(plain(lambda x: partly_in_float32(x.T)), 2, vectorized=True)
    result = fq.integrate(target, n=4096, method=fq.Method(flow=False))
    assert_right(result, 0.0, [0, 0], tol=1e-5)


@pytest.mark.parametrize("noise", [1.0, 1e-3])
@pytest.mark.parametrize("xp", [np, jnp], ids=["numpy", "jax"])
def test_a_random_density_is_named(xp, noise):
    rng = np.random.default_rng(0)
    target = fq.Target(lambda x: xp.sum(log_normal(x)) + noise * rng.normal(), 2)
    with pytest.raises(fq.DensityError, match="random"):
        fq.integrate(target, search=2000)  # noise makes peaks without number


def test_rounding_that_depends_on_the_batch_is_judged_at_the_mass():
    def log_density(x):
        return standard_normal(np.asarray(x) - 30) * (1 + 1e-7 * (len(x) % 2))

    result = fq.integrate(fq.Target(log_density, 2, vectorized=True), tol=1e-2)
    assert_right(result, 0.0, [30, 30], tol=1e-2)


def test_a_random_integrand_is_not_frozen_by_tracing():
    rng = np.random.default_rng(0)
    result = fq.integrate(fq.Target(standard_normal, 1), lambda x: x[0] + rng.normal(), tol=2e-2)
    assert_right(result, 0.0, 0.0, 1.42, 2e-2)


@pytest.mark.parametrize(
    "wrap", [lambda function: function, plain], ids=["traced", "in NumPy code"]
)
@pytest.mark.parametrize("used_before", [False, True])
def test_a_density_that_the_user_compiles_in_float32(used_before, wrap):
    centre = np.array([1e4 + 1e-4, 0.1])  # float32 would lose a tenth of a standard deviation
    log_density = jax.jit(lambda x: jnp.sum(log_normal(x, centre, 1e-3)))
    point = np.float32([1e4, 0.1])
    before = log_density(point) if used_before else None
    target = fq.Target(wrap(log_density), 2)
    assert_right(fq.integrate(target, tol=ROUGH), 0.0, centre, 1e-3, ROUGH)

    after = log_density(point)
    assert after.dtype == jnp.float32
    assert before is None or after == before
    assert jax.jit(lambda x: x + centre)(point).dtype == jnp.float32
    assert jax.grad(log_density)(point).dtype == jnp.float32
    assert_right(fq.integrate(target, tol=ROUGH), 0.0, centre, 1e-3, ROUGH)


def test_data_that_the_users_other_programs_captured():
    data = np.array([0.1, 0.7, 1e4 + 1e-4])
    residuals = jax.jit(lambda x: x - data)
    residuals(np.zeros(3, np.float32))
    target = fq.Target(lambda x: jnp.sum(log_normal(x, data, 1e-3)), 3)
    assert_right(fq.integrate(target), 0.0, data, 1e-3)
    np.testing.assert_allclose(residuals(np.zeros(3, np.float32)), -data, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(lambda x: data - x)(jnp.zeros(3)), data, rtol=1e-6)


@pytest.mark.parametrize("how", ["in place", "0-d in place", "rebound", "number"])
def test_data_that_changes_between_two_calls(dialect, how):
    data = {"centre": 1.0 if how == "number" else np.ones(() if "0-d" in how else 2)}
    target = dialect.target(lambda x: standard_normal(x - data["centre"]), 2)

    def f(x):
        return x + data["centre"]

    f = dialect.wrap(f)
    assert_right(fq.integrate(target, f, dialect.tol), 0.0, [2, 2], tol=dialect.tol)
    if "in place" in how:
        data["centre"] += 2
    else:
        data["centre"] = data["centre"] + 2
    assert_right(fq.integrate(target, f, dialect.tol), 0.0, [6, 6], tol=dialect.tol)


def test_the_users_compiled_programs_survive_a_call_that_pins_nothing():
    traces, data = [], np.array([0.5, 1.5])
    doubled = jax.jit(lambda x: traces.append(1) or 2 * x)
    doubled(1.0)

    def log_density(x):
        total = jax.lax.scan(lambda total, y: (total + log_normal(y, x[0]), None), 0.0, data)[0]
        return total + jax.scipy.special.log_ndtr(40 + x[0])

    assert_right(fq.integrate(fq.Target(log_density, 1)), mean=[1.0])
    doubled(1.0)
    assert len(traces) == 1


def test_a_product_that_xla_miscompiles():
    matrix = np.random.default_rng(0).normal(size=(300, 300)) / 300

    def log_density(x):
        data = jnp.asarray(matrix)
        return log_normal(x[0], (data @ jnp.ones_like(data)).sum() / 300)

    target = fq.Target(log_density, 1)
    assert_right(fq.integrate(target), 0.0, [matrix.sum()])
    assert Density(target, Budget(), Runner()).model.compiled


def test_jax_is_left_in_its_own_precision():
    result = fq.integrate(fq.Target(standard_normal, 1))
    assert not jax.config.jax_enable_x64
    assert jnp.ones(1).dtype == jnp.float32
    assert type(result.mean) is np.ndarray
    assert result.mean.dtype == np.float64


def test_a_user_who_has_turned_float64_on_gets_the_same_result():
    single = fq.integrate(fq.Target(lambda x: -x[0], bounds=[(0, None)]))
    with jax.enable_x64(True):
        double = fq.integrate(fq.Target(lambda x: -x[0], bounds=[(0, None)]))
    assert double.log_evidence == single.log_evidence


def test_integer_bounds_are_cast(dialect):
    target = dialect.target(lambda x: dialect.xp.log(x[0]), bounds=np.array([[0, 3]]))
    dialect.solves(target, math.log(4.5), [2.0], 0.71)


@pytest.mark.parametrize("shape", [(2,), (2, 2), (0,)])
def test_a_density_of_the_wrong_shape_is_named(dialect, shape):
    target = dialect.target(lambda x: x[0] * dialect.xp.ones(shape), 2)
    with pytest.raises(fq.DensityError, match="one number per point"):
        fq.integrate(target)


@pytest.mark.parametrize(
    "log_density",
    [lambda x: -(x**2).sum(), lambda x: -(x**2).sum(axis=0), lambda x: -(x**2)],
    ids=["one number", "wrong axis", "not summed"],
)
def test_a_vectorized_density_of_the_wrong_shape_is_named(dialect, log_density):
    with pytest.raises(fq.DensityError, match="per point"):
        fq.integrate(dialect.target(log_density, 2, vectorized=True))


def test_a_vectorized_density_that_mixes_its_rows_is_named(dialect):
    target = dialect.target(lambda x: standard_normal(x) - (x**2).sum(), 2, vectorized=True)
    with pytest.raises(fq.DensityError, match="other points"):
        fq.integrate(target)


def test_a_density_that_returns_nothing_is_named():
    with pytest.raises(TypeError, match="must return a number"):
        fq.integrate(fq.Target(lambda x: None, 2))


def test_a_coordinate_beyond_the_dimension_is_an_error():
    # JAX would clamp the index, and integrate another density.
    with pytest.raises(IndexError):
        fq.integrate(fq.Target(lambda x: jnp.sum(log_normal(x)) + jnp.sin(x[2]), 2))


@pytest.mark.parametrize("vectorized", [False, True])
def test_scipy_code_needs_no_flag(vectorized):
    normal = stats.multivariate_normal([1, 2], [[1, 0.5], [0.5, 1]])
    target = fq.Target(normal.logpdf, 2, vectorized=vectorized)
    assert_right(fq.integrate(target, tol=ROUGH), 0.0, [1, 2], tol=ROUGH)


def test_a_vectorized_density_is_given_large_batches():
    sizes = []

    def log_density(x):
        sizes.append(len(x))
        return standard_normal(x)

    result = fq.integrate(fq.Target(plain(log_density), 2, vectorized=True))
    assert_within(result.log_evidence, result.log_evidence_stderr, 0.0, 1e-3)
    assert sum(sizes) == result.n_evaluations > 20 * len(sizes)


def test_a_density_with_two_factorisations_does_not_deadlock():
    def log_density(x):
        first, second = (jnp.linalg.cholesky(jnp.eye(50) * jnp.exp(x[i] / 25)) for i in (0, 1))
        return jnp.log(jnp.diag(first)).sum() + jnp.log(jnp.diag(second)).sum() - x @ x / 2

    result = fq.integrate(fq.Target(log_density, 2), tol=1e-2)
    assert_right(result, np.log(2 * np.pi) + 1, [1.0, 1.0], tol=1e-2)

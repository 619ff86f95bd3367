"""Integrands that are huge, constant, numerous, stepped or rarely different from zero."""

import math
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import flowqmc as fq

from .checks import assert_right, assert_within, standard_normal


@pytest.fixture(scope="module")
def normal():
    return fq.Target(standard_normal, 2)


@pytest.mark.parametrize("size", [1e60, 1e-60, 1e200, 1e-200])
def test_outputs_of_very_different_sizes(dialect, normal, size):
    sizes = np.array([1, size])
    dialect.solves(normal, 0.0, sizes, 1.42 * sizes, f=lambda x: sizes * x**2)


def test_a_small_spread_around_a_large_value(dialect, normal):
    dialect.solves(normal, 0.0, 1e9 + 1, 1.42, f=lambda x: 1e9 + x[0] ** 2)


@pytest.mark.parametrize("goal", [{"tol": 5e-3}, {"rtol": 5e-3}])
@pytest.mark.parametrize("constant", [0.0, 7.0])
def test_a_constant_output_does_not_hold_up_the_run(dialect, normal, constant, goal):
    f = dialect.wrap(lambda x: {"constant": constant, "square": x[0] ** 2})
    result = fq.integrate(normal, f, **goal)
    assert result.stop_reason == "tolerance"
    assert result.mean["constant"] == constant
    assert result.diagnostics.bounded_outputs == ("constant",)
    assert_right(result, 0.0, {"square": 1.0}, 1.42, 5e-3)


def test_a_relative_tolerance_on_a_mean_of_zero_still_stops(dialect, normal):
    result = fq.integrate(normal, dialect.wrap(lambda x: x[0] ** 3), rtol=1e-2)
    assert result.stop_reason == "tolerance"
    assert_right(result, 0.0, 0.0, math.sqrt(15), 1e-2)


@pytest.mark.parametrize("edge", [-np.inf, 2.0])
def test_complex_outputs_are_refused(normal, edge):
    with pytest.raises(TypeError, match="complex"):
        fq.integrate(normal, lambda x: 1j * x[0] if x[0] > edge else x[0], tol=5e-3)


def test_complex_outputs_of_jax_code_are_refused(normal):
    with pytest.raises(TypeError, match="complex"):
        fq.integrate(normal, lambda x: {"wave": 1j * x[0]})


@pytest.mark.slow
def test_300_000_outputs_take_memory_in_proportion(dialect):
    slopes = np.linspace(1, 2, 300_000)
    target, f = fq.Target(standard_normal, 1), dialect.wrap(lambda x: slopes * x[0] ** 2)
    tracemalloc.start()
    try:
        result = fq.integrate(target, f, n=32, replicates=8)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_right(result, 0.0, slopes, 1.42 * slopes, 5e-2)
    assert peak < 250 * slopes.nbytes
    assert len(repr(result).splitlines()) < 60


@pytest.mark.parametrize("dtype", [bool, int, np.float32])
def test_an_indicator(dialect, normal, dtype):
    chance = stats.norm.sf(1)
    dialect.solves(normal, 0.0, chance, 0.37, f=lambda x: (x[0] > 1).astype(dtype))


@pytest.mark.parametrize("floor", [0.0, 1.0], ids=["alone", "on a slope"])
def test_intervals_for_a_step_cover(floor, unaudited):
    target = fq.Target(standard_normal, 1)
    transport, edges = fq.integrate(target).transport, np.linspace(-2, 2, 41)

    def f(x):
        return (x[0] > edges) + floor * x[0]

    covered = []
    for seed in range(10):
        lower, upper = fq.integrate(
            target, f, seed=seed, n=256, transport=transport, search=256
        ).error_interval()
        covered.append((lower <= stats.norm.sf(edges)) & (stats.norm.sf(edges) <= upper))
        assert np.max(upper - lower) < 0.02
    assert np.mean(covered) > 0.9


@pytest.mark.parametrize("goal", [{}, {"rtol": 2e-2}])
def test_an_event_of_probability_1e_5_is_resolved(dialect, normal, goal):
    edge = stats.norm.isf(1e-5) * math.sqrt(2)
    result = fq.integrate(normal, dialect.wrap(lambda x: x[0] + x[1] > edge), **goal)
    assert result.reliable
    assert_within(result.mean, result.stderr, 1e-5, 1e-5 * goal.get("rtol", 0.5))
    assert result.n_evaluations < 200_000


def test_the_complement_of_a_rare_event(dialect, normal):
    result = fq.integrate(normal, dialect.wrap(lambda x: x[0] < stats.norm.isf(1e-5)))
    assert_within(result.mean, result.stderr, 1 - 1e-5, 5e-6)


def test_a_rare_event_in_two_places(dialect, normal):
    edge = stats.norm.isf(5e-6)
    result = fq.integrate(normal, dialect.wrap(lambda x: abs(x[0]) > edge), rtol=2e-2)
    assert_within(result.mean, result.stderr, 1e-5, 2e-7)


def test_an_event_that_is_never_hit_gets_a_bound(dialect, normal):
    result = fq.integrate(normal, dialect.wrap(lambda x: abs(x[0] - 1) < 1e-9), tol=5e-3)
    assert result.mean == 0
    assert 2e-9 * stats.norm.pdf(1) < result.error_interval()[1] < 1e-2
    assert result.diagnostics.bounded_outputs == ("f",)
    assert "< " in repr(result)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: np.zeros(1 + int(x[0] > 0)), "shape"),
        (lambda x: {"a": 1.0} if x[0] > 0 else {"b": 1.0}, "keys"),
        (lambda x: {"outer": {"inner": x}}, "flat dict"),
        (lambda x: None, "no (value|numbers)"),
        (lambda x: x[:0], "no numbers"),
        (lambda x: "text", "numbers"),
    ],
)
def test_outputs_that_are_no_fixed_set_of_numbers_are_named(normal, f, message):
    with pytest.raises((fq.DensityError, TypeError), match=message):
        fq.integrate(normal, f, tol=5e-3)


def test_a_list_of_outputs_is_an_array(dialect, normal):
    result = dialect.solves(normal, 0.0, [0, 1], [1, 1.42], f=lambda x: [x[0], x[1] ** 2])
    assert result.mean.shape == (2,)

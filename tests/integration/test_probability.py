"""The probabilities of rare events."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import flowqmc as fq
from flowqmc.fitting import rare

from .checks import assert_within, standard_normal


def assert_probability(result, exact, rtol):
    assert result.converged, (result.stop_reason, result.diagnostics.reasons)
    assert_within(result.mean, result.stderr, exact, 1.2 * rtol * exact)


def test_a_half_space(dialect):
    target, g = dialect.target(standard_normal, 4), dialect.wrap(lambda x: x.sum() / 2)
    assert_probability(fq.probability(target, g, stats.norm.isf(1e-7)), 1e-7, 1e-2)


@pytest.mark.slow
def test_two_regions_of_unequal_probability(dialect):
    g = dialect.wrap(lambda x: dialect.xp.maximum(x[0] - 4.5, -x[1] - 4.7))
    result = fq.probability(dialect.target(standard_normal, 3), g)
    first, second = special.ndtr([-4.5, -4.7])
    assert_probability(result, first + second - first * second, 1e-2)


def test_a_region_that_the_search_hit_and_the_fit_lost_is_regained(monkeypatch):
    cover_of = rare._cover_of

    def forgetful(*arguments):
        cover = cover_of(*arguments)
        centres = np.array([component.centre for component in cover.mixture.components])
        kept = cover.mixture.take(np.flatnonzero(centres[:, 0] > 0))
        return replace(cover, fit=cover.fit._replace(mixture=kept))

    monkeypatch.setattr(rare, "_cover_of", forgetful)
    result = fq.integrate(fq.Target(standard_normal, 5), lambda x: abs(x[0]) > 6.5, rtol=2e-2)
    assert_probability(result, 2 * special.ndtr(-6.5), 2e-2)


@pytest.mark.slow
def test_an_event_of_twenty_regions():
    target, level = fq.Target(standard_normal, 20), 5.33
    result = fq.integrate(target, lambda x: x.max() > level, rtol=2e-2)
    assert_probability(result, -math.expm1(20 * special.log_ndtr(level)), 2e-2)


def test_nan_from_g_is_not_counted_as_safe(dialect):
    g = dialect.wrap(lambda x: dialect.xp.where(x[1] > 1, np.nan, x[0]))
    with pytest.raises(ValueError, match=r"NaN|nan"):
        fq.probability(dialect.target(standard_normal, 2), g, 2.0)


def test_nan_from_g_in_the_failure_region_alone_is_not_counted_as_safe(dialect):
    g = dialect.wrap(lambda x: dialect.xp.where(x[0] > 5.1, np.nan, x[0]))
    with pytest.raises(ValueError, match=r"NaN|nan"):
        fq.probability(dialect.target(standard_normal, 2), g, 5.0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"g": 3}, TypeError, "g must be a function"),
        ({"above": math.nan}, ValueError, "above must be a finite number"),
        ({"above": math.inf}, ValueError, "above must be a finite number"),
        ({"above": "3"}, ValueError, "above must be a finite number"),
        ({"above": [1, 2]}, ValueError, "above must be a finite number"),
        ({"rtol": 0}, ValueError, "rtol must be a positive"),
        ({"target": standard_normal}, TypeError, "must be a Target"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        fq.probability(**{"target": fq.Target(standard_normal, 2), "g": jnp.sum} | options)


def test_a_warning_points_at_the_caller():
    with pytest.warns(fq.UnreliableResultWarning) as warned:
        fq.probability(fq.Target(standard_normal, 2), jnp.sum, n=2)
    assert warned[0].filename == __file__

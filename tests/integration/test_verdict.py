"""Each reason for which a result is marked unreliable."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

import flowqmc as fq

from .checks import assert_right, log_normal, standard_normal

AFFINE = {"flow": False, "curved": False, "charts": 1}


@pytest.fixture(scope="module")
def target():
    return fq.Target(standard_normal, 2)


@pytest.fixture(scope="module")
def transport(target):
    """The exact map of the standard normal, with no widening."""
    method = fq.Method(base="normal", widening=1.0, points="sobol", **AFFINE)
    return fq.integrate(target, n=256, method=method).transport


def unreliable(reason, *args, **kwargs):
    with pytest.warns(fq.UnreliableResultWarning, match=reason) as warned:
        result = fq.integrate(*args, **kwargs)
    assert not result.reliable
    assert str(warned[0].message) == " ".join(result.diagnostics.reasons)
    assert warned[0].filename == __file__
    assert "NOT RELIABLE" in repr(result)
    return result


def test_a_sound_result_has_no_reasons(target, transport):
    result = fq.integrate(target, transport=transport)
    assert_right(result, 0.0, [0, 0])
    assert result.diagnostics.reasons == ()
    assert result.diagnostics.ess == pytest.approx(16 * result.diagnostics.n, rel=1e-3)


def test_heavy_tailed_weights_end_the_run(transport):
    wide = fq.Target(lambda x: standard_normal(x / 5), 2)
    result = unreliable("weights have a heavy tail", wide, transport=transport)
    assert result.diagnostics.pareto_k > 0.7
    assert result.stop_reason == "unreliable"


def test_too_few_effective_points(target, transport):
    unreliable("Only 32 points are effective", target, n=2, transport=transport)


def test_replicates_that_disagree(transport):
    narrow = fq.Target(lambda x: standard_normal(x / 0.3), 2)
    unreliable("replicates disagree", narrow, n=2, replicates=1024, transport=transport)


def test_mass_that_a_search_finds_and_the_map_does_not_cover(transport):
    def two_modes(x):
        return jnp.logaddexp(standard_normal(x), np.log(0.05) + log_normal(x, 15.0).sum())

    result = unreliable("does not cover", fq.Target(two_modes, 2), transport=transport)
    assert result.diagnostics.uncovered_mass == pytest.approx(0.05, rel=0.3)


@pytest.mark.parametrize(
    "added",
    [lambda x: log_normal(x, 0.7, 0.01).sum(), lambda x: -3 * math.log(2)],
    ids=["a narrow mode", "a flat floor"],
)
def test_mass_that_is_added_far_from_a_given_map(added):
    def peak(x):
        return log_normal(x, 0, 0.03).sum()

    box = [(-1, 1)] * 3
    transport = fq.integrate(fq.Target(peak, bounds=box), tol=1e-2).transport
    target = fq.Target(lambda x: jnp.logaddexp(peak(x), math.log(0.1) + added(x)), bounds=box)
    unreliable("does not cover", target, tol=1e-2, transport=transport)


def test_the_verdict_on_a_changed_target_stays_with_the_transport(transport):
    moved = fq.Target(lambda x: jnp.logaddexp(standard_normal(x), standard_normal(x - 20)), 2)
    first = unreliable("does not cover", moved, n=256, transport=transport)
    unreliable("does not cover", moved, n=256, transport=first.transport)


def test_a_map_that_had_not_settled(target, transport):
    unsettled = replace(transport, report=replace(transport.report, settled=False))
    unreliable("still changing", target, transport=unsettled)


def test_a_collapsed_run_has_infinite_error_bars(transport):
    moved = fq.Target(lambda x: standard_normal(x - 8), 2)
    result = unreliable("does not cover", moved, n=256, transport=transport)
    assert np.isfinite([*result.mean, result.log_evidence]).all()
    assert np.isposinf([*result.stderr, *result.integral_stderr, result.log_evidence_stderr]).all()
    assert result.log_evidence_interval() == (-math.inf, math.inf)
    assert not result.converged


def test_converged_means_reliable_and_as_accurate_as_asked(target, transport):
    assert fq.integrate(target, tol=1e-2, transport=transport).converged
    assert fq.integrate(target, n=256, transport=transport).converged
    short = fq.integrate(target, tol=1e-9, max_evaluations=20_000, transport=transport)
    assert (short.stop_reason, short.reliable, short.converged) == ("max_evaluations", True, False)
    few = unreliable("points are effective", target, n=2, transport=transport)
    assert (few.stop_reason, few.converged) == ("n", False)


def test_a_search_that_the_budget_cuts_short_is_unreliable():
    def two_modes(x):
        return float(np.logaddexp(-2 * np.sum((x - 3) ** 2), -2 * np.sum((x + 3) ** 2)))

    with pytest.warns(fq.UnreliableResultWarning, match="search for modes"):
        fq.integrate(fq.Target(two_modes, 10), tol=3e-2, max_evaluations=3000)


def test_a_plain_integrals_map_is_checked_against_a_new_integrand():
    def bump(x, centre=0.25):
        return jnp.exp(-jnp.sum((x - centre) ** 2) / 8e-4)

    box = fq.Target(bounds=[(0, 1)] * 2)
    transport = fq.integrate(box, bump, rtol=1e-3).transport
    with pytest.warns(fq.UnreliableResultWarning, match="does not cover"):
        fq.integrate(box, lambda x: bump(x) + bump(x, 0.75), rtol=1e-3, transport=transport)


def test_a_rare_payoff_beyond_a_frozen_map_gets_a_bound_in_its_own_units():
    target = fq.Target(standard_normal, 10)
    transport = fq.integrate(target, tol=1e-2).transport
    with pytest.warns(fq.UnreliableResultWarning, match="just a bound"):
        result = fq.integrate(
            target, lambda x: 1e12 * jnp.maximum(x[0] - 6.5, 0), rtol=1e-2, transport=transport
        )
    exact = 1e12 * (
        math.exp(-(6.5**2) / 2) / math.sqrt(2 * math.pi) - 3.25 * math.erfc(6.5 / 2**0.5)
    )
    assert result.mean == 0
    assert result.error_interval()[1] > exact > 1


@pytest.mark.parametrize("seed", range(3))
def test_a_power_law_on_a_half_line_gains_no_mass_at_overflow(seed):
    target = fq.Target(lambda x: -2 * jnp.log(x[0]) - 1 / x[0], bounds=[(0, None)])
    result = fq.integrate(target, jnp.log, seed=seed)
    assert_right(result, 0.0, [np.euler_gamma], tol=2e-3)

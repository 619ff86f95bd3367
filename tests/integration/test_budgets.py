"""Limits on evaluations and time, Ctrl-C, and the progress display."""

import functools
import io
import math
import time

import numpy as np
import pytest
from scipy import special

import flowqmc as fq

from .checks import Counted, assert_right, assert_within, integrate_quietly, standard_normal

MEAN = [special.digamma(2)] * 2
NO_FLOW = fq.Method(flow=False)


def skewed(x):
    """Two independent logs of gamma variables, normalised."""
    return (2 * x - np.exp(x)).sum(axis=-1)


def assert_right_or_flagged(result):
    assert np.isfinite([*result.mean, *result.stderr, result.log_evidence]).all()
    if result.reliable:
        assert_right(result, 0.0, MEAN, tol=0.1)


@functools.cache
def calls_of_the_fit(vectorized=False, has_integrand=False):
    """Those to the density and to the integrand, before the final run of an unbroken call."""

    class Fitted(Exception):
        pass

    def stop(*_):
        raise Fitted

    density, f = Counted(skewed), Counted(lambda x: x)
    target = fq.Target(density, 2, vectorized=vectorized)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("flowqmc.integration.integrate.run_to_goal", stop)
        with pytest.raises(Fitted):
            fq.integrate(target, f if has_integrand else None, tol=1e-9, method=NO_FLOW)
    return density.calls, f.calls


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when a test's density moves it."""
    now = [0.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("limit", [256, 300, 500, 1000, 2500, 7000])
def test_evaluations_are_counted_and_limited(limit, vectorized):
    density = Counted(skewed)
    target = fq.Target(density, 2, vectorized=vectorized)
    result = integrate_quietly(target, tol=1e-9, max_evaluations=limit, method=NO_FLOW)
    assert 0.7 * limit < density.calls == result.n_evaluations <= limit
    assert result.stop_reason == "max_evaluations"
    assert_right_or_flagged(result)
    assert result.reliable or limit < 2500  # below that, the search for modes is cut short


@pytest.mark.parametrize("limit", [600, 5000])
@pytest.mark.parametrize("phase", ["samples", "periodic", "rare event", "invalid", "fixed n"])
def test_the_limit_holds_in_every_phase(phase, limit):
    draws = np.log(np.random.default_rng(0).gamma(2, size=(2000, 2)))
    density = Counted(lambda x: math.nan if phase == "invalid" and x[0] > 3.2 else skewed(x))
    space = {"bounds": [(-20, 20)] * 2, "periodic": [0]} if phase == "periodic" else {"dim": 2}
    options = {
        "samples": {"samples": draws},
        "rare event": {"f": lambda x: x[0] > 2.7},
        "fixed n": {"n": 16},
    }.get(phase, {})
    target = fq.Target(density, **space)
    result = integrate_quietly(target, tol=1e-9, max_evaluations=limit, method=NO_FLOW, **options)
    assert density.calls == result.n_evaluations <= limit


def test_a_limit_with_too_many_modes_for_it():
    density = Counted(lambda x: 20 * np.cos(x).sum())
    target = fq.Target(density, bounds=[(-15, 15)] * 2)
    result = integrate_quietly(target, max_evaluations=1000, method=NO_FLOW)
    assert density.calls == result.n_evaluations <= 1000
    assert not result.reliable


def test_a_search_for_support_keeps_to_the_limit():
    density = Counted(lambda x: -np.inf)
    with pytest.raises(fq.DensityError, match="points tried"):
        fq.integrate(fq.Target(density, 2), max_evaluations=1000)
    assert density.calls <= 1000


def test_a_batch_that_raises_does_not_overrun_the_limit():
    def log_density(x):
        if np.any(x > 3.2):
            raise OverflowError
        return skewed(x)

    target = fq.Target(log_density, 2, vectorized=True)
    result = fq.integrate(target, tol=1e-9, max_evaluations=5000, method=NO_FLOW)
    assert result.n_evaluations <= 5000
    assert_right(result, 0.0, MEAN, tol=1e-2)


def test_fitting_and_reuse_each_keep_to_their_own_limit():
    density = Counted(skewed)
    target = fq.Target(density, 2)
    transport = fq.fit_transport(target, max_evaluations=3000, method=NO_FLOW)
    assert density.calls <= 3000
    density.calls = 0
    result = fq.integrate(target, tol=1e-9, transport=transport, max_evaluations=3000)
    assert density.calls == result.n_evaluations <= 3000
    assert_right(result, 0.0, MEAN, tol=1e-2)


def test_a_traced_density_keeps_to_the_limit():
    target = fq.Target(lambda x: -(x**4).sum(), 2)
    result = fq.integrate(target, tol=1e-13, max_evaluations=60_000, method=NO_FLOW)
    assert 40_000 < result.n_evaluations <= 60_000
    assert_right(result, 2 * math.log(2 * math.gamma(1.25)), [0, 0])


@pytest.mark.parametrize("limit", [0, 10, -5, math.nan, "many"])
def test_too_few_evaluations_are_refused_with_the_minimum(limit):
    with pytest.raises(fq.BudgetError, match=r"at least \d+"):
        fq.integrate(fq.Target(standard_normal, 2), max_evaluations=limit)


def test_too_few_evaluations_for_the_dimension_are_never_reliable():
    target = fq.Target(Counted(lambda x: skewed(x - 3)), 30)
    result = integrate_quietly(target, max_evaluations=400)
    assert result.n_evaluations <= 400
    assert not result.reliable


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("seconds", [1.5, 4.0, 12.0])
def test_the_time_limit(clock, seconds, vectorized):
    def slow(x):
        clock[0] += 1e-3 * x[..., 0].size
        return skewed(x)

    density = Counted(slow)
    target = fq.Target(density, 2, vectorized=vectorized)
    result = integrate_quietly(target, tol=1e-9, max_seconds=seconds, method=NO_FLOW)
    assert result.stop_reason == "max_seconds"
    assert 0.3 * seconds < clock[0] < 1.1 * seconds + 0.2
    assert density.calls == result.n_evaluations
    assert_right_or_flagged(result)


@pytest.mark.parametrize("seconds", [1e-9, 10.0, 100.0])
def test_too_little_time_is_an_error_that_says_so(clock, seconds):
    def slow(x):
        clock[0] += 1.0
        return skewed(x)

    with pytest.raises(fq.BudgetError, match=r"max_seconds|budget"):
        fq.integrate(fq.Target(Counted(slow), 2), max_seconds=seconds)
    assert clock[0] < seconds + 15


@pytest.mark.parametrize("vectorized", [False, True])
@pytest.mark.parametrize("share", [0.005, 0.01, 0.03, 0.1, 0.5, 1.01])
def test_ctrl_c_returns_the_work_done(share, vectorized):
    calls = int(share * calls_of_the_fit(vectorized)[0])
    density = Counted(skewed, interrupt_at=calls)
    target = fq.Target(density, 2, vectorized=vectorized)
    try:
        result = integrate_quietly(target, tol=1e-9, method=NO_FLOW)
    except KeyboardInterrupt:  # it would end the whole test run
        pytest.fail(f"no result after {calls} calls")
    assert result.stop_reason == "interrupted"
    assert density.calls == result.n_evaluations < 2 * calls + 1000
    assert_right_or_flagged(result)
    assert result.reliable or share < 0.5  # by then a map has been tried and audited


@pytest.mark.slow
def test_ctrl_c_in_the_integrand_returns_the_work_done():
    calls = calls_of_the_fit(has_integrand=True)[1] + 6000
    density, f = Counted(skewed), Counted(lambda x: x, interrupt_at=calls)
    result = fq.integrate(fq.Target(density, 2), f, tol=1e-9, method=NO_FLOW)
    assert result.stop_reason == "interrupted"
    assert density.calls == result.n_evaluations
    assert_right(result, 0.0, MEAN, tol=1e-2)


@pytest.mark.parametrize("interrupts", [False, True])
def test_a_second_fit_gives_a_result_even_after_ctrl_c(monkeypatch, interrupts):
    density, calls_at_refit = Counted(skewed), []

    def has_met_new_mass(run, goal):
        if calls_at_refit:
            return False
        calls_at_refit.append(density.calls)
        density.interrupt_at = density.calls + 1 if interrupts else None
        return True

    monkeypatch.setattr("flowqmc.estimation.stopping._has_met_new_mass", has_met_new_mass)
    try:
        result = fq.integrate(fq.Target(density, 2), tol=1e-2, method=NO_FLOW)
    except KeyboardInterrupt:
        pytest.fail("the first run's estimate was lost")
    assert result.stop_reason == ("interrupted" if interrupts else "tolerance")
    assert density.calls == result.n_evaluations > calls_at_refit[0]
    assert_right(result, 0.0, MEAN, tol=1e-2)


@pytest.mark.parametrize("calls", [1, 3, 20])
def test_ctrl_c_before_there_is_any_work_just_interrupts(calls):
    with pytest.raises(KeyboardInterrupt):
        fq.integrate(fq.Target(Counted(skewed, interrupt_at=calls), 2))


def test_ctrl_c_in_fit_transport_returns_a_usable_map():
    fq.fit_transport(fq.Target(unbroken := Counted(skewed), 2), method=NO_FLOW)
    target = fq.Target(Counted(skewed, interrupt_at=unbroken.calls // 2), 2)
    result = fq.integrate(target, tol=5e-3, transport=fq.fit_transport(target, method=NO_FLOW))
    assert_within(result.mean, result.stderr, MEAN, 5e-3)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "shown"),
    [(io.StringIO, None, False), (Terminal, None, True), (Terminal, False, False)],
)
def test_progress_shows_on_a_terminal_only(monkeypatch, capsys, stream, progress, shown):
    for name in "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr("sys.stderr", errors := stream())
    fq.integrate(fq.Target(standard_normal, 1), n=2048, progress=progress)
    assert bool(errors.getvalue()) == shown
    assert ("points to go" in errors.getvalue()) == shown
    assert not capsys.readouterr().out


def test_progress_that_is_asked_for_in_a_log_is_a_few_plain_lines(capsys):
    fq.integrate(fq.Target(standard_normal, 1), n=2048, progress=True)
    log = capsys.readouterr().err
    assert "Integrating" in log
    assert "\x1b" not in log
    assert len(log.splitlines()) < 10

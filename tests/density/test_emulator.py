"""Recombining a few simulations into many, and refusing to where that would be wrong."""

import numpy as np
import pytest
from scipy import special, stats

import flowqmc as fq
from flowqmc.density.emulator import Emulator
from flowqmc.density.gaussian import Predictions
from flowqmc.density.gaussian_fit import fit_gaussian
from flowqmc.density.method import Plan
from flowqmc.density.trainer import Trainer
from flowqmc.progress import Progress

N = 4000


def separate_readings(y, rng):
    """A count, a flag, a heavy-tailed number and a constant."""
    a, b, c = y.T
    readings = rng.poisson(np.exp(a / 2)), rng.binomial(1, special.expit(2 * b - c))
    return np.column_stack([*readings, a + c + rng.standard_cauchy(len(y)), 0 * a])


def correlated_prior(n, rng):
    return 1 + rng.normal(size=(n, 3)) @ [[1, 0.5, 0], [0, 1, -0.5], [0, 0, 0.7]]


def test_emulated_rows_follow_the_simulator():
    def statistics(y, x):
        both = np.hstack([y, x[:, :2], np.arctan(x[:, 2:3])])
        return np.hstack([both, (both[:, :, None] * both[:, None]).reshape(len(y), -1)])

    rng = np.random.default_rng(0)
    y, fresh = correlated_prior(N, rng), correlated_prior(25 * N, rng)
    emulator = Emulator.fit(y, separate_readings(y, rng), rng)
    made = statistics(*emulator.draw(25 * N, rng))
    true = statistics(fresh, separate_readings(fresh, rng))
    # The emulator knows the moments no better than its N rows do.
    assert (np.abs(made.mean(0) - true.mean(0)) < 4 * true.std(0) / np.sqrt(N)).all()


@pytest.mark.parametrize(
    "simulator",
    [
        lambda y, e: y + e[:, :3] + 0.4 * e[:, 3:4],
        lambda y, e: y + e[:, :3] * np.exp(e[:, 3:4] / 2),
        lambda y, e: y[:, :1] + e[:, :1] * np.exp(y[:, 1:2] / 2),
        lambda y, e: y[:, :1] + e[:, :1] + 0.3 * y[:, 1:2] * y[:, 2:],
        lambda y, e: y[:, :1] + e[:, :1] + 0.3 * y[:, 1:2] ** 2,
        lambda y, e: y[:, :1] + e[:, 1:] + 0.15 * e[:, :1],
    ],
    ids=["shared noise", "shared scale", "scale", "product", "second direction", "faint and wide"],
)
def test_other_simulators_are_not_emulated(simulator):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(N, 3))
    assert Emulator.fit(y, simulator(y, rng.normal(size=(N, 60))), rng) is None


def test_nor_is_a_prior_with_a_funnel_nor_a_handful_of_rows():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(N, 2))
    assert Emulator.fit(y[:100], rng.normal(y[:100]), rng) is None
    y[:, 1] *= np.exp(y[:, 0] / 2)
    assert Emulator.fit(y, rng.normal(y), rng) is None


@pytest.mark.slow
def test_emulation_brings_a_logistic_regression_close_to_its_exact_posterior():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(40, 3)), rng.normal(size=(1500, 3))
    x = np.float64(rng.binomial(1, special.expit(y @ design.T)))
    trainer = Trainer.split(y, None, 0.4, 128, 0, Progress(False))

    def fit(**choice):
        method = fq.DensityMethod(steps=600, **choice)
        return fit_gaussian(y, x, None, method, Plan.of(method, len(y), 3), trainer)

    emulated, plain = fit(), fit(emulate=False)
    assert isinstance(emulated.gaussian.network.embedding, Predictions)
    assert len(emulated.y) > len(plain.y) == len(y)
    np.testing.assert_array_equal(emulated.trainer.held, trainer.held)

    draws = rng.normal(size=(50_000, 3))
    logits, rows = draws @ design.T, trainer.held[:100]
    exact = special.softmax(x[rows] @ logits.T - np.logaddexp(0, logits).sum(1), axis=1) @ draws
    worse, better = (
        np.sum((f.gaussian.predict(f.inputs[rows])[0] - exact) ** 2, axis=1)
        for f in (plain, emulated)
    )
    assert np.mean(worse - better) > 3 * stats.sem(worse - better)

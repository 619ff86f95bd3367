"""The options of `fit_density`, with a small network of the user's that compiles quickly."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import flowqmc as fq
from flowqmc.density.subsets import some_rows
from flowqmc.density.trainer import Trainer
from flowqmc.fields.training import train_on_rows
from flowqmc.progress import Progress

TWO_MODES = np.random.default_rng(0).normal(np.tile([-2, 2], 1500), 0.6)


class OwnNetwork(eqx.Module):
    layers: eqx.nn.MLP

    def __init__(self):
        self.layers = eqx.nn.MLP(2, 1, 16, 2, jnp.tanh, key=jax.random.key(0))

    def __call__(self, t, x, context=None):
        return self.layers(jnp.append(x, 4 * t - 2))


def two_modes_log_prob(x):
    return np.logaddexp(*stats.norm.logpdf(x.T, [[-2], [2]], 0.6)) - np.log(2)


@pytest.mark.parametrize(
    "choice",
    [
        {"path": "straight", "time_power": 0.0, "steps": 2000},
        {"path": "diffusion", "time_power": 1.0, "steps": 2000},
        {"objective": "likelihood", "steps": 200},
    ],
    ids=lambda choice: next(iter(choice.values())),
)
@pytest.mark.slow
def test_every_path_and_objective_learns_two_modes(choice):
    method = fq.DensityMethod(network=OwnNetwork(), weight_decay=0.0, **choice)
    x, log_q = fq.fit_density(TWO_MODES, method=method).sample(2048, with_log_prob=True)
    assert np.mean(log_q - two_modes_log_prob(x)) < 0.06  # the best Gaussian has 1.2


def test_units_chains_and_constant_columns_change_nothing(monkeypatch):
    """Training magnifies rounding, so it is done once, and both fits must ask it the same."""
    requests, trained = [], []

    def train_once(*args, **options):
        requests.append(jax.tree.flatten((args, options | {"callback": None})))
        if not trained:
            trained.append(train_on_rows(*args, **options))
        return trained[0]

    monkeypatch.setattr("flowqmc.density.trainer.train_on_rows", train_once)
    method = fq.DensityMethod(
        network=OwnNetwork(), path="straight", time_power=0.0, steps=40, weight_decay=0.0
    )
    plain = fq.fit_density(TWO_MODES, method=method)
    awkward = np.column_stack([np.full(3000, 7), 1e5 + 1e-2 * TWO_MODES]).reshape(3, 1000, 2)
    flow = fq.fit_density(awkward, method=method)

    (first, structure), (second, same_structure) = requests
    assert structure == same_structure
    for a, b in zip(first, second, strict=True):
        assert np.allclose(a, b, rtol=0, atol=1e-6) if eqx.is_array(a) else a == b
    x, log_q = flow.sample(100, with_log_prob=True)
    assert (x[:, 0] == 7).all()
    np.testing.assert_allclose(
        log_q, plain.log_prob(100 * (x[:, 1] - 1e5)) + np.log(100), atol=1e-3
    )
    assert flow.log_prob([8, 1e5]) == -np.inf


def test_an_own_network_reads_the_standardised_context():
    class Drift(eqx.Module):
        slopes: jax.Array

        def __call__(self, t, x, context):
            return self.slopes @ context

    rng = np.random.default_rng(0)
    context = rng.normal(50, 10, (2000, 2))
    method = fq.DensityMethod(
        network=Drift(jnp.zeros((1, 2))),
        gaussian=False,
        path="straight",
        steps=300,
        validation_share=0,
    )
    flow = fq.fit_density(rng.normal(context[:, 0], 20), context=context, method=method)
    high, low = (flow.given([c, 50]).sample(256, points="sobol").mean() for c in (60, 40))
    slope_error = 20 / 10 / np.sqrt(2000)  # that of least squares, which this network amounts to
    assert (high - low) / 20 == pytest.approx(1, abs=3 * slope_error)


def test_a_subset_of_rows_that_alternate_holds_both_kinds():
    share = np.mean(some_rows(TWO_MODES, 500) > 0)
    assert share == pytest.approx(0.5, abs=4 * 0.5 / np.sqrt(500))


def test_repeated_rows_stay_on_one_side_of_the_split():
    x = np.repeat(np.arange(200.0), 5)[:, None]
    trainer = Trainer.split(x, None, 0.1, 1, 0, Progress(False))
    assert len(trainer.held) == 100
    assert not set(x[trainer.held, 0]) & set(x[trainer.kept, 0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"samples": []}, "shape"),
        ({"samples": TWO_MODES[:5]}, "at least 20"),
        ({"samples": np.ones((30, 5000))}, "at most 4096 dimensions"),
        ({"samples": np.full(50, np.nan)}, "50 hold NaN"),
        ({"samples": np.ones((50, 2))}, "all samples are equal"),
        ({"samples": TWO_MODES * 1j}, "complex"),
        ({"samples": [[1, 2], [3]]}, "rectangular"),
        ({"bounds": [(0, 9)]}, "outside the bounds"),
        ({"bounds": [(0, 1), (0, 1)]}, "1 columns but 2 bounds"),
        ({"weights": np.ones(3)}, "weights of shape"),
        ({"weights": np.arange(3000) == 0}, "at least 20"),
        ({"weights": np.exp(-np.arange(3000) / 2)}, "effective"),
        ({"context": np.ones(3)}, "one context for each"),
        ({"context": np.ones(3000)}, "same in every row"),
        ({"embedding": OwnNetwork()}, "needs context"),
        ({"seed": -1}, "seed"),
        ({"method": fq.DensityMethod(network=lambda t, x, c: x[0])}, "same shape"),
    ],
)
def test_bad_data_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        fq.fit_density(**{"samples": TWO_MODES} | arguments)


@pytest.mark.parametrize(
    "choice",
    [
        {"path": "curved"},
        {"objective": "score"},
        {"stepper": "leapfrog"},
        {"steps": 0},
        {"time_power": -1},
        {"validation_share": 1},
        {"width": 8, "network": OwnNetwork()},
    ],
)
def test_impossible_methods_are_refused(choice):
    with pytest.raises(ValueError, match=next(iter(choice))):
        fq.DensityMethod(**choice)

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from flowqmc.fields.descent import ADAM, descend
from flowqmc.fields.networks import ResidualNetwork, mish
from flowqmc.fields.paths import StraightPath
from flowqmc.fields.soap import SOAP
from flowqmc.fields.training import FlowMatchingLoss, train_field

POINTS = np.repeat([[0.0], [4.0]], 50, axis=0)
TRACES = []


class Constant(eqx.Module):
    """On the straight path, the best constant velocity is the mean of the data."""

    value: jax.Array

    def __call__(self, t, x, context=None):
        TRACES.append(x.dtype)
        return self.value


def train_constant(**options):
    options = {"seed": 0, "path": "straight", "steps": 400, "learning_rate": 0.1} | options
    return train_field(Constant(np.zeros(1)), POINTS, **options)


def distance_to(model, key, target):
    return jnp.sum((model - target) ** 2)


def test_rows_count_in_proportion_to_their_weights():
    field, _ = train_constant(weights=np.repeat([1, 3], 50))
    assert field.value[0] == pytest.approx(3, abs=4 * 2 / np.sqrt(256))  # one batch's error


def test_a_second_call_compiles_nothing_and_ignores_the_precision_mode():
    first, _ = train_constant()
    TRACES.clear()
    train_constant(seed=1, steps=130, learning_rate=0.02)
    with jax.enable_x64(True):
        second, _ = train_constant()
    assert not TRACES
    assert second.value.dtype == np.float32
    np.testing.assert_array_equal(first.value, second.value)


def test_the_callback_can_stop_training():
    _, history = train_constant(callback=lambda done, loss: done >= 200)
    assert history.steps.tolist() == [100, 200]


def test_validation_keeps_the_best_model_and_stops_early():
    options = {"seed": 0, "steps": 1000, "learning_rate": 0.02, "chunk": 10, "patience": 3}
    validate = lambda model: float((model[0] - 1) ** 2)  # noqa: E731
    model, history = descend(
        jnp.zeros(1), distance_to, jnp.full(1, 5.0), validate=validate, **options
    )
    assert model[0] == pytest.approx(1, abs=0.1)
    assert history.steps[-1] == history.best_step + 30
    assert history.best_validation_loss == history.validation_loss.min()


def test_a_gradient_that_is_not_finite_changes_nothing():
    model, _ = descend(
        jnp.ones(1), distance_to, jnp.full(1, np.nan), seed=0, steps=5, learning_rate=1
    )
    assert model[0] == 1


def test_weight_decay_spares_matrices_behind_stop_gradient():
    def loss(model, key, data):
        return jnp.sum(model[0] * jax.lax.stop_gradient(model[1]))

    ones = jnp.ones((2, 2))
    model, _ = descend((ones, ones), loss, None, seed=0, steps=9, learning_rate=0.1, weight_decay=1)
    assert (model[0] < 1).all()
    np.testing.assert_array_equal(model[1], 1)


def test_soap_beats_adam_at_regression_on_correlated_inputs():
    def loss(w, key, problem):
        mixing, target = problem
        return jnp.mean((jax.random.normal(key, (64, 8)) @ mixing @ (w - target)) ** 2)

    def log_ratio_of_losses(seed):
        # Under much worse conditioning, both are left with the directions that neither has begun.
        rng = np.random.default_rng(seed)
        mixing = np.logspace(0, -1.5, 8)[:, None] * np.linalg.qr(rng.normal(size=(8, 8)))[0]
        mixing, target = problem = np.float32(mixing), np.float32(rng.normal(size=(8, 4)))
        options = {"seed": seed, "steps": 500, "learning_rate": 0.05}
        fits = (descend(0 * target, loss, problem, optimizer=o, **options)[0] for o in (SOAP, ADAM))
        soap, adam = (np.sum((mixing @ (np.asarray(w) - target)) ** 2) for w in fits)
        return np.log(adam / soap)

    gains = [log_ratio_of_losses(seed) for seed in range(12)]
    assert np.mean(gains) - 3 * stats.sem(gains) > np.log(3)


@pytest.mark.parametrize(("base", "kurtosis"), [("normal", 3), ("logistic", 4.2)])
def test_the_noise_has_unit_variance(base, kurtosis):
    loss = FlowMatchingLoss(StraightPath(), base=base, draws=2)
    times, noise = map(np.asarray, loss.times_and_noise(jax.random.key(0), 20_000, 1))
    assert (times[:, 0] <= 0.5).all()
    assert (times[:, 1] >= 0.5).all()
    for moment, exact in (noise**2, 1), (noise**4, kurtosis):
        assert moment.mean() == pytest.approx(exact, abs=4 * float(moment.std()) / 200)


@pytest.mark.slow
def test_the_residual_network_learns_the_field_of_a_gaussian_and_stays_bounded():
    sd, t = 0.3, 0.5
    x = np.random.default_rng(0).normal(0, sd, (4000, 1))
    network = ResidualNetwork(1, key=jax.random.key(0), width=16, blocks=1, bound=5.0)
    field, _ = train_field(network, x, seed=0, steps=1500, learning_rate=0.01, validation_share=0.1)
    slope = np.pi / 4 * (sd**2 - 1) / ((sd**2 + 1) / 2)  # half the rate of the log variance
    at = jnp.array([[-1.0], [0.0], [1.0], [1e6]])
    velocities = jax.jit(jax.vmap(lambda x: field(t, x)))(at)
    np.testing.assert_allclose(velocities[:3], slope * at[:3], atol=0.15)
    assert abs(velocities[3, 0]) <= 5


def test_mish_matches_its_definition():
    x = np.linspace(-30, 100, 131)
    np.testing.assert_allclose(jax.jit(mish)(x), x * np.tanh(np.logaddexp(0, x)), rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": -np.ones(100)}, "non-negative"),
        ({"context": np.zeros((3, 1))}, "100 rows of context"),
        ({"time_power": -1}, "time_power"),
        ({"base": "cauchy"}, "base"),
        ({"validation_share": 1}, "validation_share"),
        ({"learning_rate": 0}, "learning_rate"),
    ],
)
def test_impossible_options_are_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        train_constant(**options)

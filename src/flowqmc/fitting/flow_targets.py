"""One component's part of the density, as a differentiable function of its own coordinates."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from flowqmc.fields.descent import Callback, descend
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.triangular import Triangular, standard_log_prob
from flowqmc.targets.model import Model
from flowqmc.weights import systematic_resample

Part = Callable[[jax.Array], jax.Array]
"""Maps a batch (n, dim) to log densities that integrate to about 1."""

_ROWS = 16384
_BATCH = 256
_WIDTH = 64
_STEPS = 3000
_DEPTH = 12.0  # log ratios further below zero than this all mean "nothing here"


class ExactPart(eqx.Module):
    """The part through the user's own density, which JAX differentiates."""

    model: Model = eqx.field(static=True)
    constants: list[Any]
    cuts: np.ndarray
    component: Triangular
    mixture: Mixture | None
    log_offset: np.ndarray  # the log of the component's share of the mixture over the part's mass

    def __call__(self, z: jax.Array) -> jax.Array:
        z = z.astype(jnp.float64)
        x, log_jacobian = self.component.forward(z)
        log_density = self.model.over_rows(
            lambda row: self.model.log_density(row, self.cuts, self.constants), x
        )
        if self.mixture is None:
            return log_density + log_jacobian + self.log_offset
        log_mixture = jax.nn.logsumexp(self.mixture.log_terms(x), axis=0)
        return log_density - log_mixture + standard_log_prob(z) + self.log_offset


class SurrogatePart(eqx.Module):
    """A standard normal times a bounded network, fitted to the evaluations already made.

    It stands in for a density that has no gradient or costs too much. Its errors cost only
    variance, since weights always use the real density.
    """

    layers: list[tuple[jax.Array, jax.Array]]

    @classmethod
    def fit(cls, draws: Draws, seed: int, callback: Callback) -> "SurrogatePart":
        """Regress on `draws` in the component's coordinates, whose log densities are normalised."""
        ratios = np.maximum(draws.log_density - standard_log_prob(draws.points), -_DEPTH)
        # Points where the density is lower than the component expects matter as much as its mass.
        with np.errstate(all="ignore"):
            interest = np.sqrt(draws.weights * np.maximum(1, np.exp(-ratios)))
        interest = np.where(draws.weights > 0, interest, np.median(interest[draws.weights > 0]))
        rows = systematic_resample(interest, _ROWS)
        rng, layers = np.random.default_rng(seed), []
        for inputs in draws.points.shape[1], _WIDTH:
            layers.append(
                (
                    rng.normal(size=(inputs, _WIDTH)) / np.sqrt(2 * inputs),
                    rng.normal(size=_WIDTH) / 2,
                )
            )
        layers.append((np.zeros((_WIDTH, 1)), np.zeros(1)))
        layers = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), layers)
        data = draws.points[rows].astype(np.float32), ratios[rows].astype(np.float32)
        return descend(
            cls(layers),
            _regression_loss,
            data,
            seed=seed,
            steps=_STEPS,
            learning_rate=1e-2,
            callback=callback,
        )[0]

    def log_ratio(self, z: jax.Array) -> jax.Array:
        """The log of the density over the standard normal's."""
        hidden = z
        for weight, bias in self.layers[:-1]:
            hidden = jax.nn.silu(hidden @ weight + bias)
        weight, bias = self.layers[-1]
        return 2 * _DEPTH * jnp.tanh((hidden @ weight + bias)[:, 0] / (2 * _DEPTH))

    def __call__(self, z: jax.Array) -> jax.Array:
        return standard_log_prob(z) + self.log_ratio(z)


def _regression_loss(surrogate: SurrogatePart, key: jax.Array, data: Any) -> jax.Array:
    rows = jax.random.randint(key, (_BATCH,), 0, _ROWS)
    errors = surrogate.log_ratio(data[0][rows]) - data[1][rows]
    return jnp.sqrt(0.01 + errors**2).mean()

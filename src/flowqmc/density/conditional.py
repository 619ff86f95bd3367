"""A family of flows indexed by a context, such as posteriors indexed by the observed data."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from flowqmc.density.batches import in_batches
from flowqmc.density.flow import Flow
from flowqmc.density.gaussian import ConditionalGaussian, embed
from flowqmc.density.inputs import real_array
from flowqmc.density.novelty import NoveltyCheck
from flowqmc.errors import UnusualObservationWarning
from flowqmc.fields.descent import History
from flowqmc.fields.gated import Encoder
from flowqmc.storage.format import Saveable


class ContextNetwork(eqx.Module):
    """Makes the vector that conditions the field, from a context's inputs and Gaussian summary."""

    embedding: Any
    encoder: Encoder | None

    def __call__(self, inputs: Array, summary: Array) -> Array:
        embedded = embed(self.embedding, inputs)
        return embedded if self.encoder is None else self.encoder(jnp.append(embedded, summary))

    def features(self, inputs: np.ndarray, summaries: np.ndarray) -> np.ndarray:
        """The vectors of a batch, in NumPy."""
        return in_batches(_features, self, (inputs, summaries))


@dataclass(frozen=True, eq=False, repr=False)
class ConditionalFlow(Saveable):
    """One fit that gives a `Flow` for any context. Made by `fit_posterior` or `fit_density`.

    Attributes:
        dropped: the number of training rows left out because they were not finite.
    """

    template: Flow
    gaussian: ConditionalGaussian
    network: ContextNetwork
    novelty: NoveltyCheck
    dropped: int

    @property
    def bounds(self) -> np.ndarray:
        """The (lower, upper) pair of each coordinate, shaped (dim, 2)."""
        return self.template.bounds

    @property
    def context_shape(self) -> tuple[int, ...]:
        """The shape of one context."""
        return self.gaussian.scaler.shape

    @property
    def history(self) -> History:
        """The flow's training and validation losses."""
        return self.template.history

    def given(self, context: ArrayLike, *, warn: bool = True) -> Flow:
        """The distribution for one context, such as the posterior for one observation.

        A context unlike those of the training gets an `UnusualObservationWarning`, unless `warn`
        is off. Its flow still keeps to the bounds, but need not be near the truth.
        """
        inputs = self.gaussian.prepare(self._checked(context)[None])
        if warn and (reason := self.novelty.objection(inputs, self.gaussian.embedded(inputs))):
            warnings.warn(
                f"the observation is unlike the simulations: {reason}. The flow is extrapolating; "
                "check the units, and whether the prior and the simulator can produce such data",
                UnusualObservationWarning,
                stacklevel=2,
            )
        means, factors, summaries = self.gaussian.predict(inputs)
        features = self.network.features(inputs, summaries)
        return replace(
            self.template,
            solver=replace(self.template.solver, context=features[0]),
            coordinates=self.template.coordinates.refined(means[0], factors[0]),
        )

    def __repr__(self) -> str:
        return f"ConditionalFlow(dim={self.template.dim}, context_shape={self.context_shape})"

    def _checked(self, context: ArrayLike) -> np.ndarray:
        context, shape = real_array(context, "the observation"), self.context_shape
        if context.squeeze().shape != np.empty(shape).squeeze().shape:
            raise ValueError(f"expected one observation of shape {shape}, got {context.shape}")
        if not np.isfinite(context).all():
            raise ValueError(
                f"the observation holds {(~np.isfinite(context)).sum()} NaN or infinite values"
            )
        return context.reshape(shape)


def _features(network: ContextNetwork, row: tuple[Array, Array]) -> Array:
    return network(*row)

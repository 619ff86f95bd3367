"""A mixture of triangular maps, which shares a density out among charts."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from flowqmc.maps.triangular import Triangular
from flowqmc.weights import log_sum_exp


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mixture:
    """The density q = Σ_k mass_k q_k.

    Its responsibilities r_k = mass_k q_k / q are smooth and sum to 1, so the pieces π r_k of any
    density can be integrated apart.
    """

    components: tuple[Triangular, ...]
    log_masses: np.ndarray

    @classmethod
    def of(cls, components: Any, log_masses: Any = 0.0) -> "Mixture":
        """The mixture with masses in the given proportions."""
        components = tuple(components)
        log_masses = np.broadcast_to(np.asarray(log_masses, float), (len(components),))
        return cls(components, log_masses - log_sum_exp(log_masses))

    def __len__(self) -> int:
        return len(self.components)

    @property
    def dim(self) -> int:
        """The dimension of the space."""
        return len(self.components[0].centre)

    def log_terms(self, x: Any) -> Any:
        """log(mass_k q_k) at points (n, dim), shaped (components, n); in NumPy or JAX."""
        xp = x.__array_namespace__()
        with np.errstate(all="ignore"):
            terms = xp.stack([component.log_prob(x) for component in self.components])
        return xp.where(terms > -1e200, terms, -1e200) + self.log_masses[:, None]

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        """log q."""
        return log_sum_exp(self.log_terms(x))

    def log_responsibilities(self, x: np.ndarray) -> np.ndarray:
        """log r_k, shaped (components, n)."""
        if len(self) == 1:
            return np.zeros((1, len(x)))
        terms = self.log_terms(x)
        terms -= terms.max(axis=0)
        return terms - np.log(np.exp(terms).sum(axis=0))

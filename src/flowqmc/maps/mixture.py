"""A mixture of triangular maps, which shares a density out among its components."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np

from flowqmc.maps.box import LOG_ROOT_TWO_PI
from flowqmc.maps.triangular import Triangular, row_sums
from flowqmc.weights import log_sum_exp

MAX_COMPONENTS = 1024

_BLOCK_NUMBERS = 2**20
_NEGLIGIBLE_LOG_SHARE = -30.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Mixture:
    """The density q = Σ_k mass_k q_k.

    Its responsibilities r_k = mass_k q_k / q are smooth and sum to 1, so the parts π r_k of any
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

    def joined(self, other: "Mixture", log_ratio: float = 0.0) -> "Mixture":
        """The components of both, where `other` has exp(`log_ratio`) times the mass."""
        log_masses = np.append(self.log_masses, other.log_masses + log_ratio)
        return Mixture.of(self.components + other.components, log_masses)

    def take(self, indices: Any) -> "Mixture":
        """The mixture of some of the components."""
        return Mixture.of([self.components[k] for k in indices], self.log_masses[indices])

    def log_terms(self, x: Any) -> Any:
        """log(mass_k q_k) at points (n, dim), shaped (components, n); in NumPy or JAX."""
        xp = x.__array_namespace__()
        with np.errstate(all="ignore"):
            if xp is np and len(self) > 8:
                terms = self._log_probs_at_once(x)
            else:
                terms = xp.stack([component.log_prob(x) for component in self.components])
        return xp.where(terms > -1e200, terms, -1e200) + self.log_masses[:, None]

    def log_prob(self, x: np.ndarray) -> np.ndarray:
        """log q."""
        return np.concatenate([log_sum_exp(terms) for terms in self._terms_in_blocks(x)])

    def log_responsibility(self, index: int, x: np.ndarray) -> np.ndarray:
        """log r_k for one component."""
        return np.concatenate([log_shares(terms)[index] for terms in self._terms_in_blocks(x)])

    def most_responsible(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """At each point, the index of the largest term and its log."""
        blocks = [(terms.argmax(axis=0), terms.max(axis=0)) for terms in self._terms_in_blocks(x)]
        indices, largest = map(np.concatenate, zip(*blocks, strict=True))
        return indices, largest

    def responsibilities(
        self, x: np.ndarray, above: float = _NEGLIGIBLE_LOG_SHARE
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each component, the rows of `x` at which log r_k is `above` a level, and its values.

        Distant modes share no rows, so this takes little memory however many there are.
        """
        if len(self) == 1:
            return [(np.arange(len(x)), np.zeros(len(x)))]
        entries, start = [], 0
        for shares in map(log_shares, self._terms_in_blocks(x)):
            indices, rows = np.nonzero(shares > above)
            entries.append((indices, start + rows, shares[indices, rows]))
            start += shares.shape[1]
        indices, rows, shares = map(np.concatenate, zip(*entries, strict=True))
        ends = np.cumsum(np.bincount(indices, minlength=len(self)))
        groups = np.split(np.argsort(indices, kind="stable"), ends[:-1])
        return [(rows[group], shares[group]) for group in groups]

    def _terms_in_blocks(self, x: np.ndarray) -> Iterator[np.ndarray]:
        size = max(_BLOCK_NUMBERS // (len(self) * self.dim), 16)
        return (self.log_terms(x[start : start + size]) for start in range(0, len(x) or 1, size))

    def _log_probs_at_once(self, x: np.ndarray) -> np.ndarray:
        """One matrix product serves all the Gaussian components."""
        origin, matrix, shifts, heights = self._stacked
        z = (x - origin) @ matrix - shifts
        squares = row_sums(np.square(z, out=z).reshape(-1, self.dim)).reshape(len(x), len(self))
        log_probs = heights[:, None] - np.ascontiguousarray(squares.T) / 2
        for index in np.flatnonzero(np.isnan(heights)):
            log_probs[index] = self.components[index].log_prob(x)
        return log_probs

    @cached_property
    def _stacked(self) -> tuple[np.ndarray, ...]:
        """The components' inverse maps side by side, and log q_k at the centre if it is affine."""
        origin = self.components[int(np.argmax(self.log_masses))].centre
        affine = [c.as_gaussian if c.is_affine else c for c in self.components]
        top = -self.dim * LOG_ROOT_TWO_PI
        return (
            origin,
            np.hstack([c.inverse_factor.T for c in affine]),
            np.concatenate([c.inverse_factor @ (c.centre - origin) for c in affine]),
            np.array([top - c.log_volume if c.is_affine else np.nan for c in affine]),
        )


def log_shares(terms: np.ndarray) -> np.ndarray:
    """The logs of each column's terms as shares of their sum."""
    terms = terms - terms.max(axis=0)
    return terms - np.log(np.exp(np.maximum(terms, -100)).sum(axis=0))

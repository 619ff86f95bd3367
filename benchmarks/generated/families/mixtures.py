"""Mixtures of Gaussians of unequal widths and masses, each with a basin that can be found."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from benchmarks.generated import priors, truth
from benchmarks.generated.draws import log_uniform, oblique_axes
from benchmarks.generated.model import Model

_LEAST_BASIN = 0.01  # twenty of a nested sampler's 2,000 live points
_MARGIN = 7  # in sd, from a mean to the box, which so cuts off 1e-12


def unequal(rng, dim):
    mixture = Mixture.draw(rng, dim, count=rng.integers(2, 7))
    return mixture.in_box(rng) if rng.random() < 0.5 else mixture.unbounded()


@dataclass(frozen=True)
class Mixture:
    """Component k is means[k] + axes[k] z, for a standard normal z."""

    shares: np.ndarray
    means: np.ndarray
    axes: np.ndarray

    @classmethod
    def draw(cls, rng, dim, count, least_basin=_LEAST_BASIN):
        """The widths differ by up to 10 times, and by less where a basin would be too small."""
        shares = log_uniform(rng, 0.1, 1, count)
        means = np.zeros((1, dim))
        while len(means) < count:
            direction = rng.normal(size=dim)
            mean = rng.choice(means) + rng.uniform(5, 12) * direction / np.linalg.norm(direction)
            if np.linalg.norm(means - mean, axis=1).min() >= 5:
                means = np.vstack([means, mean])
        shapes = np.array([oblique_axes(rng, dim, 2) for _ in range(count)])
        shapes /= np.abs(np.linalg.det(shapes))[:, None, None] ** (1 / dim)
        widths = np.r_[1, log_uniform(rng, 0.1, 1, count - 1)]
        for power in 0.85 ** np.arange(30):
            mixture = cls(shares / shares.sum(), means, shapes * widths[:, None, None] ** power)
            if mixture.basins().min() >= least_basin:
                return mixture
        return cls.draw(rng, dim, count, least_basin)

    def log_components(self, z, xp):
        """With a last axis for the components."""
        parts = zip(self.means, np.linalg.inv(self.axes), strict=True)
        squares = [xp.sum(((z - mean) @ whitening.T) ** 2, axis=-1) for mean, whitening in parts]
        return self._log_peaks - xp.stack(squares, axis=-1) / 2

    def log_density(self, z, xp):
        terms = self.log_components(z, xp)
        top = xp.max(terms, axis=-1)
        return top + xp.log(xp.sum(xp.exp(terms - top[..., None]), axis=-1))

    def basins(self):
        """Each component's share of the volume above the level at which it parts from the rest.

        That is the share of its live points that a nested sampler has there at the time.
        """
        count, dim = self.means.shape
        steps = np.linspace(0, 1, 101)[:, None, None, None]
        segments = self.means[:, None] + steps * (self.means - self.means[:, None])
        saddles = self.log_components(segments, np).max(axis=-1).min(axis=0)
        levels = np.where(np.eye(count, dtype=bool), -np.inf, saddles).max(axis=1)
        squared_radii = np.maximum(self._log_peaks - levels[:, None], 1e-300)
        log_volumes = np.linalg.slogdet(self.axes)[1] + dim / 2 * np.log(squared_radii)
        return np.diag(special.softmax(log_volumes, axis=1))

    def unbounded(self):
        exact = truth.of_normals(np.log(self.shares), self.means, self._covariances)
        return Model(f"a mixture of shares {self.shares.round(2)}", self.log_density, exact)

    def in_box(self, rng):
        """As the likelihood under uniform priors."""
        reach = _MARGIN * np.sqrt(np.einsum("kii->ki", self._covariances))
        lower, upper = (self.means - reach).min(axis=0), (self.means + reach).max(axis=0)
        slack = (upper - lower) * rng.uniform(0, 0.5, (2, len(lower)))
        lower, upper = lower - slack[0], upper + slack[1]
        model = self.unbounded()
        return replace(
            model,
            description=f"{model.description} in a box",
            truth=replace(model.truth, log_evidence=-np.log(upper - lower).sum()),
            priors=[priors.uniform(*pair) for pair in zip(lower, upper, strict=True)],
        )

    @property
    def _covariances(self):
        return self.axes @ self.axes.mT

    @property
    def _log_peaks(self):
        return np.log(self.shares) - np.linalg.slogdet(2 * np.pi * self._covariances)[1] / 2

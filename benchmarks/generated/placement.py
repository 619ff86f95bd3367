"""The random units, origin and orientation in which the user sees a model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchmarks.generated.draws import log_uniform, oblique_axes


@dataclass(frozen=True)
class Placement:
    """x = shift + matrix z."""

    shift: np.ndarray
    matrix: np.ndarray

    @classmethod
    def draw(cls, rng, model):
        spread = log_uniform(rng, 1, 30)
        units = log_uniform(rng, 0.03, 30) * log_uniform(rng, 1 / spread, spread, model.dim)
        matrix = np.diag(units)
        if model.rotates and model.priors is None and model.bounds is None:
            matrix = matrix @ oblique_axes(rng, model.dim, log_uniform(rng, 1, 30))
        offset = log_uniform(rng, 0.3, 20) * rng.normal(size=model.dim)
        if model.priors is not None:
            offset *= [prior.can_shift for prior in model.priors]
        return cls(matrix @ offset, matrix)

    def natural(self, x):
        return (x - self.shift) @ self._inverse.T

    @property
    def log_determinant(self):
        return np.linalg.slogdet(self.matrix)[1]

    @cached_property
    def _inverse(self):
        return np.linalg.inv(self.matrix)

"""Telling whether an observation is unlike the simulations that a posterior was trained on."""

from dataclasses import dataclass

import numpy as np

_REFERENCES = 1024
_QUANTILE = 0.995
_LONG = 64  # with this many features, their mean size hardly varies and so tells a lot
# Each statistic, and the slack added to its limit.
_SLACKS = {
    "it is far from every one of them": 0.3,
    "one of its values is out of their range": 0.5,
    "its values are too large overall": 0.0,
    "its values are too small overall": 0.0,
}


@dataclass(frozen=True, eq=False)
class NoveltyCheck:
    """Limits that nearly all simulations keep to. Passing them does not show the model right."""

    references: np.ndarray
    limits: np.ndarray

    @classmethod
    def fit(cls, inputs: np.ndarray, embedded: np.ndarray) -> "NoveltyCheck":
        """Keep some of these rows, which are in random order, and set the limits by the others."""
        count = min(_REFERENCES, len(inputs) // 2)
        references = embedded[:count]
        statistics = _statistics(references, inputs[count:], embedded[count:])
        usual = np.quantile(statistics, _QUANTILE, axis=0)
        margin = 1.25 + 10 / len(statistics)
        return cls(references, margin * usual + np.array(list(_SLACKS.values())))

    def objection(self, inputs: np.ndarray, embedded: np.ndarray) -> str | None:
        """Why the one observation in this batch stands out, if it does."""
        exceeded = _statistics(self.references, inputs, embedded)[0] > self.limits
        return list(_SLACKS)[exceeded.argmax()] if exceeded.any() else None


def _statistics(references: np.ndarray, inputs: np.ndarray, embedded: np.ndarray) -> np.ndarray:
    inputs = inputs.reshape(len(inputs), -1)
    nearest = _distance_to_nearest(embedded.astype(float), references.astype(float))
    size = np.ones(len(inputs))
    if inputs.shape[1] >= _LONG:
        size = np.sqrt(np.mean(inputs**2, axis=1)) + 1e-6
    return np.column_stack([nearest, np.abs(inputs).max(axis=1, initial=0), size, 1 / size])


def _distance_to_nearest(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    squares = (references**2).sum(axis=1) - 2 * points @ references.T
    return np.sqrt(np.maximum(squares.min(axis=1) + (points**2).sum(axis=1), 0))

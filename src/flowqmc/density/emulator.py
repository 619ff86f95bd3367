"""Stretching a few simulations, when their columns are separate noisy readings of the parameters.

A posterior in ten dimensions is a hard function to learn, but such a simulator is an easy one: each
column responds to one direction in parameter space. So the simulator is learned first, and makes
as many further rows as the networks need.
"""

from dataclasses import dataclass

import numpy as np

from flowqmc.density.ranks import centred_ranks, critical_z, levels_and_spreads, z_scores
from flowqmc.density.regression import Regression

_GROUP = 8
_FEWEST_ROWS, _ROWS_PER_DIMENSION = 500, 50
_MOST_DIMENSIONS = 32  # the test looks at every pair of them


@dataclass(frozen=True, eq=False)
class Emulator:
    """Makes new rows (y, x) by recombining old values, so it assumes no family of distributions.

    The whitened coordinates of y are resampled one by one. Each column of x is then copied from a
    row that lies as far along that column's direction.

    Attributes:
        edges: (columns, groups - 1), the positions along each direction that part the groups.
        values: (columns, groups, rows in a group).
    """

    whitening: Regression
    white: np.ndarray
    directions: np.ndarray
    edges: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(cls, y: np.ndarray, table: np.ndarray, rng: np.random.Generator) -> "Emulator | None":
        """The emulator of these rows, or None if they are too few or contradict its assumptions."""
        n, dim = len(y) - len(y) % _GROUP, y.shape[1]
        if n < max(_FEWEST_ROWS, _ROWS_PER_DIMENSION * dim) or dim > _MOST_DIMENSIONS:
            return None
        y, table = y[:n], table[:n]
        whitening = Regression.fit(y[:, :0], y, None)
        white = whitening.residuals(y[:, :0], y)
        directions = centred_ranks(table).T @ white
        positions = directions @ white.T
        order = np.argsort(positions, axis=1)
        values = np.take_along_axis(table.T, order, axis=1).reshape(len(order), -1, _GROUP)

        # A value's rank in its group is what the emulator leaves to chance.
        noise = np.empty(order.shape)
        ranks = np.argsort(np.lexsort([rng.random(values.shape), values]))
        np.put_along_axis(noise, order, ranks.reshape(order.shape), axis=1)
        if not _are_independent(white, noise.T):
            return None
        edges = np.take_along_axis(positions, order[:, _GROUP::_GROUP], axis=1)
        return cls(whitening, white, directions, edges, values)

    def draw(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """`n` new rows of y and of the table."""
        white = np.column_stack([rng.choice(column, n) for column in self.white.T])
        columns = [
            values[np.searchsorted(edges, white @ direction), rng.integers(_GROUP, size=n)]
            for direction, edges, values in zip(
                self.directions, self.edges, self.values, strict=True
            )
        ]
        return self.whitening.intercept + white @ self.whitening.factor.T, np.transpose(columns)


def _are_independent(white: np.ndarray, noise: np.ndarray) -> bool:
    """Whether no two columns show dependence, nor any noise on a product of two coordinates."""
    scores, dim = levels_and_spreads(np.hstack([white, noise])), white.shape[1]
    a, b = np.triu_indices(scores.shape[1], 1)
    i, j = np.triu_indices(dim, 1)
    pairs = z_scores(scores, scores)[a, :, b]
    products = z_scores(scores[:, i, 0] * scores[:, j, 0], scores[:, dim:])
    z = np.append(pairs, products)
    # The sum of squares finds many weak correlations, such as those of a smooth noise.
    excess = np.sum(z**2 - 1) / np.sqrt(2 * len(z))
    return bool(z.max() < critical_z(len(z)) and excess < critical_z(len(z)))

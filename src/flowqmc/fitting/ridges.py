"""Telling which of the search's peaks are only points of one ridge."""

import numpy as np
from scipy.sparse import csgraph
from scipy.spatial import distance

from flowqmc.fitting.laplace import Peak
from flowqmc.targets.density import LogDensity

_DEEP_VALLEY = 10.0  # a chord of a curved ridge dips too


def representatives(density: LogDensity, peaks: list[Peak]) -> np.ndarray:
    """For each peak, the index of the first on its ridge; a regular one stands for itself.

    Neighbours in the minimum spanning tree are joined, unless a deep valley lies between them.
    """
    firsts, rows = np.arange(len(peaks)), np.flatnonzero([not peak.is_regular for peak in peaks])
    if len(rows) < 2:
        return firsts
    points = np.array([peaks[row].gaussian.centre for row in rows])
    heights = np.array([peaks[row].height for row in rows])
    a, b = csgraph.minimum_spanning_tree(distance.squareform(distance.pdist(points))).nonzero()
    depths = np.minimum(heights[a], heights[b]) - density.log_prob((points[a] + points[b]) / 2)
    links = np.zeros((len(rows), len(rows)), bool)
    links[a, b] = depths < _DEEP_VALLEY
    labels = csgraph.connected_components(links, directed=False)[1]
    firsts[rows] = rows[np.unique(labels, return_index=True)[1][labels]]
    return firsts

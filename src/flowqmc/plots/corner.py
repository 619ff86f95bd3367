"""A corner plot of weighted points."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import FigureBase
from matplotlib.ticker import MaxNLocator
from scipy import ndimage

from flowqmc.weights import effective_size, weighted_quantile

_SHOWN_MASS = 0.996
_CONTOUR_MASSES = (0.95, 0.68)
_SHADES = ("#c6dbef", "#4292c6")


def draw_corner(
    figure: FigureBase, points: np.ndarray, weights: np.ndarray, labels: Sequence[str]
) -> None:
    """Each marginal, and for each pair the regions that hold 68% and 95% of the mass."""
    size = len(labels)
    limits = [_limits(column, weights) for column in points.T]
    bins = int(np.clip(2.5 * effective_size(weights) ** (1 / 3), 12, 80))
    grid = figure.add_gridspec(size, size)
    for column, row in combinations_with_replacement(range(size), 2):
        axes = figure.add_subplot(grid[row, column])
        if row == column:
            heights, edges = np.histogram(points[:, row], bins, limits[row], weights=weights)
            axes.stairs(heights, edges, fill=True, color=_SHADES[1])
            axes.set_yticks([])
        else:
            pair = limits[column], limits[row]
            _draw_regions(axes, points[:, [column, row]], weights, pair, bins)
            axes.yaxis.set_major_locator(MaxNLocator(3))
        axes.set_xlim(limits[column])
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.tick_params(labelsize="small", labelbottom=row == size - 1, labelleft=column == 0)
        if row == size - 1:
            axes.set_xlabel(labels[column], parse_math=False)
        if column == 0 and row:
            axes.set_ylabel(labels[row], parse_math=False)


def _draw_regions(
    axes: Axes,
    pairs: np.ndarray,
    weights: np.ndarray,
    limits: tuple[tuple[float, float], ...],
    bins: int,
) -> None:
    masses, *edges = np.histogram2d(pairs[:, 0], pairs[:, 1], bins, limits, weights=weights)
    masses = ndimage.gaussian_filter(masses, 0.9)
    ordered = np.sort(masses, axis=None)[::-1]
    levels = np.interp(_CONTOUR_MASSES, np.cumsum(ordered), ordered)
    levels = np.unique([*levels, 2 * ordered[0] + 1])
    # The outer cells are repeated at the limits, so that mass at a bound reaches the frame.
    x, y = (np.r_[edge[0], (edge[1:] + edge[:-1]) / 2, edge[-1]] for edge in edges)
    axes.contourf(x, y, np.pad(masses.T, 1, "edge"), levels, colors=_SHADES)
    axes.set_ylim(*limits[1])


def _limits(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """A range that holds nearly all the mass, and that stops at a bound of the support."""
    finite, tail = np.isfinite(values), (1 - _SHOWN_MASS) / 2
    values = values[finite]
    low, high = weighted_quantile(values, weights[finite], [tail, 1 - tail])
    if low == high:
        return low - max(abs(low), 1) / 2, high + max(abs(low), 1) / 2
    margin = (high - low) / 10
    return max(low - margin, values.min()), min(high + margin, values.max())

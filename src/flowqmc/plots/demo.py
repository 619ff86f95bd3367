"""The paper's pictures: a learned flow against the truth, and error against work."""

from collections.abc import Mapping

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowqmc.demo.convergence import Curve
from flowqmc.execution.chunks import chunk_size, in_chunks
from flowqmc.maps.transport import Transport
from flowqmc.points import cube_points
from flowqmc.problems import Problem

_DRAWS = 2**15
_DOTS = 4000
_GRID = 160
_BINS = 48
_DECADES = 9  # a line that falls further would flatten all the others
_MOMENTS = ("E[x]", "E[x²]")
# The colour tells the points, and a dashed line the lack of weights.
_LINES = {
    "FM-MC": ("tab:orange", "--"),
    "FM-QMC": ("tab:blue", "--"),
    "FM-ISMC": ("tab:orange", "-"),
    "FM-ISQMC": ("tab:blue", "-"),
}


def flow_figure(problem: Problem, transport: Transport, seed: int) -> Figure:
    """Draws and density of the truth and of a flow in one component.

    Above two dimensions, both are those of the truth's first two principal components.
    """
    cube = cube_points("random", problem.dim, 0, _DRAWS, [(seed,)])[0]
    draws = [problem.draw(_DRAWS, seed), transport.push(0, cube).points]
    labels = "x[0]", "x[1]"
    if problem.dim > 2:
        components = np.linalg.eigh(problem.covariance).eigenvectors[:, :-3:-1]
        draws = [points @ components for points in draws]
        labels = "first principal component", "second principal component"
    low, high = np.quantile(draws[0], [0.002, 0.998], axis=0)
    limits = np.column_stack([low - (high - low) / 10, high + (high - low) / 10])
    if problem.dim > 2:
        densities = [np.histogram2d(x, y, _BINS, limits)[0].T for x, y in map(np.transpose, draws)]
    else:
        densities = _densities_on_a_grid(problem, transport, limits)

    figure = Figure(figsize=(8, 7.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey=True)
    for (above, below), source, points, density in zip(
        grid.T, ("Truth", "Learned flow"), draws, densities, strict=True
    ):
        above.plot(*points[:_DOTS].T, ".", markersize=2, alpha=0.5)
        above.set_title(f"{source}: draws")
        scale = {"vmin": 0, "vmax": densities[0].max(), "extent": limits.ravel()}
        below.imshow(density, origin="lower", aspect="auto", **scale)
        below.set(title=f"{source}: density", xlim=limits[0], ylim=limits[1])
    figure.suptitle(f"{problem.name} ({problem.dim}-D), with the paper's choices")
    figure.supxlabel(labels[0])
    figure.supylabel(labels[1])
    return figure


def error_figure(title: str, curves: Mapping[str, Curve]) -> Figure:
    """RMSE against N for both moments."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    for moment, axes in enumerate(figure.subplots(1, 2)):
        draw_errors(axes, curves, moment)
    figure.suptitle(title)
    return figure


def draw_errors(axes: Axes, curves: Mapping[str, Curve], moment: int) -> None:
    """One line for each estimator of E[x] (`moment` 0) or of E[x²], with its fitted slope."""
    for name, curve in curves.items():
        colour, dashes = _LINES.get(name, ("black", "-"))
        slope = curve.slopes[moment]
        label = f"{name}, slope {slope:.2f}" if np.isfinite(slope) else f"{name}, at round-off"
        rmse = curve.rmse[moment]
        axes.loglog(curve.sizes, rmse, dashes, color=colour, marker=".", label=label)
    bottom, top = axes.get_ylim()
    top = min(top, 2 * max(curve.rmse[moment].max() for curve in curves.values()))
    axes.set_xscale("log", base=2)
    axes.set(xlabel="points per replicate, N", ylabel=f"RMSE of {_MOMENTS[moment]}")
    axes.set_ylim(max(bottom, top / 10**_DECADES), top)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _densities_on_a_grid(
    problem: Problem, transport: Transport, limits: np.ndarray
) -> list[np.ndarray]:
    centres = (np.arange(_GRID) + 0.5) / _GRID
    mesh = np.meshgrid(*(low + (high - low) * centres for low, high in limits))
    points = np.column_stack([axis.ravel() for axis in mesh])
    log_truth = in_chunks(jax.jit(jax.vmap(problem.log_density)), points, chunk_size(2))
    logs = log_truth - problem.log_evidence, transport.log_point_density(points)
    return [np.exp(values).reshape(_GRID, _GRID) for values in logs]

"""One figure for a result: where the mass is, how the error fell, and how even the weights are."""

from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flowqmc.integration.result import Result
from flowqmc.integration.summary import globals_first, significant
from flowqmc.plots.corner import draw_corner
from flowqmc.targets.named_draws import shown
from flowqmc.weights import from_logs

_USUAL_COLUMNS = 6
_MOST_COLUMNS = 16
_LOWEST_DECADE = -4
_PANEL_INCHES = 4.2


def result_figure(result: Result, names: Sequence[str] | None) -> Figure:
    """The figure of `Result.plot`. It belongs to pyplot, so notebooks and `show()` display it."""
    if result.log_evidence_stderr == 0:  # a plain integral, whose density is only a constant
        figure, axes = pyplot.subplots(figsize=(5.5, 4), layout="constrained")
        _draw_errors(axes, result)
    else:
        figure = _all_panels(result, names)
    figure.suptitle(_title(result), color="black" if result.reliable else "tab:red")
    return figure


def _all_panels(result: Result, names: Sequence[str] | None) -> Figure:
    labels = [result.point_layout.label(i) for i in range(result.point_layout.size)]
    columns = _chosen(result, labels, names)
    side = max(5.5, 1.35 * len(columns))
    figure = pyplot.figure(figsize=(side + _PANEL_INCHES, side), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[side, _PANEL_INCHES])[0]
    weights = from_logs(result.log_weights)
    draw_corner(left, result.flat_points[:, columns], weights, [labels[i] for i in columns])
    top, bottom = right.subplots(2)
    _draw_errors(top, result)
    _draw_weights(bottom, result, weights)
    return figure


def _chosen(result: Result, labels: list[str], names: Sequence[str] | None) -> list[int]:
    if names is None:
        order = globals_first(result, result.point_layout)
        varied = order[np.ptp(result.flat_points, axis=0)[order] > 0]
        return varied[:_USUAL_COLUMNS].tolist() or [0]
    columns = []
    for name in [names] if isinstance(names, str) else names:
        found = [i for i, label in enumerate(labels) if name in (label, label.rpartition("[")[0])]
        if not found:
            raise ValueError(f"there is no parameter {name!r}; there are {shown(labels)}")
        columns += found
    if not 0 < len(columns) <= _MOST_COLUMNS:
        raise ValueError(f"names must select 1 to {_MOST_COLUMNS} elements, not {len(columns)}")
    return columns


def _title(result: Result) -> str:
    parts = [f"{result.n_evaluations:,} evaluations"]
    if stderr := result.log_evidence_stderr:
        parts.insert(0, f"log evidence {significant(result.log_evidence, stderr)} ± {stderr:.1e}")
    return ", ".join([*parts, "reliable" if result.reliable else "NOT RELIABLE"])


def _draw_errors(axes: Axes, result: Result) -> None:
    history = result.diagnostics.history
    n = np.array([level.n for level in history])
    curves = {
        "worst output / its sd": np.array([level.error for level in history]),
        "log evidence": np.array([level.log_evidence_error for level in history]),
    }
    curves = {label: errors for label, errors in curves.items() if (errors > 0).all() and len(n)}
    axes.set(title="Error against N", xlabel="N, points per replicate", ylabel="standard error")
    if not curves:
        axes.text(0.5, 0.5, "no error to show", ha="center", transform=axes.transAxes)
        return
    for label, errors in curves.items():
        axes.loglog(n, errors, "o-", markersize=4, label=label)
    span, start = np.array([n[0], max(n[-1], 4 * n[0])]), max(e[0] for e in curves.values())
    for power, style, label in (0.5, ":", "1/√N"), (1, "--", "1/N"):
        axes.loglog(span, start * (n[0] / span) ** power, style, color="0.55", label=label)
    axes.set_xscale("log", base=2)
    low, high = axes.get_ylim()
    axes.set_ylim(low * (low / high) ** 0.3, high)  # room for the legend
    axes.legend(fontsize="small", frameon=False, loc="lower left", ncols=2, columnspacing=1)


def _draw_weights(axes: Axes, result: Result, weights: np.ndarray) -> None:
    """Many small weights are the price of widening; mass at the far right is the danger."""
    decades = np.log10(np.maximum(weights * len(weights), 10.0**_LOWEST_DECADE))
    edges = np.linspace(min(decades.min(), -1), max(decades.max(), 1), 50)
    for label, shares in ("points", np.full(len(weights), 1 / len(weights))), ("mass", weights):
        heights = np.histogram(decades, edges, weights=shares)[0]
        axes.stairs(heights, 10**edges, fill=True, alpha=0.6, label=f"share of the {label}")
    d = result.diagnostics
    axes.set(
        title=f"Weights: ESS {d.ess_share:.0%}, Pareto k {d.pareto_k:.2f}",
        xlabel="weight / mean weight",
        xscale="log",
    )
    axes.legend(fontsize="small", frameon=False)

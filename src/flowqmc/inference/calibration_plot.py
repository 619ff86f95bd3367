"""The picture of a calibration check."""

import math
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

if TYPE_CHECKING:
    from flowqmc.inference.calibration import Calibration

_MOST_LABELS, _LEGEND_COLUMNS = 10, 3


def calibration_figure(calibration: "Calibration") -> Figure:
    """Each parameter's rank distribution less the uniform one, beside the expected coverage."""
    n = len(calibration.ranks)
    levels = np.linspace(0, 1, 101)
    lower, upper = np.divide(stats.binom.interval(0.99, n, levels), n)
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)

    left.fill_between(levels, lower - levels, upper - levels, color="0.88")
    excess = np.mean(calibration.ranks <= levels[:, None, None], axis=1) - levels[:, None]
    lines = left.plot(levels, excess, linewidth=1.2)
    if len(lines) <= _MOST_LABELS:
        bottom, top = left.get_ylim()
        rows = math.ceil(len(lines) / _LEGEND_COLUMNS)
        left.set_ylim(bottom, top + 0.08 * rows * (top - bottom))  # room for the legend
        legend = left.legend(
            lines,
            calibration.names,
            loc="upper center",
            ncols=_LEGEND_COLUMNS,
            fontsize="small",
            frameon=False,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    left.set(
        title="Simulation-based calibration",
        xlabel="rank of the true value among the draws",
        ylabel="empirical CDF minus uniform",
    )

    right.fill_between(levels, lower, upper, color="0.88", label="99% range if calibrated")
    right.plot(levels, calibration.coverage(levels), color="black", label=f"{n} simulations")
    hint = "below the band:\noverconfident"
    right.text(0.97, 0.05, hint, ha="right", color="0.4", transform=right.transAxes)
    right.legend(frameon=False, loc="upper left")
    right.set(
        title="Expected coverage",
        xlabel="mass of the highest-density region",
        ylabel="share that holds the truth",
    )
    return figure

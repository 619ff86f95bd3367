"""Checking a learned posterior against fresh simulations."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from flowqmc.checks import check_count
from flowqmc.density.conditional import ConditionalFlow
from flowqmc.density.inputs import read_dataset
from flowqmc.progress import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FALSE_ALARM_RATE = 0.01


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """Where the true parameters fall among posterior draws. Both kinds of rank should be uniform.

    Passing is necessary but not sufficient: a posterior that ignores the data passes too.

    Attributes:
        ranks: (simulations, dim), the share of draws below the true value of each parameter.
        credibility: (simulations,), the mass of the smallest highest-density region that holds
            the true parameters.
    """

    ranks: np.ndarray
    credibility: np.ndarray
    names: tuple[str, ...]

    def coverage(self, level: ArrayLike) -> np.ndarray:
        """The expected coverage: how often the highest-density region of this mass is right."""
        return np.mean(self.credibility <= np.asarray(level)[..., None], axis=-1)

    @property
    def p_values(self) -> np.ndarray:
        """Kolmogorov-Smirnov tests of uniformity: each parameter's ranks, then the credibility."""
        return stats.ks_1samp(np.column_stack([self.ranks, self.credibility]), _uniform_cdf).pvalue  # pyright: ignore[reportAttributeAccessIssue]

    @property
    def passed(self) -> bool:
        """Whether no test rejects. An exact posterior fails at most 1% of the time."""
        return bool(self.p_values.min() > FALSE_ALARM_RATE / len(self.p_values))

    def plot(self, path: str | PathLike[str] | None = None) -> "Figure":
        """The ranks and the expected coverage, also written to `path` if one is given."""
        from flowqmc.inference.calibration_plot import calibration_figure

        figure = calibration_figure(self)
        if path is not None:
            figure.savefig(path, dpi=100)
        return figure

    def __repr__(self) -> str:
        verdict = "passed" if self.passed else "FAILED"
        labels = [*self.names, "joint coverage"]
        width = max(map(len, labels))
        covered = ", ".join(f"{q:.0%}: {self.coverage(q):.1%}" for q in (0.5, 0.9, 0.95))
        return "\n".join(
            [
                f"Calibration on {len(self.ranks)} simulations: {verdict}",
                *(
                    f"  {a:<{width}}  p = {p:.2g}"
                    for a, p in zip(labels, self.p_values, strict=True)
                ),
                f"  coverage of the regions of mass {covered}",
            ]
        )


def check_calibration(
    posterior: ConditionalFlow,
    theta: ArrayLike,
    x: ArrayLike,
    *,
    draws: int = 255,
    names: Sequence[str] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Calibration:
    """Simulation-based calibration and expected coverage.

    Args:
        theta: parameters drawn from the prior, which `posterior` was not trained on.
        x: a simulation for each of them.
        draws: the posterior draws for each simulation.
        names: a label for each parameter.
    """
    draws, dim = check_count("draws", draws, 1), len(posterior.bounds)
    names = [f"theta[{i}]" for i in range(dim)] if names is None else names
    if len(names) != dim:
        raise ValueError(f"expected {dim} names, got {list(names)}")
    data = read_dataset(theta, x, None, posterior.bounds)
    assert data.context is not None
    rng = np.random.default_rng(seed)
    ranks = np.empty((len(data.x), dim + 1))
    with Progress(progress) as bar:
        for i, (truth, observation) in enumerate(zip(data.x, data.context, strict=True)):
            flow = posterior.given(observation, warn=False)
            points, log_probs = flow.sample(
                draws, seed=int(rng.integers(2**32)), with_log_prob=True
            )
            drawn, true = (
                np.column_stack([points, -log_probs]),
                np.append(truth, -flow.log_prob(truth)),
            )
            # Breaking ties at random makes the ranks exactly uniform, for any number of draws.
            ties = (drawn == true).sum(axis=0)
            ranks[i] = ((drawn < true).sum(axis=0) + rng.random(dim + 1) * (ties + 1)) / (draws + 1)
            bar.show("Checking calibration", i + 1, len(ranks))
    return Calibration(ranks[:, :-1], ranks[:, -1], tuple(map(str, names)))


def _uniform_cdf(u: np.ndarray) -> np.ndarray:
    return u

"""What `integrate` returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from flowqmc.checks import check_count
from flowqmc.estimation.estimate import STEP_POINTS, Estimate
from flowqmc.estimation.stopping import StopReason
from flowqmc.estimation.verdict import Diagnostics
from flowqmc.integration.summary import as_html, as_text
from flowqmc.maps.transport import Transport
from flowqmc.storage.format import Saveable
from flowqmc.targets.outputs import Layout
from flowqmc.weights import from_logs, systematic_resample, weighted_quantile

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Mode(NamedTuple):
    """A local maximum of the density, shaped like a point, and its share of the mass."""

    location: Any
    share: float


@dataclass(frozen=True, eq=False, repr=False)
class Result(Saveable):
    """Estimates with their standard errors, a verdict on them, and a weighted sample.

    Estimates are NumPy values shaped like the output of f: an array, or a dict of arrays.

    Attributes:
        stop_reason: "tolerance" or "n" if the run did what was asked. Otherwise "max_evaluations",
            "max_seconds", "interrupted" (Ctrl-C), "precision" (more points cannot help),
            "unreliable" (more points would not help) or "limit" (the default cap on work).
        n_evaluations: every point at which the density or its gradient was taken, fitting included.
        transport: the map, which can be passed to `integrate` again.
        log_weights: those of `points`, normalised so that the weights sum to 1.
    """

    estimate: Estimate
    layout: Layout
    diagnostics: Diagnostics
    stop_reason: StopReason
    n_evaluations: int
    transport: Transport
    seed: int
    flat_points: np.ndarray
    point_layout: Layout
    log_weights: np.ndarray
    point_replicates: np.ndarray
    mode_shares: np.ndarray

    @property
    def mean(self) -> Any:
        """The expectation of f under the normalised density."""
        return self._shaped_mean(self.estimate.mean)

    @property
    def stderr(self) -> Any:
        """The standard error of `mean`; for an output that never varied, a bound."""
        return self._shaped_mean(self.estimate.stderr)

    @property
    def integral(self) -> Any:
        """The integral of f times the density as given, estimated without bias."""
        return self.layout.unflatten(self.estimate.integral)

    @property
    def integral_stderr(self) -> Any:
        """The standard error of `integral`."""
        return self.layout.unflatten(self.estimate.integral_stderr)

    @property
    def log_evidence(self) -> float:
        """The log of the density's integral; NaN if `diagnostics.evidence_notes` withhold it."""
        return self.estimate.log_evidence

    @property
    def log_evidence_stderr(self) -> float:
        """The standard error of `log_evidence`."""
        return self.estimate.log_evidence_stderr

    @property
    def replicate_means(self) -> Any:
        """`mean` from each replicate alone, along a leading axis."""
        return self._shaped_mean(self.estimate.replicate_means)

    @property
    def replicate_log_evidence(self) -> np.ndarray:
        """`log_evidence` from each replicate alone."""
        return self.estimate.replicate_log_evidence

    @property
    def reliable(self) -> bool:
        """Whether every check passed; if not, `diagnostics.reasons` says why."""
        return not self.diagnostics.reasons

    @property
    def converged(self) -> bool:
        """Whether the result is reliable, and met the tolerance or had all of its `n` points."""
        return self.reliable and self.stop_reason in ("tolerance", "n")

    @property
    def modes(self) -> list[Mode]:
        """The modes that the search found and that hold any mass, the heaviest first."""
        points, labels = np.unique(self.transport.report.mode_points, axis=0, return_inverse=True)
        shares = np.bincount(labels.ravel(), self.mode_shares, len(points))
        rows = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
        return [Mode(self.point_layout.unflatten(points[i]), float(shares[i])) for i in rows]

    def error_interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """A confidence interval (lower, upper) for the integration error of `mean`."""
        half = self._t_quantile(level) * self.estimate.stderr
        mean = self.estimate.mean
        return self._shaped_mean(mean - half), self._shaped_mean(mean + half)

    def log_evidence_interval(self, level: float = 0.95) -> tuple[float, float]:
        """A confidence interval (lower, upper) for `log_evidence`."""
        half = self._t_quantile(level) * self.log_evidence_stderr
        return self.log_evidence - half, self.log_evidence + half

    @property
    def points(self) -> Any:
        """The first points of every replicate, with any derived quantities; see `log_weights`."""
        return self.point_layout.unflatten(self.flat_points)

    def sample(self, n: int, seed: int = 0) -> Any:
        """`n` equally weighted draws from `points`. Some repeat as `n` nears the effective size."""
        check_count("n", n, 0)
        rng = np.random.default_rng(seed)
        # Neighbours in a point set are far from independent, so resample in a random order.
        order = rng.permutation(len(self._weights))
        rows = order[systematic_resample(self._weights[order], n, rng.random())]
        return self.point_layout.unflatten(self.flat_points[rng.permutation(rows)])

    def quantile(self, q: ArrayLike) -> Any:
        """Marginal quantiles of the point, with the axes of `q` in front."""
        return self.point_layout.unflatten(self._quantiles(_probabilities(q, "q")))

    def quantile_stderr(self, q: ArrayLike) -> Any:
        """The standard error of `quantile(q)`, from the replicates' shares of weight below it."""
        q, weights = _probabilities(q, "q"), self._weights
        membership = self.point_replicates == np.arange(self.diagnostics.replicates)[:, None]
        errors = np.empty((*q.shape, self.flat_points.shape[1]))
        for index in np.ndindex(q.shape):
            below = self.flat_points <= self._quantiles(q[index])
            residuals = (membership * weights) @ (below - q[index])
            # As for any step, the replicates may agree and still be off by about one point.
            share = np.hypot(
                math.sqrt(len(membership)) * residuals.std(axis=0, ddof=1),
                STEP_POINTS * weights.max(),
            )
            for column, width in enumerate(share):
                levels = np.clip(q[index] + 2 * width * np.array([-1, 1]), 0, 1)
                ends = weighted_quantile(self.flat_points[:, column], weights, levels)
                errors[(*index, column)] = (ends[1] - ends[0]) / 4
        # The sample of a collapsed run says nothing of its own errors either.
        return self.point_layout.unflatten(
            np.where(self.log_evidence_stderr < math.inf, errors, math.inf)
        )

    def credible_interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """The central interval (lower, upper) that holds `level` of each marginal's mass."""
        tail = (1 - _probabilities(level, "level")) / 2
        return self.quantile(tail), self.quantile(1 - tail)

    def covariance(self) -> np.ndarray:
        """The covariance matrix of the point's elements, in the order of the parameters."""
        centred = self.flat_points - self._weights @ self.flat_points
        return (centred.T * self._weights) @ centred

    def to_arviz(self, draws: int | None = None, seed: int = 0) -> Any:
        """Equally weighted draws in ArviZ's container, with the evidence in their attributes.

        By default there are 4000, or the effective size of `points` if that is less.
        """
        from flowqmc.integration.export import to_arviz

        return to_arviz(self, draws, seed)

    def plot(self, names: Sequence[str] | None = None) -> "Figure":
        """A corner plot, the errors against the number of points, and the weights.

        Args:
            names: the parameters or elements to show; by default, six elements, globals first.
        """
        from flowqmc.plots.result import result_figure

        return result_figure(self, names)

    def __repr__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)

    @cached_property
    def _weights(self) -> np.ndarray:
        return from_logs(self.log_weights)

    def _quantiles(self, q: np.ndarray) -> np.ndarray:
        return weighted_quantile(self.flat_points, self._weights, q)

    def _shaped_mean(self, flat: np.ndarray) -> Any:
        # Over an infinite volume a constant density has integrals, but no means.
        return self.layout.unflatten(flat * math.nan if self.log_evidence == math.inf else flat)

    def _t_quantile(self, level: float) -> float:
        if not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, got {level!r}")
        return float(special.stdtrit(self.diagnostics.replicates - 1, (1 + level) / 2))


class BayesFactor(NamedTuple):
    """The log of a ratio of evidences, and its standard error."""

    log_value: float
    log_stderr: float

    @property
    def value(self) -> float:
        """The ratio itself."""
        with np.errstate(over="ignore"):
            return float(np.exp(self.log_value))

    @property
    def stderr(self) -> float:
        """The standard error of `value`."""
        return self.value * self.log_stderr


def bayes_factor(a: Result, b: Result) -> BayesFactor:
    """The evidence of `a` over that of `b`.

    Runs with one seed share their randomizations, so their errors are correlated. That is measured
    from the replicates in pairs.
    """
    for result in a, b:
        if math.isnan(result.log_evidence):
            raise ValueError(" ".join(result.diagnostics.evidence_notes) or "an evidence is NaN")
    variance = a.log_evidence_stderr**2 + b.log_evidence_stderr**2
    if a.seed == b.seed:
        first, second = (np.exp(r.replicate_log_evidence - r.log_evidence) for r in (a, b))
        shared = min(len(first), len(second))
        covariance = np.cov(first[:shared], second[:shared])[0, 1]
        variance -= 2 * covariance * shared / (len(first) * len(second))
    floor = max(a.estimate.precision, b.estimate.precision)
    return BayesFactor(a.log_evidence - b.log_evidence, math.sqrt(max(variance, floor**2)))


def _probabilities(values: ArrayLike, name: str) -> np.ndarray:
    values = np.asarray(values, dtype=float)
    if not np.all((values >= 0) & (values <= 1)):
        raise ValueError(f"{name} must lie between 0 and 1, got {values}")
    return values

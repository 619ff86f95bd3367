"""The accuracy asked for, and how far an estimate is from it."""

import math
from dataclasses import dataclass
from numbers import Real

import numpy as np

from flowqmc.checks import check_count
from flowqmc.estimation.estimate import Estimate
from flowqmc.estimation.run import Run
from flowqmc.points import MAX_POINTS

DEFAULT_TOL = 1e-3
DEFAULT_REPLICATES = 16
DEFAULT_LIMIT_SECONDS = 600.0  # of modelled work, for a call that sets no budget of its own


@dataclass(frozen=True)
class Goal:
    """`tol`, `rtol` and `n` as `integrate` takes them. With `n`, the others only rank maps."""

    tol: float | None
    rtol: float | None
    n: int | None

    @classmethod
    def of(cls, tol: float | None, rtol: float | None, n: int | None) -> "Goal":
        """Check the user's choices, and fill in the default."""
        for name, value in ("tol", tol), ("rtol", rtol):
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ValueError(f"{name} must be a positive number, got {value!r}")
        if n is not None:
            check_count("n", n, 1, MAX_POINTS)
            if n & (n - 1):
                below = 2 ** int(math.log2(n))
                raise ValueError(
                    f"n must be a power of two, such as {below} or {2 * below}; got {n}"
                )
        return cls(DEFAULT_TOL if tol is None and rtol is None else tol, rtol, n and int(n))

    @property
    def tightest(self) -> float:
        """The smaller of the tolerances."""
        return min(value for value in (self.tol, self.rtol) if value is not None)

    @property
    def loosest(self) -> float:
        """The larger of the tolerances."""
        return max(self.tol or 0, self.rtol or 0)

    def excesses(self, estimate: Estimate) -> np.ndarray:
        """Each output's standard error as a multiple of what is allowed, and last that of log Z.

        An output that never varied has a bound in place of an error, and is not waited for.
        """
        ratios = np.full(len(estimate.mean), np.inf)
        with np.errstate(all="ignore"):
            if self.tol is not None:
                ratios = estimate.stderr / (self.tol * estimate.spread)
            if self.rtol is not None:
                relative = np.fmax(
                    estimate.stderr / np.abs(estimate.mean), estimate.relative_integral_stderr
                )
                # No relative error can be met for a true zero, so judge that against the spread.
                against_spread = np.where(
                    estimate.may_be_zero, 10 * estimate.stderr / estimate.spread, np.inf
                )
                ratios = np.fmin(ratios, np.fmin(relative, against_spread) / self.rtol)
            rounding = estimate.stderr <= 4 * np.spacing(np.abs(estimate.mean))
        evidence = estimate.log_evidence_stderr / self.loosest
        ratios = np.append(np.where((estimate.hits == 0) | rounding, 0.0, ratios), evidence)
        return np.nan_to_num(ratios, nan=1e30, posinf=1e30)

    def excess(self, estimate: Estimate) -> float:
        """The worst of the `excesses`; the goal is met at 1 or less."""
        return float(self.excesses(estimate).max())

    def points_needed(self, run: Run, excess: float | None = None) -> float:
        """The predicted number of points in all, at the rate that is usual in this dimension."""
        excess = self.excess(run.estimate) if excess is None else excess
        excess *= min(self.tightest / run.scatter.precision, 1)  # no more points get below that
        # Pilots may have fewer replicates than the final run.
        excess *= math.sqrt(min(run.replicates / DEFAULT_REPLICATES, 1))
        points = max(run.replicates, DEFAULT_REPLICATES) * run.n
        return points * min(excess, 1e12) ** (1 / usual_rate(run.transport.dim))

    def most_points(self, run: Run) -> float:
        """The largest run that this call could make."""
        budget = run.density.budget
        if self.n is not None:
            return self.n * DEFAULT_REPLICATES
        if budget.granted == budget.deadline == math.inf:
            return DEFAULT_LIMIT_SECONDS / run.seconds_per_point
        return min(budget.granted, MAX_POINTS * DEFAULT_REPLICATES)


def usual_rate(dim: int) -> float:
    """The power of the number of points at which errors mostly fall."""
    return min(0.55 + 1.3 / dim, 1.2)

"""Whether the error bars of a run can be believed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowqmc.estimation.goal import Goal
from flowqmc.estimation.run import Run
from flowqmc.maps.transport import MultilevelTransport

FEWEST_EFFECTIVE_POINTS = 100
FAR_OUTPUT = 30.0  # in mean absolute deviations
_NEGLIGIBLE_MASS = 1e-4  # less than this, out of reach, does not make a result unreliable
_MAP_ADVICE = (
    "Check that the density is proper. If it is, leave out any transport=, method= or budget; "
    "pass draws as samples=; or write funnels and ridges in other parameters."
)


class Level(NamedTuple):
    """The errors after one doubling: of the worst output as a share of its spread, and of log Z."""

    n: int
    error: float
    log_evidence_error: float

    @classmethod
    def of(cls, run: Run) -> "Level":
        estimate = run.estimate
        varied = (estimate.hits > 0) & (estimate.spread > 0)
        error = (estimate.stderr[varied] / estimate.spread[varied]).max(initial=0.0)
        return cls(run.n, float(error), estimate.log_evidence_stderr)

    @property
    def worst(self) -> float:
        """The larger of the two errors."""
        return max(self.error, self.log_evidence_error)


@dataclass(frozen=True)
class Diagnostics:
    """How a result was reached, and why it may not be trusted.

    Attributes:
        reasons: why the result is unreliable, each with advice; empty if it is reliable.
        ess: the effective sample size of the weights, over all replicates.
        ess_share: that size as a share of the points. Widening lowers it on purpose.
        pareto_k: the tail shape of the weights; their variance is infinite above 0.5.
        output_pareto_k: the same for the weights times the worst output.
        folded_share: the share of points at which a flow's Jacobian is negative.
        convergence_rate: the slope of log error against log n over the last doublings; it is
            -0.5 for plain Monte Carlo.
        uncovered_mass: the share of the mass that the run was too short to meet, by the audit.
            It is part of the error bars.
        smallest_basin: a mode whose basin holds this share of the prior (or, without one, of the
            starting points) had a 95% chance of a starting point in it.
        invalid_points: evaluations that gave NaN or +inf or raised, and were counted as zero.
        bounded_outputs: the outputs that never varied, whose `stderr` is a bound.
        history: the errors after each doubling.
        evidence_notes: why the evidence is withheld, or which constants the model leaves out of it.
    """

    reasons: tuple[str, ...]
    n: int
    replicates: int
    ess: float
    ess_share: float
    pareto_k: float
    output_pareto_k: float
    folded_share: float
    convergence_rate: float
    uncovered_mass: float
    smallest_basin: float
    invalid_points: int
    bounded_outputs: tuple[str, ...]
    history: tuple[Level, ...]
    evidence_notes: tuple[str, ...]


def diagnose(run: Run, history: list[Level], goal: Goal) -> Diagnostics:
    """The diagnostics of a finished run."""
    estimate, layout, report = run.scatter, run.job.integrand.layout, run.transport.report
    return Diagnostics(
        reasons=tuple(_doubts_of_the_fit(run) + doubts(run, goal)),
        n=run.n,
        replicates=run.replicates,
        ess=estimate.effective_size,
        ess_share=estimate.effective_size / run.points,
        pareto_k=estimate.weight_tail.k,
        output_pareto_k=estimate.output_tail.k,
        folded_share=run.tally.folded / run.points,
        convergence_rate=_rate(history[-5:]),
        uncovered_mass=_missed_share(run),
        smallest_basin=report.smallest_basin,
        invalid_points=run.density.invalid_count,
        bounded_outputs=tuple(layout.label(int(i)) for i in np.flatnonzero(estimate.hits == 0)),
        history=tuple(history),
        evidence_notes=run.density.target.evidence.notes,
    )


def has_collapsed(run: Run) -> bool:
    """Whether its errors mean nothing: a few points carry it, or it misses much of the mass."""
    is_few = run.scatter.effective_size < min(FEWEST_EFFECTIVE_POINTS / 2, run.points / 20)
    return (is_few and run.job.integrand.log_volume is None) or _missed_share(run) > 0.2


def doubts(run: Run, goal: Goal) -> list[str]:
    """The faults that more points might cure."""
    estimate, found = run.scatter, []
    bias = run.bias(run.points)
    # With a fixed n no tolerance was promised, and the error bars hold all but a gross loss.
    allowed = 1e-2 if goal.n else max(goal.tightest, _NEGLIGIBLE_MASS)
    if goal.excess(bias) > max(allowed / goal.tightest, 3 * goal.excess(estimate)):
        share = f", about {_missed_share(run):.2g} of it all" if bias.log_evidence_stderr else ""
        found.append(f"The audit found mass that the map does not cover{share}. {_MAP_ADVICE}")
    if _is_rare_in_locals(run, goal):
        found.append(
            "An output is rare, and a multilevel map does not follow it in the local parameters. "
            "Use tol= for an absolute error."
        )
    elif goal.rtol is not None and np.any((estimate.hits == 0) & run.job.reference.varies):
        found.append(
            "An output varies only where the map put no points, so there is just a bound on it. "
            "Fit a map for this f, by leaving out transport=; for an event, use fq.probability."
        )
    # A large term is f's doing if the output is far out there, and otherwise the weight's.
    is_far_out = np.any(run.sums.peaks[1] > FAR_OUTPUT * run.sums.peaks[0])
    is_own_tail = is_far_out or estimate.output_tail.k == math.inf
    if estimate.weight_tail.spoils(goal.loosest) or (
        estimate.output_tail.spoils(goal.loosest) and not is_own_tail
    ):
        k = np.fmax(estimate.weight_tail.k, estimate.output_tail.k)
        found.append(
            f"The weights have a heavy tail (Pareto k = {k:.2f}), so the map is too thin in "
            f"places. {'' if found else _MAP_ADVICE}".strip()
        )
    elif estimate.output_tail.k == math.inf:
        found.append(
            "Points or outputs overflow where the mass is, so a mean may not exist. Check that the "
            "density is proper; if it is, use a bounded f or quantiles."
        )
    elif estimate.output_tail.spoils(goal.loosest):
        found.append(
            f"An output has a heavy tail (Pareto k = {estimate.output_tail.k:.2f}), so its mean "
            "may not exist. Use a bounded f or quantiles; the evidence is not affected."
        )
    if estimate.effective_size < FEWEST_EFFECTIVE_POINTS:
        advice = "" if found else "; take more"
        found.append(f"Only {estimate.effective_size:.0f} points are effective{advice}.")
    elif estimate.log_evidence_stderr * math.sqrt(run.replicates) > 0.5:
        found.append("The replicates disagree by over half the evidence; give each more points.")
    return found


def _doubts_of_the_fit(run: Run) -> list[str]:
    report, found = run.transport.report, []
    if not report.searched:
        found.append(
            "The search for modes and missed mass was cut short. Allow a larger budget, or a "
            "larger search=."
        )
    if not report.settled:
        found.append(
            "The map was still changing when fitting ended, as more mass kept turning up. Check "
            "that the density is proper, and raise any budget that you set."
        )
    if isinstance(run.transport, MultilevelTransport) and run.transport.locals.misses_mass:
        found.append(
            "Given the global parameters, the others have several modes or a far tail, which the "
            "map does not reach. Remove any symmetry of signs or labels by a constraint."
        )
    if report.mass_at_bounds > _NEGLIGIBLE_MASS:
        found.append(
            "Some of the mass lies closer to a bound than float64 can resolve. Check that the "
            "density is proper; if it is, integrate over the log of the distance to that bound."
        )
    return found


def _is_rare_in_locals(run: Run, goal: Goal) -> bool:
    """Whether an output may rest on places of the locals that nothing has looked for."""
    if not isinstance(run.transport, MultilevelTransport) or run.job.integrand.function is None:
        return False
    estimate = run.scatter
    is_small = run.job.reference.stepped & (np.abs(estimate.mean) < estimate.spread / 10)
    return goal.rtol is not None and bool(np.any(is_small | (estimate.hits == 0)))


def _missed_share(run: Run) -> float:
    return run.missed.share(run.scatter, run.points) if run.job.integrand.log_volume is None else 0


def _rate(history: list[Level]) -> float:
    levels = [(level.n, level.worst) for level in history]
    logs = np.log([pair for pair in levels if 0 < pair[1] < math.inf])
    return float(np.polyfit(logs[:, 0], logs[:, 1], 1)[0]) if len(logs) > 1 else math.nan

"""Whether the error bars of a run can be believed."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flowqmc.estimation.estimate import Estimate
from flowqmc.estimation.run import Run
from flowqmc.integration.goal import Goal
from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import Survey

FEWEST_EFFECTIVE_POINTS = 100
_FAR_OUT_SDS = 10.0
_NEGLIGIBLE_MASS = 1e-4  # less than this, out of reach, does not make a result unreliable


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
        uncovered_mass: the share of the mass that a search found beyond the map's reach.
        invalid_points: evaluations that gave NaN or +inf or raised, and were counted as zero.
        bounded_outputs: the outputs that never varied, whose `stderr` is a bound.
        history: the errors after each doubling.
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
    invalid_points: int
    bounded_outputs: tuple[str, ...]
    history: tuple[Level, ...]


def diagnose(run: Run, survey: Survey, history: list[Level], goal: Goal) -> Diagnostics:
    """The diagnostics of a finished run."""
    estimate, layout = run.estimate, run.job.integrand.layout
    reasons = own_doubts(run, goal) + _bound_doubts(run, survey)
    return Diagnostics(
        reasons=tuple(reasons + _survey_doubts(estimate, survey)),
        n=run.n,
        replicates=run.replicates,
        ess=estimate.effective_size,
        ess_share=estimate.effective_size / run.points,
        pareto_k=estimate.weight_tail.k,
        output_pareto_k=estimate.output_tail.k,
        folded_share=run.tally.folded / run.points,
        convergence_rate=_rate(history[-5:]),
        uncovered_mass=survey.uncovered_mass,
        invalid_points=run.density.invalid_count,
        bounded_outputs=tuple(layout.label(int(i)) for i in np.flatnonzero(estimate.hits == 0)),
        history=tuple(history),
    )


def own_doubts(run: Run, goal: Goal) -> list[str]:
    """The faults that a run's own points reveal."""
    estimate, tolerance, doubts = run.estimate, goal.loosest, []
    if goal.rtol is not None and np.any((estimate.hits == 0) & run.job.reference.varies):
        doubts.append(
            "An output varies only where the map put no points, so there is just a bound on it. "
            "Fit a map for this f, by leaving out transport=, or allow a larger budget."
        )
    if estimate.weight_tail.spoils(tolerance):
        doubts.append(
            f"The weights have a heavy tail (Pareto k = {estimate.weight_tail.k:.2f}), so the map "
            "misses part of the density. Check that the density is proper; reparameterise funnels "
            "and ridges, or pass draws as samples=."
        )
    elif estimate.output_tail.spoils(tolerance):
        doubts.append(
            f"An output has a heavy tail (Pareto k = {estimate.output_tail.k:.2f}), so its mean "
            "may not exist. Use a bounded f or quantiles; the evidence is not affected."
        )
    if estimate.effective_size < FEWEST_EFFECTIVE_POINTS:
        doubts.append(
            f"Only {estimate.effective_size:.0f} points are effective. Allow more evaluations, or "
            "pass draws as samples=."
        )
    elif estimate.log_evidence_stderr * math.sqrt(len(estimate.replicate_means)) > 0.5:
        doubts.append(
            "The replicates disagree by over half the evidence. Check that the density is proper, "
            "and allow more evaluations."
        )
    return doubts


def tolerable_loss(survey: Survey, goal: Goal) -> float:
    """The mass known to be out of reach, where it is little enough to go into the error bars."""
    lost = survey.uncovered_mass
    if lost <= _NEGLIGIBLE_MASS:  # it raises no doubt, but lies many standard deviations out
        lost = min(_FAR_OUT_SDS * lost, 2 * _NEGLIGIBLE_MASS)
    elif lost >= 0.9 * goal.loosest:
        lost = 0.0
    return max(lost, min(2 * survey.mass_at_bounds, _NEGLIGIBLE_MASS))


def mass_at_bounds(run: Run, draws: Draws) -> float:
    """The share of `draws` that lie too close to a bound for float64 to tell where they are."""
    draws = draws.thinned(4096)
    return float(draws.weights @ run.job.model.touches_bounds(draws.points, run.transport.cuts))


def _bound_doubts(run: Run, survey: Survey) -> list[str]:
    # A plain integral's own weights ignore the integrand, but those of the survey did not.
    is_plain = run.job.integrand.log_volume is not None
    if (survey.mass_at_bounds if is_plain else mass_at_bounds(run, run.draws)) < _NEGLIGIBLE_MASS:
        return []
    return [
        "Some of the mass lies closer to a bound than float64 can resolve. Check that the density "
        "is proper; if it is, integrate over the log of the distance to that bound."
    ]


def _survey_doubts(estimate: Estimate, survey: Survey) -> list[str]:
    doubts = []
    if survey.uncovered_mass > max(2 * estimate.log_evidence_stderr, _NEGLIGIBLE_MASS):
        doubts.append(
            f"An independent search found mass that the map does not cover, about "
            f"{survey.uncovered_mass:.2g} of it all. Fit a new transport with more charts, "
            "or pass draws from every mode as samples=."
        )
    if not survey.searched:
        doubts.append("The budget ended the search for modes early. Allow a larger one.")
    if not survey.settled:
        doubts.append(
            "The map was still changing when fitting ended. Check that the density is proper; "
            "allow a larger budget, or pass draws as samples=."
        )
    for log_evidence, stderr in survey.earlier_log_evidence:
        gap = log_evidence - estimate.log_evidence
        if gap > 8 * math.hypot(stderr, estimate.log_evidence_stderr) + 1e-3:
            doubts.append(
                f"An earlier map gave a log evidence higher by {gap:.2g}, so this one misses mass. "
                "Pass draws from every mode as samples=."
            )
            break
    return doubts


def _rate(history: list[Level]) -> float:
    levels = [(level.n, level.worst) for level in history]
    logs = np.log([pair for pair in levels if 0 < pair[1] < math.inf])
    return float(np.polyfit(logs[:, 0], logs[:, 1], 1)[0]) if len(logs) > 1 else math.nan

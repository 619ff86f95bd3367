"""What a fit hands on with its map; and the same checks for a map that was fitted elsewhere."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.run import Run
from flowqmc.fitting.adaptation import round_size
from flowqmc.fitting.audit import audit, audit_size, defended, measured
from flowqmc.fitting.cover import Cover, gaussians_of, searched
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.problem import Problem
from flowqmc.fitting.ridges import representatives
from flowqmc.fitting.search import NoSupport
from flowqmc.fitting.selection import Judge
from flowqmc.fitting.widening import exploring, exploring_base
from flowqmc.maps.draws import Draws
from flowqmc.maps.transport import FitReport, Transport
from flowqmc.targets.outputs import Integrand
from flowqmc.weights import weighted_quantile


def report_of(problem: Problem, cover: Cover, integrand: Integrand) -> FitReport:
    """The findings of the cover's search."""
    density, draws = problem.density, cover.pool.draws
    report = FitReport(
        fingerprint=density.fingerprint,
        smallest_basin=min(3 / max(cover.search.starting_points, 1), 1.0),
        searched=cover.searched,
    )
    if draws.effective_size:
        at_bounds = draws.weights @ density.model.touches_bounds(draws.points, density.cuts)
        is_settled = not _is_boundless(draws.thinned(4096))
        report = replace(report, mass_at_bounds=float(at_bounds), settled=is_settled)
    if cover.search.peaks and len(cover.modes) < density.budget.evaluations_left / 8:
        modes = gaussians_of(cover.modes)
        centres = density.evaluate(np.array([gaussian.centre for gaussian in modes.components]))
        points = integrand.points(centres, representatives(cover.search.density, cover.modes))
        report = replace(report, modes=modes, mode_points=points)
    return report


def _is_boundless(draws: Draws) -> bool:
    """Whether the mass spans more decades than float64 resolves, as an improper density's does."""
    distances = np.abs(draws.points - weighted_quantile(draws.points, draws.weights, 0.5))
    near, far = weighted_quantile(distances, draws.weights, [0.5, 0.999])
    return bool(np.any((far > 1e15 * near) & (near > 0)))


def checked(
    problem: Problem, transport: Transport, stream: tuple[int, ...], replicates: int
) -> Run:
    """An empty run of a given map, once it has been audited on this density and these outputs."""
    density, goal, report = problem.density, problem.goal, transport.report
    density.cuts = transport.cuts
    cover = problem.blank_cover(problem.insist(problem.to_fit))
    pool, wide = cover.pool, [exploring_base(density.dim)] * len(transport.strata)
    points = goal.n * replicates if goal.n else goal.tightest**-1.5
    size = round_size(pool.density, transport.mixture)
    problem.insist(lambda: pool.sample(transport.with_bases(wide), size))
    if not pool.draws.effective_size and pool.density is density:
        raise density.failure or NoSupport(
            "the density is zero where the transport puts its points"
        )
    integrand = problem.insist(lambda: problem.integrand(cover))
    reference = problem.insist(lambda: look_at_outputs(density, integrand, transport))
    judge, is_audited = Judge(density, integrand, reference, goal, problem.rng, cover.search), False
    # The mass of a plain integral moves with f, which the fingerprint does not see.
    is_same = pool.density is density and density.has_fingerprint(report.fingerprint)
    is_known = is_same and report.modes is not None and report.searched
    report = report if is_known else FitReport(searched=False)
    with density.budget.phase(0.5):
        report = report if is_known else _searched(problem, cover, integrand)
        _sample_modes(pool, report)
        if pool.draws.effective_size:
            evaluations = audit_size(pool.density, points)
            peaks = cover.search.peaks
            particles = audit(pool, transport, cover.known, evaluations, goal.tightest, peaks)
            if len(particles):
                measured(pool, transport, particles, max(points * goal.tightest, 10))
            defended(pool, transport, cover.search, evaluations / 6)
        is_audited = True
        if is_known:  # nor does the fingerprint see a narrow mode that has been added
            _sample_modes(pool, _searched(problem, cover, integrand))
    run = judge.run(transport, stream, replicates)
    run.missed = problem.insist(lambda: judge.missed(transport, pool))
    report = replace(report, searched=report.searched and is_audited)
    run.job = replace(run.job, transport=replace(run.transport, report=report))
    return run


def _searched(problem: Problem, cover: Cover, integrand: Integrand) -> FitReport:
    with suppress(NoSupport):
        cover = searched(cover)
    return report_of(problem, cover, integrand)


def _sample_modes(pool: Pool, report: FitReport) -> None:
    if report.modes:
        pool.sample(exploring(report.modes), round_size(pool.density, report.modes))

"""A run whose map is final, in a form that can be saved and taken up again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from flowqmc.errors import DensityError
from flowqmc.estimation.run import Run
from flowqmc.estimation.tasks import Reference
from flowqmc.estimation.verdict import Level
from flowqmc.maps.transport import FitReport, Transport
from flowqmc.points import cube_points
from flowqmc.targets.batches import failure_text, some_rows
from flowqmc.targets.calls import UserFunction
from flowqmc.targets.density import Density, is_costly
from flowqmc.targets.fingerprint import Fingerprint
from flowqmc.targets.model import Evaluation
from flowqmc.targets.outputs import Integrand, Layout

_RUN_STATE = ("n", "sums", "tally", "kept", "lost_mass", "missed")
_DENSITY_STATE = ("cuts", "invalid_count", "resolution")
_WITNESSES = {True: 16, False: 1024}  # by whether the density or f is costly
_PROBES = 16


@dataclass(frozen=True, eq=False)
class Snapshot:
    """All that the final run needs, but for the user's code.

    Attributes:
        transport: None if the user supplies it.
        history: the errors at the sizes before the run's present one.
        outputs: a summary of f at each point of the `witness`.
    """

    transport: Transport | None
    report: FitReport
    reference: Reference
    stream: tuple[int, ...]
    history: list[Level]
    run_state: dict[str, Any]
    density_state: dict[str, Any]
    evaluations: int
    compiled: bool
    failure: str | None
    layout: Layout
    witness: Fingerprint
    outputs: np.ndarray

    @classmethod
    def of(cls, run: Run, history: list[Level]) -> "Snapshot | None":
        """The snapshot of `run`; None if no point turns up by which to know its density again."""
        density, job = run.density, run.job
        sparing = is_costly(density) or not job.integrand.compiled or run.transport.copies > 1
        points = _points_of_all_strata(run.transport, _WITNESSES[sparing])
        evaluation = density.model.evaluate(points, density.cuts)
        rows = np.flatnonzero(evaluation.log_density > -np.inf)
        if not len(rows):
            return None
        return cls(
            transport=run.transport,
            report=run.transport.report,
            reference=job.reference,
            stream=job.stream,
            history=history,
            run_state={name: getattr(run, name) for name in _RUN_STATE},
            density_state={name: getattr(density, name) for name in _DENSITY_STATE},
            evaluations=density.budget.evaluations,
            compiled=density.model.compiled,
            failure=failure_text(density.failure),
            layout=job.integrand.layout,
            witness=Fingerprint(points[rows], density.cuts, evaluation.log_density[rows]),
            outputs=_summarised(job.integrand, job.reference, evaluation),
        )

    def restore(self, density: Density) -> None:
        """Put `density` in the state that it had."""
        vars(density).update(self.density_state)
        density.budget.evaluations = self.evaluations
        density.failure = DensityError(self.failure) if self.failure else None
        if (function := density.model.function) and density.model.compiled and not self.compiled:
            plain = UserFunction(function.function, function.vectorized)
            density.model = density.model.with_function(plain)

    def run_on(
        self,
        density: Density,
        f: Callable[[Any], Any] | None,
        transport: Transport,
        witnessed: Evaluation,
    ) -> Run | None:
        """The run, on a restored `density` that gave `witnessed`; None if `f` is another one."""
        integrand = Integrand.examine(density.target, f, some_rows(witnessed, slice(_PROBES)))
        if integrand.layout != self.layout:
            return None
        outputs = _summarised(integrand, self.reference, witnessed)
        if not np.allclose(outputs, self.outputs, rtol=1e-6, atol=1e-6, equal_nan=True):
            return None
        replicates = len(self.run_state["sums"].weight)
        transport = replace(transport, report=self.report)
        run = Run(density, integrand, transport, self.reference, self.stream, replicates)
        vars(run).update(self.run_state)
        return run


def _points_of_all_strata(transport: Transport, count: int) -> np.ndarray:
    """Equally many from each, since a light one may be where a rare output comes from."""
    each = max(count // len(transport.strata), 2)
    cubes = cube_points("random", transport.dim, 0, each, [(0,)] * len(transport.strata))
    points = np.vstack([transport.push(index, cube).points for index, cube in enumerate(cubes)])
    return transport.embedded(points)


def _summarised(integrand: Integrand, reference: Reference, evaluation: Evaluation) -> np.ndarray:
    """One number per point of positive density, which changes if any output does."""
    weights = np.random.default_rng(0).uniform(1, 2, integrand.layout.size) / reference.units
    blocks = integrand.row_blocks(evaluation.log_density > -np.inf)
    with np.errstate(all="ignore"):
        deviations = (integrand(evaluation, rows).outputs - reference.centre for rows in blocks)
        return np.concatenate([block @ weights for block in deviations])

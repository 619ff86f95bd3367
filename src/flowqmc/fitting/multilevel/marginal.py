"""The density of the globals alone, as a target that the fitting loop can take like any other."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import numpy as np

from flowqmc.budget import Budget, Interrupted, OutOfBudget
from flowqmc.estimation.locals import Gradients, seconds_per_pair
from flowqmc.execution import Runner
from flowqmc.maps.box import Box
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.targets.adapters.adapted import PRIOR_DRAWS
from flowqmc.targets.batches import some_rows
from flowqmc.targets.calls import Called, NativeFunction
from flowqmc.targets.density import Density
from flowqmc.targets.model import Evaluation, Model
from flowqmc.targets.parameters import Parameter, Space
from flowqmc.targets.support import Support

_SPREADS = 1.0, 2.0, 4.0, 8.0
_ROWS = 64  # of whole points, held at once
_SECONDS_TIMES_TOLERANCE = 0.2


@contextmanager
def marginal_of(density: Density, local_map: LocalMap, tolerance: float) -> Iterator[Density]:
    """Its budget counts values of the globals, and is charged to that of `density` at the end."""
    budget, unit = density.budget, local_map.gradients
    seconds = seconds_per_pair(density.model, local_map)
    own = Budget()
    own.started, own.deadline, own.interrupted = budget.started, budget.deadline, budget.interrupted
    own.max_evaluations = budget.evaluations_left / unit
    # The search and the audit take shares of what is granted. At full size they would take ten
    # times as long as a dear marginal's final run.
    fair = max(_SECONDS_TIMES_TOLERANCE / tolerance / seconds, 600 * (len(local_map.shared) + 8))
    own.granted = min(budget.granted / unit, fair)
    function = _Marginal(density.model, local_map, has_outputs=True)
    native = partial(NativeFunction, cost=seconds)
    size, sample = len(local_map.shared), partial(_smoothed, _starting_points(density, local_map))
    space = Space({"x": Parameter((size,), Box.unbounded(size), sample=sample)}, named=False)
    target = copy.copy(density.target)
    target.model = Model(
        Support(space), native(function, density_only=native(replace(function, has_outputs=False)))
    )
    try:
        yield own.insist(lambda: Density(target, own, density.runner), 5.0)
    finally:
        budget.evaluations += round(own.evaluations * unit)
        budget.interrupted = own.interrupted


@dataclass(frozen=True, eq=False)
class _Marginal:
    """An estimate from one pair of points, whose normals are fixed so that it is smooth.

    Its outputs are those of the first point of the pair.
    """

    model: Model
    local_map: LocalMap
    has_outputs: bool

    def __call__(self, shared: np.ndarray, deadline: float) -> Called:
        size = min(self.local_map.batch_size, max(math.ceil(len(shared) / 2), 8))
        tasks = [(shared[i : i + size], deadline) for i in range(0, len(shared), size)]
        is_threaded = self.model.compiled and len(tasks) > 1
        try:
            pieces = list(Runner().map(_evaluated, self, tasks, thread_safe=is_threaded))
        except (OutOfBudget, Interrupted) as stop:
            stop.calls = 0
            raise
        found = Evaluation.join(pieces)
        outputs = {"log_density": found.log_density}
        if self.has_outputs:
            outputs |= {"point": found.point, "derived": found.derived}
        # In its budget's unit, so a fraction; `marginal_of` turns the total back into gradients.
        return Called(outputs, cast(int, found.calls / self.local_map.gradients))


@np.errstate(all="ignore")
def _evaluated(marginal: _Marginal, task: tuple[np.ndarray, float]) -> Evaluation:
    (shared, deadline), local_map = task, marginal.local_map
    model = marginal.model if marginal.has_outputs else marginal.model.density_only
    z = np.tile(np.random.default_rng(0).normal(size=len(local_map.local)), (len(shared), 1))
    gradients = Gradients(marginal.model, deadline)
    points, log_factors = local_map.pairs(gradients, shared, z)
    both = model.evaluate(points.reshape(2 * len(shared), -1), np.empty(0), deadline)
    log_weights = both.log_density.reshape(2, -1) + log_factors
    log_mean = np.logaddexp(*np.where(log_weights < np.inf, log_weights, -np.inf)) - math.log(2)
    both = both if marginal.has_outputs else both._replace(point={}, derived={})
    first = some_rows(both, slice(len(shared)))
    return first._replace(log_density=log_mean, calls=gradients.calls + both.calls)


def _smoothed(points: np.ndarray, n: int, rng: np.random.Generator) -> np.ndarray:
    a, b, c = points[rng.integers(len(points), size=(3, n))]
    return a + rng.normal(0, 0.05, (n, 1)) * (b - c)


def _starting_points(density: Density, local_map: LocalMap) -> np.ndarray:
    """For the search: half as for any target, and half around the typical globals."""
    rng, shared, count = np.random.default_rng(0), local_map.shared, PRIOR_DRAWS // 2
    usual = [density.scatter(_ROWS, rng)[:, shared] for _ in range(count // _ROWS)]
    offsets = np.resize(_SPREADS, (count, 1)) * rng.normal(size=(count, len(shared)))
    return np.vstack([*usual, local_map.centre[shared] + local_map.spreads * offsets])

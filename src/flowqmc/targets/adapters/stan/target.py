"""A Stan program as a target, on the unconstrained values that Stan's own samplers use."""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from flowqmc.errors import DensityError
from flowqmc.maps.box import Box
from flowqmc.targets.adapters.adapted import Adapted, Batch, Variables
from flowqmc.targets.adapters.stan.loading import load
from flowqmc.targets.adapters.stan.program import Program, Values
from flowqmc.targets.calls import Called, NativeFunction
from flowqmc.targets.parameters import Parameter, Space

Columns = dict[str, np.ndarray]
"""For each variable, the position of each of its elements among Stan's flat values."""

_SECONDS_PER_PARAMETER = 1e-7


def adapt(model: Any, data: Any) -> Adapted:
    """One unbounded parameter for each of the program's own."""
    program, evidence, seconds = load(model, data)
    stan = program.model
    if not stan.param_unc_num():
        raise ValueError("the Stan program has no parameters")
    parameters, outputs = _columns(stan.param_names()), stan.param_names(include_tp=True)
    transformed = {name: own for name, own in _columns(outputs).items() if name not in parameters}
    space = _space(stan, parameters)
    seconds += _SECONDS_PER_PARAMETER * space.dim

    def native(evaluate: Callable[..., Values], label: Callable[..., Any], **more: Any) -> Any:
        return NativeFunction(_Batched(program, evaluate, label), cost=seconds, **more)

    function = native(
        Program.constrained,
        partial(_as_outputs, parameters, transformed),
        density_only=native(Program.density, lambda rows: {}),
    )
    shapes = {name: own.shape for name, own in parameters.items()}
    variables = Variables(shapes, partial(_to_space, program, space, parameters))
    gradient = native(Program.gradient, lambda rows: {"slopes": rows})
    return Adapted(space, function, variables, gradient, evidence)


@dataclass(frozen=True)
class _Batched:
    """One of the program's functions, from a batch of the space to labelled outputs."""

    program: Program
    evaluate: Callable[[Program, np.ndarray, float], Values]
    label: Callable[[np.ndarray], dict[str, Any]]

    def __call__(self, batch: Batch, deadline: float) -> Called:
        u = np.hstack(list(batch.values()))
        log_density, rows = self.evaluate(self.program, u, deadline)
        reason = self.program.rejection(u[0]) if np.isnan(log_density).all() else None
        failure = DensityError(f"Stan rejects the points tried: {reason}") if reason else None
        return Called({"log_density": log_density} | self.label(rows), len(u), failure)


def _space(stan: Any, parameters: Columns) -> Space:
    """Stan does not say which parameters have constraints, so we see which values it changes."""
    u, own = np.linspace(0.1, 0.2, stan.param_unc_num()), {}
    x = np.full(stan.param_num(), math.nan)
    with suppress(RuntimeError):  # stanli checks the transformed parameters too
        x = stan.param_constrain(u)
    for name, columns in _columns(stan.param_unc_names()).items():
        is_free = name in parameters and set(x[parameters[name]].flat) == set(u[columns].flat)
        box = Box.unbounded(columns.size)
        own[name] = Parameter((columns.size,), box, is_unconstrained_form=not is_free)
    return Space(own)


def _columns(names: list[str]) -> Columns:
    """From names such as theta.2.1, whose indices count from 1 and may come in any order."""
    found: dict[str, dict[tuple[int, ...], int]] = defaultdict(dict)
    for position, name in enumerate(names):
        parts = name.split(".")
        index = tuple(int(part) - 1 for part in parts if part.isdigit())
        found[".".join(part for part in parts if not part.isdigit())][index] = position
    return {
        name: np.reshape([own[index] for index in sorted(own)], [i + 1 for i in max(own)])
        for name, own in found.items()
    }


def _as_outputs(parameters: Columns, transformed: Columns, rows: np.ndarray) -> dict[str, Any]:
    point, derived = ({n: rows[:, own] for n, own in c.items()} for c in (parameters, transformed))
    return {"point": point, "derived": derived}


def _to_space(program: Program, space: Space, parameters: Columns, draws: Batch) -> Batch:
    """NaN for a draw that is outside the support."""
    count = len(next(iter(draws.values())))
    flat, u = np.empty((count, program.model.param_num())), np.empty((count, space.dim))
    for name, own in parameters.items():
        flat[:, own] = draws[name]
    for row, values in zip(u, flat, strict=True):
        try:
            program.model.param_unconstrain(values, out=row)
        except RuntimeError:
            row[:] = math.nan
    return space.split(u)

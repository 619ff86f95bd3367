"""Checking and converting the arguments that `integrate` and `fit_transport` share."""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.budget import Budget
from flowqmc.checks import check_count
from flowqmc.errors import BudgetError
from flowqmc.fitting.method import Method
from flowqmc.fitting.problem import Samples
from flowqmc.fitting.search import SEARCH_FACTORS, Search
from flowqmc.targets.samples import read_samples
from flowqmc.targets.target import Target

_FEWEST_EVALUATIONS = 256
_DRAWS_FROM_A_FLOW = 8192


def check_problem(target: Target, method: Method | None, search: Search, seed: int) -> None:
    """Raise unless each is of the right kind."""
    if not isinstance(target, Target):
        raise TypeError(
            "target must be a Target, such as Target(log_density, dim=2); "
            f"got {type(target).__name__}"
        )
    if not isinstance(method, Method | None):
        raise TypeError(f"method must be a Method, got {method!r}")
    if isinstance(search, float) and search.is_integer():
        search = int(search)
    if not isinstance(search, str):
        check_count("search", search, _FEWEST_EVALUATIONS)
    elif search not in SEARCH_FACTORS:
        names = ", ".join(map(repr, SEARCH_FACTORS))
        raise ValueError(f"search must be {names} or a number of evaluations; got {search!r}")
    check_count("seed", seed, 0)


def budget_of(max_evaluations: int | None, max_seconds: float | None) -> Budget:
    """The budget of a call, if its limits allow anything to be done."""
    if max_evaluations is not None and not (
        isinstance(max_evaluations, Real) and max_evaluations >= _FEWEST_EVALUATIONS
    ):
        raise BudgetError(
            f"max_evaluations must be at least {_FEWEST_EVALUATIONS}, got {max_evaluations!r}"
        )
    if max_seconds is not None and not (isinstance(max_seconds, Real) and float(max_seconds) > 0):
        raise BudgetError(f"max_seconds must be a positive number, got {max_seconds!r}")
    return Budget(max_evaluations, max_seconds)


def known_draws(target: Target, samples: Any, weights: ArrayLike | None) -> Samples | None:
    """The user's draws as points of R^dim, if there are any."""
    if samples is None and weights is not None:
        raise ValueError("weights= needs samples=")
    return None if samples is None else read_samples(target, samples, weights)


def draws_of_flow(target: Target, flow: Any, samples: Any, seed: int) -> np.ndarray:
    """Draws that carry what a `Flow` has learned into the fit."""
    if not (hasattr(flow, "bounds") and hasattr(flow, "sample")):
        raise TypeError(f"transport must be a Transport or a Flow, got {type(flow).__name__}")
    if samples is not None:
        raise ValueError("give either samples= or a Flow to start from, not both")
    wanted, bounds = target.model.space.bounds, np.asarray(flow.bounds)
    if bounds.shape != wanted.shape:
        raise ValueError(
            f"the flow has {len(bounds)} coordinates, but the target has {len(wanted)}"
        )
    if (narrower := (bounds[:, 0] > wanted[:, 0]) | (bounds[:, 1] < wanted[:, 1])).any():
        i = int(np.argmax(narrower))
        raise ValueError(
            f"the flow's support is narrower than the target's: coordinate {i} has bounds "
            f"{bounds[i]}, against {wanted[i]}"
        )
    draws = np.asarray(flow.sample(_DRAWS_FROM_A_FLOW, seed=seed))
    return draws[np.all((wanted[:, 0] <= draws) & (draws <= wanted[:, 1]), axis=1)]

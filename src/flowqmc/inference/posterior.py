"""Flow-matching posterior estimation: a conditional flow fitted to simulations."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.density.conditional import ConditionalFlow
from flowqmc.density.fitting import fit_density
from flowqmc.density.method import DensityMethod
from flowqmc.inference.simulation import prior_space


def fit_posterior(
    theta: ArrayLike,
    x: ArrayLike,
    *,
    bounds: ArrayLike | None = None,
    prior: Any = None,
    embedding: Any = None,
    method: DensityMethod | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> ConditionalFlow:
    """Learn p(θ | x) for every x at once, from parameters drawn from the prior and their data.

    `posterior.given(x_observed)` is then the posterior of one observation. Simulations that are
    not finite are dropped with a warning, which conditions the posterior on a run succeeding.

    Args:
        theta: the parameters, shaped (n, dim).
        x: the simulated data, shaped (n, ...).
        bounds: the prior's support, a (lower, upper) pair per parameter. Draws never leave it.
        prior: the prior as `simulate` takes it, from which the bounds are read instead.

    The other arguments are those of `fit_density`.
    """
    if prior is not None:
        if bounds is not None:
            raise ValueError("give bounds= or prior=, not both")
        bounds = _bounds_of(prior)
    return fit_density(
        theta,
        context=x,
        bounds=bounds,
        embedding=embedding,
        method=method,
        seed=seed,
        progress=progress,
    )


def _bounds_of(prior: Any) -> np.ndarray:
    space = prior_space(prior)
    for name, parameter in space.parameters.items():
        if parameter.transform is not None:
            raise ValueError(
                f"the support of {name!r} is not a box, so a flow cannot be kept inside it; "
                "simulate in unconstrained parameters and transform them in the simulator"
            )
    return space.bounds

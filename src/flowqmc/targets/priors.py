"""Reading NumPyro and SciPy distributions as parameters."""

import copy
from collections.abc import Mapping
from numbers import Real
from typing import Any

import jax
import numpy as np

from flowqmc.maps.box import Box
from flowqmc.targets.numpyro_sampler import NumPyroSampler
from flowqmc.targets.parameters import Parameter, Space


def space_of(priors: Mapping[str, Any]) -> Space:
    """The space of a dict of priors; a number or an array in it is a fixed parameter."""
    if not priors:
        raise ValueError("the dict of priors is empty")
    return Space({name: _parameter(name, prior) for name, prior in priors.items()})


def sample_prior(space: Space, n: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """`n` independent draws of every parameter."""
    draws = {}
    for name, parameter in space.parameters.items():
        if parameter.sample is None:
            raise ValueError(f"the prior of {name!r} is improper or has no sampler")
        draws[name] = parameter.draw(n, rng)
    return draws


def supported_on(name: str, support: Any, shape: tuple[int, ...], **prior: Any) -> Parameter:
    """A parameter that satisfies a NumPyro constraint."""
    from numpyro.distributions import biject_to, constraints

    if support.is_discrete:
        raise discrete_error(name)
    element = support
    while isinstance(element, constraints.independent):
        element = element.base_constraint
    lower, upper = getattr(element, "lower_bound", -np.inf), getattr(element, "upper_bound", np.inf)
    box = _box(lower, upper, shape)
    if element.event_dim == 0:
        return Parameter(shape, box, circular=element is constraints.circular, **prior)
    if element is constraints.simplex:
        from flowqmc.targets.simplex import StickBreaking

        return Parameter(shape, _box(0, 1, shape), StickBreaking(), **prior)
    if element is constraints.positive_ordered_vector:
        box = _box(0, np.inf, shape)
    return Parameter(shape, box, biject_to(support), **prior)


def _parameter(name: str, prior: Any) -> Parameter:
    if isinstance(prior, Real | np.ndarray | jax.Array):
        value = np.array(prior, dtype=float)
        if not np.isfinite(value).all():
            raise ValueError(f"parameter {name!r} must be fixed at a finite value, got {prior!r}")
        return Parameter(
            value.shape,
            _box(value, value, value.shape),
            sample=lambda n, rng: np.broadcast_to(value, (n, *value.shape)),
        )
    if isinstance(prior, type) or getattr(prior, "numargs", 0):
        raise TypeError(f"the prior of {name!r} is a family; call it with its arguments")
    if hasattr(prior, "log_prob") and hasattr(prior, "event_shape"):
        return _from_numpyro(name, prior)
    if hasattr(prior, "logpdf") or hasattr(prior, "logpmf"):
        return _from_scipy(name, prior)
    raise TypeError(
        f"the prior of {name!r} must be a NumPyro or SciPy distribution, or a number to hold it "
        f"fixed; got {type(prior).__name__}"
    )


def _from_numpyro(name: str, prior: Any) -> Parameter:
    from numpyro.distributions import Distribution, ImproperUniform

    # A copy, since it is widened in place.
    core = prior = _in_float64(copy.deepcopy(prior))
    while hasattr(core, "base_dist"):
        core = core.base_dist
    has_sampler = type(core).sample not in (Distribution.sample, ImproperUniform.sample)
    sample = NumPyroSampler(prior) if has_sampler else None
    with jax.enable_x64(True):
        support = prior.support
    return supported_on(name, support, prior.shape(), log_prior=prior.log_prob, sample=sample)


def _in_float64(prior: Any) -> Any:
    """Widen a distribution's arrays in place, or its constants would be computed in float32."""
    from numpyro.distributions import Distribution

    for name, value in list(vars(prior).items()):
        if isinstance(value, Distribution):
            _in_float64(value)
        elif isinstance(value, jax.Array | np.ndarray) and value.dtype.kind in "fi":
            with jax.enable_x64(True):
                vars(prior)[name] = jax.device_put(np.asarray(value, float))
    return prior


def _from_scipy(name: str, prior: Any) -> Parameter:
    kind = " ".join(cls.__name__ for cls in type(prior).__mro__)
    if not hasattr(prior, "logpdf") or "Discrete" in kind:
        raise discrete_error(name)
    if "dirichlet_frozen" in kind:
        from numpyro.distributions import constraints

        return supported_on(
            name,
            constraints.simplex,
            np.shape(prior.alpha),
            host_log_prior=lambda x: prior.logpdf(np.maximum(x, np.finfo(float).tiny).T),
            sample=lambda n, rng: prior.rvs(n, random_state=rng),
            joint=True,
        )
    if "multivariate_normal_frozen" in kind or "multivariate_t_frozen" in kind:
        return Parameter(
            (prior.dim,),
            Box.unbounded(prior.dim),
            host_log_prior=prior.logpdf,
            sample=lambda n, rng: prior.rvs(n, random_state=rng),
            joint=True,
        )
    if not hasattr(prior, "support"):
        raise TypeError(f"the SciPy prior of {name!r} is of a kind whose support is unknown")

    lower, upper = prior.support()
    circular = getattr(getattr(prior, "dist", None), "name", "") == "vonmises"
    if circular:  # SciPy reports the whole line
        lower, upper = prior.mean() - np.pi, prior.mean() + np.pi
    if np.isnan(lower).any():
        raise ValueError(f"the prior of {name!r} has invalid arguments")
    shape = np.shape(lower)

    def sample(n: int, rng: np.random.Generator) -> np.ndarray:
        if not hasattr(prior, "rvs"):
            return prior.sample(n, rng=rng)
        draws = prior.rvs((n, *shape), random_state=rng)
        return lower + (draws - lower) % (2 * np.pi) if circular else draws

    box = _box(lower, upper, shape)
    return Parameter(shape, box, host_log_prior=prior.logpdf, sample=sample, circular=circular)


def _box(lower: Any, upper: Any, shape: tuple[int, ...]) -> Box:
    sides = (np.broadcast_to(np.asarray(side, float), shape).flatten() for side in (lower, upper))
    return Box(*sides)


def discrete_error(name: str) -> ValueError:
    return ValueError(
        f"parameter {name!r} is discrete; flowqmc integrates over continuous parameters only, "
        "so sum it out of the likelihood"
    )

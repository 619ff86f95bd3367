"""A NumPyro model as a target."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from numpyro import handlers
from numpyro.distributions import biject_to, constraints
from numpyro.infer import init_to_sample
from numpyro.infer.util import log_density

from flowqmc.execution.compiling import jit
from flowqmc.execution.precision import float64
from flowqmc.targets.adapters.adapted import PRIOR_DRAWS, Adapted, Batch, Variables, resampler
from flowqmc.targets.calls import UserFunction
from flowqmc.targets.parameters import Parameter, Space
from flowqmc.targets.priors import supported_on

Sites = dict[str, dict[str, Any]]


def adapt(model: Callable[[], Any]) -> Adapted:
    """One parameter for each latent site of a model that takes no arguments."""
    with float64():
        parameters, shapes, dependent = _survey(model)
        if not parameters:
            raise ValueError("the model has no latent sample sites")
        joint = _Joint(model, tuple(parameters), dependent)
        draws = jit(joint.prior_draws, rarely_run=True)(0)
    for name, parameter in parameters.items():
        parameters[name] = replace(parameter, sample=resampler(np.asarray(draws[name])))
    variables = Variables(shapes, joint.to_space) if joint.dependent else None
    return Adapted(Space(parameters), UserFunction(joint, written_in_jax=True), variables)


@dataclass(frozen=True)
class _Joint:
    """The joint density of the model, with every constant.

    The space cannot know a support that depends on other sites, such as that of Uniform(0, a). It
    holds these `dependent` sites unconstrained, and they are constrained as the model runs.
    """

    model: Callable[[], Any]
    names: tuple[str, ...]
    dependent: frozenset[str]

    def __call__(self, point: dict[str, Any]) -> dict[str, Any]:
        log_jacobians = []

        def value_of(site: dict[str, Any]) -> Any:
            if not _is_latent(site):
                return None
            given = point[site["name"]]
            if site["name"] not in self.dependent:
                return given
            transform = biject_to(site["fn"].support)
            value = transform(given)
            log_jacobians.append(transform.log_abs_det_jacobian(given, value).sum())
            return value

        model = handlers.substitute(handlers.seed(self.model, 0), substitute_fn=value_of)
        log_joint, sites = log_density(model, (), {}, {})
        derived = [name for name, site in sites.items() if site["type"] == "deterministic"]
        # JAX would sort the keys of a plain dict.
        return {
            "log_density": log_joint + sum(log_jacobians),
            "point": OrderedDict((name, sites[name]["value"]) for name in self.names),
            "derived": OrderedDict((name, sites[name]["value"]) for name in derived),
        }

    def prior_draws(self, seed: int) -> dict[str, Any]:
        keys = jax.random.split(jax.random.key(seed), PRIOR_DRAWS)
        return jax.vmap(lambda key: self._in_space(_prior_trace(self.model, key)))(keys)

    def to_space(self, draws: Batch) -> Batch:
        with float64():
            convert = jax.vmap(lambda values: self._in_space(_trace_at(self.model, values)))
            return jax.device_get(jax.jit(convert)(dict(draws)))

    def _in_space(self, sites: Sites) -> dict[str, Any]:
        values = {name: sites[name]["value"] for name in self.names}
        for name in self.dependent:
            values[name] = biject_to(sites[name]["fn"].support).inv(values[name])
        return values


def _survey(
    model: Callable[[], Any],
) -> tuple[dict[str, Parameter], dict[str, tuple[int, ...]], frozenset[str]]:
    """The latent sites as parameters, their shapes, and those whose support depends on others.

    Nothing that depends on a latent value is run, and just such arrays become tracers.
    """
    parameters, shapes, dependent = {}, {}, set()

    def look(seed: jax.Array) -> None:
        with jax.ensure_compile_time_eval():
            for name, site in _latent(_prior_trace(model, jax.random.key(seed))).items():
                support, shapes[name] = site["fn"].support, np.shape(site["value"])
                if any(isinstance(x, Tracer) for x in jax.tree.leaves(support)):
                    dependent.add(name)
                parameters[name] = _parameter(name, support, shapes[name], name in dependent)

    jax.eval_shape(look, 0)
    return parameters, shapes, frozenset(dependent)


def _parameter(name: str, support: Any, shape: tuple[int, ...], is_dependent: bool) -> Parameter:
    try:
        if is_dependent and not support.is_discrete:
            return supported_on(name, constraints.real, biject_to(support).inverse_shape(shape))
        return supported_on(name, support, shape)
    except NotImplementedError:
        raise ValueError(
            f"site {name!r} has the support {support}, which NumPyro cannot map to real "
            "coordinates; reparameterise it"
        ) from None


def _prior_trace(model: Callable[[], Any], key: jax.Array) -> Sites:
    """The sites at a draw of the prior; an improper site gets a value near the origin."""
    model = handlers.substitute(handlers.seed(model, key), substitute_fn=init_to_sample)
    sites = handlers.trace(model).get_trace()
    for name, site in sites.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(f"plate {name!r} subsamples, which makes the density random")
    return sites


def _trace_at(model: Callable[[], Any], values: dict[str, Any]) -> Sites:
    return handlers.trace(handlers.substitute(handlers.seed(model, 0), values)).get_trace()


def _latent(sites: Sites) -> Sites:
    return {name: site for name, site in sites.items() if _is_latent(site)}


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]

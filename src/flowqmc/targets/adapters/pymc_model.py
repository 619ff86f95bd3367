"""A PyMC model as a target, on the unconstrained values that PyMC's own samplers use."""

import math
import os
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import pymc
from pymc.logprob.transforms import CircularTransform
from pymc.logprob.utils import local_check_parameter_to_ninf_switch
from pytensor.graph.replace import clone_replace
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.rewriting.utils import rewrite_graph

from flowqmc.execution.precision import float64
from flowqmc.maps.box import Box
from flowqmc.targets.adapters.adapted import PRIOR_DRAWS, Adapted, Batch, Variables, resampler
from flowqmc.targets.calls import UserFunction
from flowqmc.targets.parameters import Parameter, Space
from flowqmc.targets.priors import discrete_error

# For graphs that run only a few thousand times, compiling would take longer than it saves.
_INTERPRETED = "FAST_COMPILE"


def adapt(model: Any) -> Adapted:
    """One parameter for each free variable."""
    if not isinstance(model, pymc.Model):
        raise TypeError(f"expected a pymc.Model, got {type(model).__name__}")
    free = model.free_RVs
    if not free:
        raise ValueError("the model has no free variables")
    for value in model.discrete_value_vars:
        raise discrete_error(model.values_to_rvs[value].name)

    shapes, values = model.eval_rv_shapes(), [model.rvs_to_values[rv] for rv in free]
    unconstrained = [_unconstrained(model, rv) for rv in free]
    parameters = {
        rv.name: _parameter(model.rvs_to_transforms[rv], shapes[value.name], draws)
        for rv, value, draws in zip(free, values, _prior_draws(unconstrained), strict=True)
    }
    # Invalid parameters then give -inf, as they do in PyMC's samplers.
    to_zero = in2out(local_check_parameter_to_ninf_switch)
    log_density = rewrite_graph(clone_replace(model.logp()), (), to_zero)
    outputs = [log_density, *model.replace_rvs_by_values([*free, *model.deterministics])]
    names, derived = tuple(parameters), tuple(v.name for v in model.deterministics)
    variables = Variables(
        {name: tuple(map(int, shapes[name])) for name in names},
        lambda draws: _to_space(free, unconstrained, draws),
    )
    joint = _Joint(_compiled(values, outputs), names, derived)
    return Adapted(Space(parameters), UserFunction(joint, written_in_jax=True), variables)


@dataclass(frozen=True)
class _Joint:
    """Labels the outputs of a graph: the log density, the free variables, the deterministics."""

    graph: Callable[..., Sequence[Any]]
    names: tuple[str, ...]
    derived: tuple[str, ...]

    def __call__(self, point: dict[str, Any]) -> dict[str, Any]:
        log_density, *values = self.graph(*(point[name] for name in self.names))
        # JAX would sort the keys of a plain dict.
        return {
            "log_density": log_density,
            "point": OrderedDict(zip(self.names, values, strict=False)),
            "derived": OrderedDict(zip(self.derived, values[len(self.names) :], strict=True)),
        }


def _parameter(transform: Any, shape: Sequence[int], draws: np.ndarray | None) -> Parameter:
    shape = tuple(map(int, shape))
    # PyMC lets an angle range over the whole line, where its density has no finite integral.
    circular = isinstance(transform, CircularTransform)
    edge = np.full(math.prod(shape), np.pi if circular else np.inf)
    sample = None if draws is None else resampler(draws)
    box, is_transformed = Box(-edge, edge), transform is not None and not circular
    return Parameter(
        shape, box, sample=sample, circular=circular, is_unconstrained_form=is_transformed
    )


def _unconstrained(model: Any, rv: Any) -> Any:
    transform = model.rvs_to_transforms[rv]
    return rv if transform is None else transform.forward(rv, *rv.owner.inputs)


def _prior_draws(unconstrained: list[Any]) -> Sequence[np.ndarray | None]:
    try:
        with np.errstate(all="ignore"):
            return list(pymc.draw(unconstrained, PRIOR_DRAWS, random_seed=0, mode=_INTERPRETED))
    except NotImplementedError:  # a flat prior, or one that is given by its density alone
        return [None] * len(unconstrained)


def _to_space(free: list[Any], unconstrained: list[Any], draws: Batch) -> Batch:
    inputs = [rv.type() for rv in free]
    outputs = clone_replace(unconstrained, dict(zip(free, inputs, strict=True)))
    convert = pymc.compile(inputs, outputs, mode=_INTERPRETED, allow_input_downcast=True)
    with np.errstate(all="ignore"):
        rows = [convert(*row) for row in zip(*(draws[rv.name] for rv in free), strict=True)]
    columns = zip(*rows, strict=True)
    return {rv.name: np.array(column) for rv, column in zip(free, columns, strict=True)}


def _compiled(inputs: list[Any], outputs: list[Any]) -> Callable[..., Sequence[Any]]:
    """The graph in JAX; or if one of its operations is a black box, as PyTensor compiles it."""
    with _keeping_jax_settings():
        from pymc.sampling.jax import get_jaxified_graph

    try:
        with float64():
            return get_jaxified_graph(inputs, outputs)
    except NotImplementedError:
        return pymc.compile(inputs, outputs, allow_input_downcast=True)


@contextmanager
def _keeping_jax_settings() -> Iterator[None]:
    """Undo what importing PyMC's JAX module does: it turns on x64 and asks for 100 CPU devices."""
    x64, flags = jax.enable_x64.get_global(), os.environ.get("XLA_FLAGS")
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", x64)
        os.environ.pop("XLA_FLAGS", None)
        if flags is not None:
            os.environ["XLA_FLAGS"] = flags

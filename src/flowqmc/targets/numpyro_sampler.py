"""Drawing from a NumPyro prior with as little compiling as possible."""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial
from typing import Any

import jax
import numpy as np

from flowqmc.execution.compiling import jit
from flowqmc.execution.precision import float64
from flowqmc.targets.parameters import PRIOR_CHUNK

_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "Normal": lambda rng, size, loc, scale: rng.normal(loc, scale, size),
    "LogNormal": lambda rng, size, loc, scale: rng.lognormal(loc, scale, size),
    "HalfNormal": lambda rng, size, scale: np.abs(rng.normal(0, scale, size)),
    "Cauchy": lambda rng, size, loc, scale: loc + scale * rng.standard_cauchy(size),
    "HalfCauchy": lambda rng, size, scale: scale * np.abs(rng.standard_cauchy(size)),
    "StudentT": lambda rng, size, df, loc, scale: loc + scale * rng.standard_t(df, size),
    "Uniform": lambda rng, size, low, high: rng.uniform(low, high, size),
    "Exponential": lambda rng, size, rate: rng.exponential(1 / rate, size),
    "Gamma": lambda rng, size, concentration, rate: rng.gamma(concentration, 1 / rate, size),
}


class NumPyroSampler:
    """By NumPy for the common families; else in blocks, as each new size would be compiled anew."""

    def __init__(self, prior: Any) -> None:
        self._prior = prior

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._prior,)

    def __call__(self, n: int, rng: np.random.Generator) -> np.ndarray:
        from numpyro import distributions

        core, size = self._prior, (n, *self._prior.shape())
        while type(core) in (distributions.ExpandedDistribution, distributions.Independent):
            core = core.base_dist
        family = type(core).__name__
        if family in _IN_NUMPY and type(core) is getattr(distributions, family):
            arguments = {name: np.asarray(getattr(core, name)) for name in core.arg_constraints}
            return _IN_NUMPY[family](rng, size, **arguments)
        seeds = rng.integers(2**63, size=-(-n // PRIOR_CHUNK))
        with float64():
            return np.concatenate([self._block(seed) for seed in seeds])[:n]

    @cached_property
    def _block(self) -> Callable[[int], jax.Array]:
        # NumPyro's own classes are whole as pytrees, so each family needs just one program.
        if all(type(part).__module__.startswith("numpyro.") for part in _parts(self._prior)):
            return partial(_shared_block(), self._prior)
        return jit(partial(_block, self._prior), rarely_run=True)


def _block(prior: Any, seed: int) -> jax.Array:
    return prior.sample(jax.random.key(seed), (PRIOR_CHUNK,))


@cache
def _shared_block() -> Callable[[Any, int], jax.Array]:
    return jit(_block, rarely_run=True)


def _parts(prior: Any) -> Iterator[Any]:
    """A distribution, and the distributions and transforms that it is built from."""
    from numpyro.distributions import Distribution
    from numpyro.distributions.transforms import Transform

    yield prior
    for value in vars(prior).values():
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Distribution | Transform):
                yield from _parts(item)

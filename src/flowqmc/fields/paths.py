"""Gaussian probability paths x_t = α(t) x + σ(t) z, from noise z at t = 0 to data x at t = 1."""

import abc
import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

PathName = Literal["straight", "variance_preserving", "diffusion"]


class Path(abc.ABC):
    """A schedule that blends noise into data. Subclasses are frozen dataclasses."""

    @abc.abstractmethod
    def scales(self, t: Array) -> tuple[Array, Array]:
        """α(t) and σ(t): the factors on the data and on the noise."""

    def scales_and_rates(self, t: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        """(α, σ) and their time derivatives."""
        return jax.jvp(self.scales, (t,), (jnp.ones_like(t),))

    def interpolate(self, t: Array, z: Array, x: Array) -> tuple[Array, Array]:
        """The point x_t between noise `z` and data `x`, and its velocity."""
        (alpha, sigma), (d_alpha, d_sigma) = self.scales_and_rates(t)
        return alpha * x + sigma * z, d_alpha * x + d_sigma * z


@dataclasses.dataclass(frozen=True)
class StraightPath(Path):
    """The optimal-transport path, which ends at the data blurred by `sigma_min`."""

    sigma_min: float = 1e-4

    def __post_init__(self) -> None:
        if not 0 <= self.sigma_min < 1:
            raise ValueError(f"sigma_min must lie in [0, 1), got {self.sigma_min}")

    def scales(self, t: Array) -> tuple[Array, Array]:
        return t, 1 - (1 - self.sigma_min) * t


@dataclasses.dataclass(frozen=True)
class VariancePreservingPath(Path):
    """A quarter turn from noise to data. Its field is zero when both are standard normal."""

    def scales(self, t: Array) -> tuple[Array, Array]:
        return jnp.sin(jnp.pi / 2 * t), jnp.cos(jnp.pi / 2 * t)


@dataclasses.dataclass(frozen=True)
class DiffusionPath(Path):
    """The variance-preserving diffusion with a linear noise rate β(s), run backwards.

    α = exp(-½ ∫₀ˢ β) and σ = √(1 - α²). The diffusion time s falls from 1 to `s_min`, not to 0,
    where σ has an infinite slope.
    """

    beta_min: float = 0.1
    beta_max: float = 20.0
    s_min: float = 1e-3

    def __post_init__(self) -> None:
        if not 0 < self.beta_min <= self.beta_max:
            raise ValueError(
                f"need 0 < beta_min <= beta_max, got {self.beta_min} and {self.beta_max}"
            )
        if not 0 < self.s_min < 1:
            raise ValueError(f"s_min must lie in (0, 1), got {self.s_min}")

    def scales(self, t: Array) -> tuple[Array, Array]:
        s = self.s_min + (1 - self.s_min) * (1 - t)
        integral = s * (self.beta_min + (self.beta_max - self.beta_min) * s / 2)
        return jnp.exp(-integral / 2), jnp.sqrt(-jnp.expm1(-integral))


_NAMED_PATHS: dict[str, Path] = {
    "straight": StraightPath(),
    "variance_preserving": VariancePreservingPath(),
    "diffusion": DiffusionPath(),
}


def as_path(path: PathName | Path) -> Path:
    """The path itself, or the path of that name with its default settings."""
    if isinstance(path, Path):
        return path
    if path not in _NAMED_PATHS:
        raise ValueError(f"path must be a Path or one of {list(_NAMED_PATHS)}, got {path!r}")
    return _NAMED_PATHS[path]


def power_law_times(u: Array, power: float | Array) -> Array:
    """Turn uniform `u` into times with density (1 + power) t^power on [0, 1]."""
    return u ** (1 / (1 + power))

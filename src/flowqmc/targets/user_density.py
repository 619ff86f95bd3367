"""The user's log density and gradient, with their outputs in the dict that `Model` expects."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from flowqmc.targets.parameters import Space

Gradient = Callable[[Any], Any] | bool | None
"""A function of a point; True if the log density returns the gradient too; or else nothing."""


@dataclass(frozen=True)
class UserDensity:
    """Gives the `log_density`, any `derived` quantities, and the `point` if it is `from_cube`."""

    function: Callable[[Any], Any]
    derived: bool
    gradient: Gradient = None
    from_cube: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"the log density must be a function, got {self.function!r}")
        if not (
            self.gradient is None or isinstance(self.gradient, bool) or callable(self.gradient)
        ):
            raise TypeError(f"gradient must be a function or True, got {self.gradient!r}")

    def __call__(self, point: Any) -> dict[str, Any]:
        outputs = {}
        if self.from_cube is not None:
            point = self.from_cube(point)
            if isinstance(point, list | tuple):
                point = np.array(point)
            outputs["point"] = point.copy()
        outputs["log_density"], *others = self.parts(point)
        if self.derived:
            outputs["derived"] = dict(others[-1])
        return outputs

    def parts(self, point: Any) -> tuple[Any, ...]:
        """The log density, followed by any gradient and any dict that are returned with it."""
        returned, count = self.function(point), 1 + (self.gradient is True) + bool(self.derived)
        parts = returned if isinstance(returned, tuple) and len(returned) > 1 else (returned,)
        if count == 1 and len(parts) > 2:  # a vectorized function's values
            parts = (returned,)
        lacks_dict = self.derived and not isinstance(parts[-1], Mapping)
        if len(parts) != count or lacks_dict or parts[0] is None:
            raise TypeError(f"the log density must return {self._expected}; got {returned!r}")
        return (np.array(parts[0]), *parts[1:]) if isinstance(parts[0], list) else parts

    @property
    def _expected(self) -> str:
        if self.gradient is True:
            return "(log density, gradient, dict)" if self.derived else "(log density, gradient)"
        if self.derived:
            return "(log density, dict)"
        return "a number, unless derived=True or gradient=True"


@dataclass(frozen=True)
class UserGradient:
    """Gives the `log_density`, and its `slopes` by every element of a point of `space`."""

    density: UserDensity
    space: Space
    vectorized: bool

    def __call__(self, point: Any) -> dict[str, Any]:
        function = self.density.gradient
        # The log density may overwrite its argument.
        value, *others = self.density.parts(_copy(point) if callable(function) else point)
        rows = (len(self.space.arrays(point)[0]),) if self.vectorized else ()
        # Where the density is zero, there need be no gradient.
        if not _has_mass(value):
            slopes = np.full((*rows, len(self.space.bounds)), np.nan)
        else:
            slopes = self._flat(function(point) if callable(function) else others[0], rows)
        return {"log_density": value, "slopes": slopes}

    def _flat(self, gradient: Any, rows: tuple[int, ...]) -> np.ndarray:
        parameters = self.space.parameters
        if not self.space.named:
            return _shaped(gradient, rows + parameters["x"].shape, "the gradient")
        free = {name for name, parameter in parameters.items() if parameter.dim}
        if not (isinstance(gradient, Mapping) and free <= gradient.keys() <= parameters.keys()):
            given = list(gradient) if isinstance(gradient, Mapping) else type(gradient).__name__
            raise TypeError(
                f"the gradient must be a dict with the keys {sorted(free)}; got {given}"
            )
        blocks = [
            _shaped(gradient[name], rows + parameter.shape, f"the gradient of {name!r}")
            if name in free
            else np.zeros(rows + parameter.shape)
            for name, parameter in parameters.items()
        ]
        return np.concatenate([block.reshape(*rows, -1) for block in blocks], axis=-1)


def _shaped(gradient: Any, shape: tuple[int, ...], what: str) -> np.ndarray:
    """Mistakes are TypeErrors, because a ValueError would pass for a numerical failure."""
    try:
        array = np.asarray(gradient)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{what} must be an array of real numbers; got {gradient!r}")
    if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
        raise TypeError(f"{what} must have its argument's shape, {shape}; got {array.shape}")
    return array.astype(float, copy=False).reshape(shape)


def _has_mass(log_density: Any) -> bool:
    if isinstance(log_density, float):
        return log_density > -np.inf
    return bool(np.any(np.asarray(log_density) > -np.inf))


def _copy(point: Any) -> Any:
    return {k: v.copy() for k, v in point.items()} if isinstance(point, dict) else point.copy()

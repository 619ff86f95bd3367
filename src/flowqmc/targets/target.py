"""The public description of a distribution to integrate over."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from flowqmc.errors import needing_extra
from flowqmc.maps.box import Box
from flowqmc.targets.adapters.adapted import Adapted, Evidence, Variables
from flowqmc.targets.calls import UserFunction
from flowqmc.targets.model import Model
from flowqmc.targets.parameters import Space
from flowqmc.targets.priors import space_of
from flowqmc.targets.support import Support
from flowqmc.targets.user_density import Gradient, UserDensity, UserGradient

MAX_DIMENSION = 20_000
MAX_JOINT_DIMENSION = 256
"""Beyond this a model must have gradients, so that most of it can be mapped as locals."""

_Calls = tuple[UserFunction | None, UserFunction | None]  # for values, and for gradients


class Target:
    """A density, known up to a constant, on R^dim or on a box.

    The function may be written in JAX, NumPy or anything else. It is compiled and differentiated
    if JAX can trace it, and simply called otherwise.

    Args:
        log_density: maps an array of shape (dim,) to a number; -inf where the density is zero.
            Without it the density is 1, so that `Result.integral` is a plain integral.
        dim: the number of coordinates, if there are no `bounds`.
        bounds: one (lower, upper) pair per coordinate. Equal bounds hold a coordinate fixed.
        names: a label for each coordinate, used in tables and to match the columns of draws.
        periodic: the indices or names of the coordinates that wrap around their bounds.
        vectorized: the function takes (n, dim) and returns (n,). With no density, this applies
            to the integrand instead.
        derived: the function returns `(log density, dict)`, and the dict's values are outputs.
        gradient: for code that JAX cannot differentiate, a function that returns the derivatives
            of `log_density` in the shape of its argument. Or True, if `log_density` returns
            `(log density, gradient)`, or with `derived` `(log density, gradient, dict)`.
        nan_is_zero: count NaN as zero density even where the mass is, instead of raising.
    """

    on_unit_cube = False
    evidence = Evidence()
    variables: Variables | None = None  # where an adapter's variables differ from the parameters

    def __init__(
        self,
        log_density: Callable[[Any], Any] | None = None,
        dim: int | None = None,
        *,
        bounds: ArrayLike | None = None,
        names: Sequence[str] | None = None,
        periodic: Sequence[int | str] = (),
        vectorized: bool = False,
        derived: bool = False,
        gradient: Gradient = None,
        nan_is_zero: bool = False,
    ) -> None:
        if log_density is None and bounds is None:
            raise ValueError("a Target needs a log density, bounds, or both")
        if log_density is None and gradient is not None and gradient is not False:
            raise ValueError("gradient= is that of the log density, and there is none")
        if dim is None and bounds is None and names is not None:
            dim = len(names)
        space = Space.of_box(_box(dim, bounds))
        density = None if log_density is None else UserDensity(log_density, derived, gradient)
        self._set_up(
            space, _calls(density, space, vectorized), names, periodic, vectorized, nan_is_zero
        )

    @classmethod
    def from_prior(
        cls,
        prior: Mapping[str, Any] | Callable[[Any], Any],
        log_likelihood: Callable[[Any], Any],
        *,
        dim: int | None = None,
        names: Sequence[str] | None = None,
        periodic: Sequence[int | str] = (),
        vectorized: bool = False,
        derived: bool = False,
        gradient: Gradient = None,
        nan_is_zero: bool = False,
    ) -> "Target":
        """The posterior of a prior and a likelihood; its normalising constant is the evidence.

        Args:
            prior: a dict of independent NumPyro or SciPy distributions, in which a number holds a
                parameter fixed; or a function that maps the unit cube of `dim` dimensions to the
                prior, as nested samplers take.
            log_likelihood: takes a dict of the parameters, or what the cube's function returns.
            gradient: that of `log_likelihood` alone, as a dict; only with a dict of priors.

        The other arguments are those of `Target`.
        """
        if isinstance(prior, Mapping):
            if dim is not None or names is not None:
                raise ValueError("a dict of priors sets the dimension and the names; omit them")
            space, density = space_of(prior), UserDensity(log_likelihood, derived, gradient)
        elif callable(prior):
            if dim is None:
                raise ValueError("a prior given as a function of the unit cube needs dim=")
            space = Space.of_box(_box(dim, [(0, 1)] * _checked_dim(dim)))
            density = UserDensity(log_likelihood, derived, gradient, prior)
            if gradient:
                raise ValueError(
                    "gradient= cannot go with a prior given as a function of the unit cube, whose "
                    "own derivative is unknown; give the prior as a dict of distributions"
                )
        else:
            raise TypeError(f"prior must be a dict or a function, got {type(prior).__name__}")
        target = cls.__new__(cls)
        target._set_up(
            space, _calls(density, space, vectorized), names, periodic, vectorized, nan_is_zero
        )
        target.on_unit_cube = not isinstance(prior, Mapping)
        return target

    @classmethod
    def from_numpyro(
        cls,
        model: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        nan_is_zero: bool = False,
    ) -> "Target":
        """The posterior of `model(*args, **kwargs)`, with every constant that the evidence needs.

        A point is a dict of the latent sites and the deterministic ones.
        """
        from flowqmc.targets.adapters.numpyro_model import adapt

        if not callable(model):
            raise TypeError(f"model must be a NumPyro model function, got {type(model).__name__}")
        if not isinstance(args, tuple | list):
            raise TypeError(f"args must be a tuple, such as (data,); got {type(args).__name__}")
        return cls._adapted(adapt(partial(model, *args, **(kwargs or {}))), nan_is_zero)

    @classmethod
    def from_pymc(cls, model: Any, *, nan_is_zero: bool = False) -> "Target":
        """The posterior of a `pymc.Model`, with every constant that the evidence needs.

        A point is a dict of the free variables and the deterministic ones.
        """
        with needing_extra("pymc"):
            from flowqmc.targets.adapters.pymc_model import adapt

        return cls._adapted(adapt(model), nan_is_zero)

    @classmethod
    def from_stan(cls, model: Any, data: Any = None) -> "Target":
        """The posterior of a Stan program, with the constants that `~` would drop.

        A point is a dict of the parameters and the transformed parameters. As in Stan, the density
        is zero wherever the program rejects a point.

        Args:
            model: the path of a .stan file, Stan code, or a `bridgestan.StanModel`.
            data: a dict, or the path of a JSON file in CmdStan's format.
        """
        with needing_extra("stan"):
            from flowqmc.targets.adapters.stan.target import adapt

        return cls._adapted(adapt(model, data), nan_is_zero=True)

    @classmethod
    def _adapted(cls, adapted: Adapted, nan_is_zero: bool) -> "Target":
        target = cls.__new__(cls)
        calls = adapted.function, adapted.gradient
        target._set_up(adapted.space, calls, None, (), False, nan_is_zero)
        target.variables, target.evidence = adapted.variables, adapted.evidence
        return target

    @property
    def dim(self) -> int:
        """The number of free real coordinates."""
        return self.model.space.dim

    def __repr__(self) -> str:
        return f"Target(dim={self.dim})"

    def _set_up(
        self,
        space: Space,
        calls: _Calls,
        names: Sequence[str] | None,
        periodic: Sequence[int | str],
        vectorized: bool,
        nan_is_zero: bool,
    ) -> None:
        if not 0 < space.dim <= MAX_DIMENSION:
            raise ValueError(
                f"a Target needs between 1 and {MAX_DIMENSION} free coordinates, got {space.dim}"
            )
        self.names = None if names is None else tuple(str(name) for name in names)
        self.vectorized = vectorized
        self.nan_is_zero = nan_is_zero
        if self.names and not len(set(self.names)) == len(self.names) == len(space.bounds):
            raise ValueError(f"expected {len(space.bounds)} distinct names, got {list(self.names)}")
        support = Support(space, _periodic_coordinates(space, self.names, periodic))
        self.model = Model(support, *calls, nan_is_zero)


def _calls(density: UserDensity | None, space: Space, vectorized: bool) -> _Calls:
    if density is None:
        return None, None
    gradient = UserFunction(UserGradient(density, space, vectorized), vectorized)
    return UserFunction(density, vectorized), gradient if density.gradient else None


def _checked_dim(dim: Any) -> int:
    if not isinstance(dim, Integral) or not 0 < int(dim) <= MAX_DIMENSION:
        raise ValueError(f"dim must be a whole number from 1 to {MAX_DIMENSION}, got {dim!r}")
    return int(dim)


def _box(dim: int | None, bounds: ArrayLike | None) -> Box:
    if bounds is None:
        if dim is None:
            raise ValueError("give dim= or bounds=, so that the size of a point is known")
        return Box.unbounded(_checked_dim(dim))
    box = Box.from_bounds(bounds)
    if dim is not None and dim != len(box.lower):
        raise ValueError(f"dim={dim}, but bounds has {len(box.lower)} pairs")
    return box


def _periodic_coordinates(
    space: Space, names: Sequence[str] | None, periodic: Sequence[int | str]
) -> tuple[int, ...]:
    """The positions in R^dim of the parameters that wrap."""
    wanted = [periodic] if isinstance(periodic, str | Integral) else list(periodic)
    if wanted and all(isinstance(entry, bool | np.bool_) for entry in wanted):
        wanted = np.flatnonzero(wanted).tolist()
    coordinates, unknown = [], set(wanted)
    for name, parameter in space.parameters.items():
        box = parameter.box
        positions = space.coordinates[name].start + np.cumsum(box.free) - 1
        for index, position in enumerate(positions.tolist()):
            labels = {name} if space.named else {index, names[index] if names else index}
            unknown -= labels
            if not box.free[index] or not (parameter.circular or labels & set(wanted)):
                continue
            if parameter.transform is not None or np.isinf(box.upper - box.lower)[index]:
                label = name if space.named else index
                raise ValueError(f"periodic parameter {label!r} needs two finite bounds")
            coordinates.append(position)
    if unknown:
        raise ValueError(f"periodic= lists {sorted(unknown, key=str)}, which are no parameters")
    return tuple(coordinates)

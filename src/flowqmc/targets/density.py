"""A target during one call: every evaluation is counted and held to the budget."""

import copy
from collections.abc import Iterator
from typing import Protocol

import numpy as np
from scipy import special

from flowqmc.budget import Budget, Interrupted, OutOfBudget
from flowqmc.errors import DensityError
from flowqmc.execution import Runner
from flowqmc.maps.unit_box import UnitBox
from flowqmc.storage.journal import Journal
from flowqmc.targets.batches import evaluated_pieces
from flowqmc.targets.calls import NativeFunction, UserFunction, describe, rows_of
from flowqmc.targets.gradient_check import check_gradient
from flowqmc.targets.model import Evaluation, Model
from flowqmc.targets.target import Target

_COSTLY_SECONDS = 5e-5
_UNNOTICED_SECONDS = 0.1
_AMPLE_EVALUATIONS = 50_000
_EXAMINED_PROBES = 4
_PROBES = {True: 12, False: 96}  # by whether the density is costly
_BLIND_SPREADS = (2.0, 0.5, 2.0, 8.0, 2.0, 40.0)


class LogDensity(Protocol):
    """What fitting needs of a function on R^dim."""

    @property
    def budget(self) -> Budget: ...
    @property
    def dim(self) -> int: ...
    @property
    def seconds(self) -> float: ...
    @property
    def differentiable(self) -> bool: ...
    @property
    def unit_box(self) -> UnitBox: ...
    def log_prob(self, u: np.ndarray) -> np.ndarray: ...
    def gradient(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...
    def permuted(self, u: np.ndarray, orders: np.ndarray) -> np.ndarray: ...


def is_costly(density: LogDensity) -> bool:
    """Whether evaluations should be spent sparingly."""
    return density.seconds > _COSTLY_SECONDS or density.budget.granted < _AMPLE_EVALUATIONS


def affordable(density: LogDensity, evaluations: float, factor: float) -> float:
    """So many evaluations; or up to `factor` times as many, if nobody would notice their time."""
    unnoticed = 0 if is_costly(density) else _UNNOTICED_SECONDS / density.seconds
    return float(np.clip(unnoticed, evaluations, factor * evaluations))


class Density:
    """The density of a target on R^dim. Creating one examines the user's function."""

    def __init__(self, target: Target, budget: Budget, runner: Runner) -> None:
        self.target = target
        self.budget = budget
        self.runner = runner
        self.journal = Journal()
        self.cuts = np.zeros(len(target.model.periodic))
        self.invalid_count = 0
        self.failure: Exception | None = None
        self.resolution = 0.0  # the rounding error of the log density, if it is in float32
        # The same points in every call, so that their values identify the target.
        probes = self.scatter(max(_PROBES.values()), np.random.default_rng(0))
        self.model: Model
        self.model, evaluation = target.model.examined(probes[:_EXAMINED_PROBES], self.cuts, target)
        self._has_unchecked_gradient = not isinstance(
            self.model.user_gradient, NativeFunction | None
        )
        self.probes = probes[: _PROBES[is_costly(self)]]
        others = self.model.evaluate(self.probes[_EXAMINED_PROBES:], self.cuts)
        self.fingerprint = self._note(Evaluation.join([evaluation, others])).log_density

    @property
    def dim(self) -> int:
        return self.model.space.dim

    @property
    def seconds(self) -> float:
        """The modelled cost of one evaluation."""
        return self.model.seconds

    @property
    def differentiable(self) -> bool:
        """Whether `gradient` can be called."""
        return self.model.differentiable

    @property
    def unit_box(self) -> UnitBox:
        return self.model.space.unit_box

    @property
    def evaluation_journal(self) -> Journal:
        """Where evaluations are kept: nowhere, if they are quicker to repeat than to store."""
        return self.journal if is_costly(self) else Journal()

    def evaluate(self, u: np.ndarray) -> Evaluation:
        """Everything that the model gives at points (n, dim)."""
        return Evaluation.join(list(self._pieces(self.model, u)))

    def log_prob(self, u: np.ndarray) -> np.ndarray:
        """Log densities at points (n, dim); -inf where the user's value is not a number."""
        # Piece by piece, since the derived quantities of them all may be large.
        pieces = self._pieces(self.model.density_only, u)
        return np.concatenate([piece.log_density for piece in pieces])

    def gradient(self, u: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Log densities and their gradients, NaN where the density is zero; if `differentiable`."""
        evaluation = Evaluation.join(list(self._pieces(self.model, u, gradient=True)))
        return evaluation.log_density, evaluation.derived["gradient"]

    def scatter(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Points from the prior where there is one, and else at several scales around 0."""
        space = self.target.model.space
        u = rng.normal(size=(n, space.dim))
        for name, parameter in space.parameters.items():
            columns = u[:, space.coordinates[name]]
            if parameter.sample is not None and parameter.dim:
                drawn = parameter.unconstrain(parameter.draw(n, rng))
                columns[:] = np.where(np.isfinite(drawn), drawn, columns)
            elif parameter.is_unconstrained_form:  # a solver could stall far out in a log
                columns *= _BLIND_SPREADS[0]
            elif parameter.transform is None:
                open_sides = np.isinf(parameter.box.bounds[parameter.box.free]).sum(axis=1)
                columns[:, open_sides == 1] *= _BLIND_SPREADS[0]
                columns[:, open_sides == 2] *= np.resize(_BLIND_SPREADS, (n, 1))
        return u

    def centre_periodic(self, u: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Move each wrap opposite the circular mean of points `u`; return their new coordinates."""
        angles = 2 * np.pi * special.ndtr(u[:, list(self.model.periodic)])
        turn = np.angle(weights @ np.exp(1j * angles)) / (2 * np.pi) - 0.5
        self.cuts = (self.cuts + turn) % 1
        return self.turn(u, -turn)

    def turn(self, u: np.ndarray, cuts: np.ndarray) -> np.ndarray:
        """Points (n, dim) with their periodic coordinates turned by `cuts`."""
        return self.model.move_cuts(u, cuts)

    def permuted(self, u: np.ndarray, orders: np.ndarray) -> np.ndarray:
        """Points (n, dim) with their parameters in each of the `orders`, as more rows."""
        return self.turn(self.turn(u, self.cuts)[:, orders].reshape(-1, self.dim), -self.cuts)

    def check_at_mass(self, u: np.ndarray) -> tuple[Evaluation, bool]:
        """Evaluate at points that matter, and test the assumptions that we make of the function.

        Also returns whether its trace held up; if not, plain calls are used from now on.
        """
        evaluation, has_held = self._check_repeatable(u)
        if self._has_unchecked_gradient:
            with np.errstate(all="ignore"):
                is_checked = check_gradient(self, u[evaluation.log_density > -np.inf])
            self._has_unchecked_gradient = not is_checked
        return evaluation, has_held

    def _check_repeatable(self, u: np.ndarray) -> tuple[Evaluation, bool]:
        evaluation = self.evaluate(u)
        values, function = evaluation.user_log_density, self.model.function
        if function is None:
            return evaluation, True
        self.resolution = _resolution(values, function) or self.resolution
        if function.written_in_jax:
            return evaluation, True
        plain = copy.copy(self)
        plain.model = self.model.with_function(function.untraced())
        # Other batches than before, to show up a vectorized function that mixes its rows.
        halves = np.array_split(u, min(len(u), 2) if function.vectorized else 1)
        again = Evaluation.join([plain.evaluate(half) for half in halves])
        close = np.isclose(again.user_log_density, values, 1e-9, 1e-5 + 8 * self.resolution)
        if (same := close | again.invalid).all():
            return evaluation, True
        if not self.model.compiled:
            row = int(np.argmin(same))
            mixing = ", or depends on the other points of a batch" if function.vectorized else ""
            raise DensityError(
                f"the log density is random{mixing}: two calls at "
                f"{describe(rows_of(again.point, row))} gave {values[row]} and "
                f"{again.user_log_density[row]}; if it draws numbers, fix their seed inside it"
            )
        self.model = plain.model
        return again, False

    def has_fingerprint(self, fingerprint: np.ndarray) -> bool:
        """Whether this is the density that gave `fingerprint`, as far as a few values can tell."""
        shared = min(len(fingerprint), len(self.fingerprint))
        return shared > 0 and np.allclose(
            fingerprint[:shared], self.fingerprint[:shared], 1e-6, 1e-6
        )

    def invalid_error(self, u: np.ndarray, count: int) -> Exception:
        """The error for values that are not numbers at `count` points, of which `u` is one."""
        evaluation = self.model.evaluate(u[None], self.cuts)
        if evaluation.failure is not None:
            return evaluation.failure
        value = evaluation.user_log_density[0]
        advice = ", or pass nan_is_zero=True" if np.isnan(value) else ", or correct the overflow"
        return DensityError(
            f"the log density is NaN or +inf at {count} points, some of them where the mass is: it "
            f"is {value} at {describe(rows_of(evaluation.point, 0))}. "
            f"Return -inf where the density is zero, give bounds{advice}"
        )

    def _pieces(self, model: Model, u: np.ndarray, gradient: bool = False) -> Iterator[Evaluation]:
        self.budget.require(len(u))
        try:
            yield from map(self._note, evaluated_pieces(self, model, u, gradient))
        except (OutOfBudget, Interrupted) as stop:
            self.budget.evaluations += stop.calls
            raise

    def _note(self, evaluation: Evaluation) -> Evaluation:
        self.budget.evaluations += evaluation.calls
        self.invalid_count += int(evaluation.invalid.sum())
        self.failure = self.failure or evaluation.failure
        return evaluation


def _resolution(values: np.ndarray, function: UserFunction) -> float:
    """The rounding error of log densities that were computed in float32, and else 0."""
    values = values[np.abs(values) < 1e29]
    # Round numbers fit into float32 without having been computed in it.
    look_rounded = np.all(values == values.astype(np.float32)) and np.any(values != values.round(3))
    is_rounded = look_rounded or (function.recorded and function.recorded.rounds_to_float32)
    if not (is_rounded and len(values)):
        return 0.0
    return float(np.finfo(np.float32).eps * max(1.0, np.median(np.abs(values))))

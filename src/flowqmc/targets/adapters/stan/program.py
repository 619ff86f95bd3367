"""Evaluating a BridgeStan model at batches of points, on all cores."""

import ctypes
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from flowqmc.budget import OutOfBudget
from flowqmc.execution import SentOnce
from flowqmc.execution.runner import cores

_POINTER, _FLAG = ctypes.c_void_p, ctypes.c_bool
_SECONDS_PER_SLICE = 0.05  # between looks at the deadline, and chances for Ctrl-C
_SECONDS_WORTH_SHARING = 1e-3
_SLOWER_THAN_PYTHON = 1.5e-5  # quicker calls would only queue for the interpreter's lock

_one_at_a_time = threading.Lock()


class Values(NamedTuple):
    """Log densities, NaN where Stan rejects a point; and rows that are zero there."""

    log_density: np.ndarray
    rows: np.ndarray


class _Instance:
    """One thread's model, called through BridgeStan's C interface.

    Its Python methods take longer to check their arguments than most programs take to run.
    """

    def __init__(self, model: Any) -> None:
        self.model = model

        def function(name: str, pointers: int) -> Callable[..., int]:
            kind = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, _FLAG, _FLAG, *[_POINTER] * pointers)
            return kind((name, model.stanlib))

        self.density = function("bs_log_density", 3)
        self.gradient = function("bs_log_density_gradient", 4)
        self.constrain = function("bs_param_constrain", 4)


class Program(SentOnce):
    """A Stan program with its data, which any thread or process can `build` for itself.

    Args:
        drops_constants: the `propto` with which to ask for its density.
    """

    def __init__(self, build: Callable[[], Any], drops_constants: bool) -> None:
        self._build, self._propto = build, drops_constants
        self._local = threading.local()
        self._seconds = _SECONDS_PER_SLICE / 8  # measured; it only decides where points are run
        self._is_thread_safe = "STAN_THREADS=true" in self.model.model_info()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._build, self._propto)

    @property
    def model(self) -> Any:
        """This thread's own `bridgestan.StanModel`. Another thread's may crash the process."""
        return self._instance.model

    def density(self, u: np.ndarray, deadline: float) -> Values:
        """At unconstrained points (n, dim), with no rows."""

        def call(own: _Instance, point: int, value: int, _: int) -> int:
            return own.density(own.model.model, self._propto, True, point, value, None)

        return self._over_rows(call, u, 0, deadline)

    def gradient(self, u: np.ndarray, deadline: float) -> Values:
        """The same, with the gradients as rows."""

        def call(own: _Instance, point: int, value: int, row: int) -> int:
            return own.gradient(own.model.model, self._propto, True, point, value, row, None)

        return self._over_rows(call, u, u.shape[1], deadline)

    def constrained(self, u: np.ndarray, deadline: float) -> Values:
        """The same, with the parameters and transformed parameters as rows."""

        def call(own: _Instance, point: int, value: int, row: int) -> int:
            model = own.model.model
            rejected = own.density(model, self._propto, True, point, value, None)
            return rejected or own.constrain(model, True, False, point, row, None, None)

        return self._over_rows(call, u, self.model.param_num(include_tp=True), deadline)

    def rejection(self, point: np.ndarray) -> str | None:
        """Stan's reason for rejecting a point, if it gives one."""
        model = self.model
        try:
            with _one_at_a_time:
                model.log_density(np.ascontiguousarray(point), propto=self._propto)
        except RuntimeError as error:
            return str(error).strip()
        return None

    @property
    def _instance(self) -> _Instance:
        if not hasattr(self._local, "instance"):
            with _one_at_a_time:
                self._local.instance = _Instance(self._build())
        return self._local.instance

    def _over_rows(
        self, call: Callable[..., int], u: np.ndarray, width: int, deadline: float
    ) -> Values:
        u = np.ascontiguousarray(u, float)
        values = Values(np.empty(len(u)), np.zeros((len(u), max(width, 1))))
        addresses = [a.ctypes.data + a.strides[0] * np.arange(len(u)) for a in (u, *values)]

        def work(rows: np.ndarray) -> None:
            own, started = self._instance, time.thread_time()
            codes = [
                call(own, *at) for at in zip(*(a[rows].tolist() for a in addresses), strict=True)
            ]
            rejected = rows[np.flatnonzero(codes)]
            values.log_density[rejected], values.rows[rejected] = np.nan, 0
            self._seconds = (self._seconds + (time.thread_time() - started) / len(rows)) / 2

        done = 0
        while done < len(u):
            if time.time() > deadline:
                raise OutOfBudget("max_seconds", done)
            rows = np.arange(done, len(u))[: int(_SECONDS_PER_SLICE / (self._seconds + 1e-6)) + 2]
            self._run(work, rows)
            done += len(rows)
        return values

    def _run(self, work: Callable[[np.ndarray], None], rows: np.ndarray) -> None:
        if not self._is_thread_safe:  # its derivatives are then kept in one place for the process
            _ = self._instance
            with _one_at_a_time:
                return work(rows)
        is_long = len(rows) * self._seconds > _SECONDS_WORTH_SHARING
        count = min(cores(), len(rows)) if is_long and self._seconds > _SLOWER_THAN_PYTHON else 1
        own, *others = np.array_split(rows, count)
        pending = [_helpers().submit(work, part) for part in others]
        work(own)
        for future in pending:
            future.result()
        return None


@cache
def _helpers() -> ThreadPoolExecutor:
    """Threads that last, since each has to build its own models."""
    return ThreadPoolExecutor(max(cores() - 1, 1), "flowqmc-stan")

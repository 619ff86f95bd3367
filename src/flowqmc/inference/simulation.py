"""Drawing parameters from a prior and data from a simulator."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from flowqmc.checks import check_count
from flowqmc.density.inputs import real_array
from flowqmc.execution import Workers, running_on
from flowqmc.progress import Progress
from flowqmc.targets.parameters import Space
from flowqmc.targets.priors import sample_prior, space_of

# Each task has its own random stream, so these sizes, and not the workers, fix the results.
_TASK_ROWS, _VECTORIZED_TASK_ROWS = 32, 2048
_RANDOMNESS = ("rng", "key", "seed")


def simulate(
    prior: Any,
    simulator: Callable[..., Any],
    n: int,
    *,
    seed: int = 0,
    vectorized: bool = False,
    executor: Workers = None,
    progress: bool | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`n` draws from the prior, as rows (n, dim), and a simulation for each, as rows (n, ...).

    Args:
        prior: a NumPyro or SciPy distribution, or a dict of independent ones. A dict's parameters
            fill the columns in its order, and reach the simulator as a dict.
        simulator: maps the parameters to an array; NaN marks a failed run. For reproducible noise
            give it an argument named `rng` (a NumPy generator), `key` (a JAX key) or `seed`.
        vectorized: the simulator takes and returns batches, with a leading axis.
        executor: a `concurrent.futures.Executor`, or a number of local worker processes. The
            result does not depend on it.
    """
    n, seed = check_count("n", n, 1), check_count("seed", seed, 0)
    space = prior_space(prior)
    draws = sample_prior(space, n, np.random.default_rng([seed, 0]))
    job = _Job(simulator, _randomness_argument(simulator), space.named, vectorized, seed)
    size = _VECTORIZED_TASK_ROWS if vectorized else _TASK_ROWS
    starts = range(0, n, size)
    tasks = ((s, {name: value[s : s + size] for name, value in draws.items()}) for s in starts)
    x = None
    with running_on(executor) as runner, Progress(progress) as bar:
        for start, batch in zip(starts, runner.map(_run, job, tasks), strict=True):
            x = np.empty((n, *batch.shape[1:]), batch.dtype) if x is None else x
            _check_shapes(x[0], batch[0])
            x[start : start + size] = batch
            bar.show("Simulating", start + len(batch), n)
    assert x is not None
    return np.hstack([value.reshape(n, -1) for value in draws.values()]), x


def prior_space(prior: Any) -> Space:
    """The space of a dict of priors, or of a single one."""
    if isinstance(prior, Mapping):
        return space_of(prior)
    return replace(space_of({"theta": prior}), named=False)


@dataclass(frozen=True)
class _Job:
    simulator: Callable[..., Any]
    randomness: str | None
    named: bool
    vectorized: bool
    seed: int

    def call(self, parameters: dict[str, np.ndarray], rng: np.random.Generator) -> np.ndarray:
        theta = {name: value.copy() for name, value in parameters.items()}
        theta = theta if self.named else theta["theta"]
        try:
            x = self._invoke(theta, rng)
        except Exception as error:
            if not self.vectorized:
                error.add_note(f"The simulator was called with {theta!r}")
            raise
        if x is None:
            raise ValueError("the simulator returned None; it must return an array")
        return real_array(x, "the simulator's output")

    def _invoke(self, theta: Any, rng: np.random.Generator) -> Any:
        if self.randomness is None:
            return self.simulator(theta)
        source = rng
        if self.randomness in ("key", "seed"):
            seed = int(rng.integers(2**32))
            source = jax.random.key(seed) if self.randomness == "key" else seed
        if next(iter(inspect.signature(self.simulator).parameters)) == self.randomness:
            return self.simulator(source, theta)
        return self.simulator(theta, **{self.randomness: source})


def _run(job: _Job, task: tuple[int, dict[str, np.ndarray]]) -> np.ndarray:
    start, draws = task
    rng = np.random.default_rng([job.seed, 1, start])
    n = len(next(iter(draws.values())))
    if job.vectorized:
        x = job.call(draws, rng)
        if x.shape[:1] != (n,):
            raise ValueError(f"a vectorized simulator must return {n} rows here, got {x.shape}")
        return x
    rows = [job.call({name: value[i] for name, value in draws.items()}, rng) for i in range(n)]
    for row in rows:
        _check_shapes(rows[0], row)
    return np.stack(rows)


def _randomness_argument(simulator: Callable[..., Any]) -> str | None:
    """The argument with one of the usual names, or else a second required one."""
    if not callable(simulator):
        raise TypeError(f"the simulator must be a function, got {simulator!r}")
    try:
        arguments = inspect.signature(simulator).parameters.values()
    except ValueError:  # compiled functions may have no signature
        return None
    named = [a.name for a in arguments if a.name in _RANDOMNESS]
    required = [
        a.name for a in arguments if a.default is a.empty and a.kind is a.POSITIONAL_OR_KEYWORD
    ]
    return next(iter(named + required[1:]), None)


def _check_shapes(first: np.ndarray, other: np.ndarray) -> None:
    if first.shape != other.shape:
        raise ValueError(
            f"the simulator returned shapes {first.shape} and {other.shape}; it must keep to one, "
            "and fill it with NaN when a run fails"
        )

"""A call leaves the target, JAX and the process as it found them."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax._src import dtypes
from threadpoolctl import threadpool_info, threadpool_limits

import flowqmc as fq
from flowqmc.budget import Budget
from flowqmc.execution import Runner, one_blas_thread
from flowqmc.execution.precision import float64
from flowqmc.targets.density import Density

DATA = np.array([1e4 + 1e-4, 0.1])  # float32 cannot hold them


def density_of(target):
    return Density(target, Budget(), Runner())


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_target_is_unchanged():
    target = fq.Target(lambda x: -x @ x / 2, 2)
    before = dict(vars(target))
    fq.integrate(target, jnp.sin, tol=1e-2)
    assert vars(target) == before
    assert target.model.function.recorded is None


def test_a_target_that_its_own_function_refers_to_is_freed():
    class Analysis:
        def __init__(self):
            self.target = fq.Target(self.log_density, bounds=[(0, None)])
            self.f = lambda x: x * self.target.dim

        def log_density(self, x):
            return -jax.nn.softplus(x[0]) * self.target.dim

    analysis = Analysis()
    fq.integrate(analysis.target, analysis.f, tol=1e-2)
    trace = density_of(analysis.target).model.function.recorded
    references = [weakref.ref(part) for part in (analysis, analysis.target, trace)]
    del analysis, trace
    gc.collect()  # the target, whose going releases the rest
    gc.collect()
    assert not any(reference() for reference in references)


def test_only_the_latest_targets_keep_their_programs():
    targets = [fq.Target(lambda x: -x @ x, 1) for _ in range(12)]
    traces = [weakref.ref(density_of(target).model.function.recorded) for target in targets]
    gc.collect()
    assert [trace() is not None for trace in traces] == [False] * 4 + [True] * 8


def test_programs_that_share_our_data_are_not_compiled_again():
    traces, data = [], DATA.copy()
    log_density = jax.jit(lambda x: traces.append(x.dtype) or -jnp.sum((x - data) ** 2) * 5e5)
    point = np.float32(data)
    before = log_density(point)
    result = fq.integrate(fq.Target(log_density, 2), tol=1e-2)
    np.testing.assert_allclose(result.mean, data, rtol=0, atol=2e-5)
    assert log_density(point) == before
    assert traces.count(np.float32) == 1


@pytest.mark.parametrize("ours_first", [False, True])
@pytest.mark.parametrize(
    "use",
    [
        lambda x, data: x + data,
        lambda x, data: x + jnp.asarray(data),
        lambda x, data: jax.lax.scan(lambda _, y: (None, x + y), None, data)[1],
        lambda x, data: jax.vmap(lambda y: x + y)(data),
        lambda x, data: jax.grad(lambda y: (x + y) @ (x + y) / 2)(data),
        lambda x, data: data,
    ],
    ids=["operator", "asarray", "scan", "vmap", "grad", "output"],
)
def test_captured_data_have_the_precision_of_each_program(use, ours_first):
    data = DATA.copy()
    program = jax.jit(lambda x: use(x, data))
    if not ours_first:
        program(0.0)
    with float64():
        np.testing.assert_array_equal(program(0.0), DATA)
    np.testing.assert_array_equal(program(0.0), np.float32(DATA), strict=True)


def test_data_that_are_used_many_times_are_captured_once():
    target = fq.Target(lambda x: -sum(jnp.sum((x - DATA) ** k) for k in (2, 4, 6)), 2)
    assert len(density_of(target).model.constants) == 1


def test_a_numpyro_model_that_the_user_has_run_in_float32():
    group, y = np.array([0, 1, 1]), np.array([0.3, 1.1, 0.7])

    def model():
        a = numpyro.sample("a", dist.Normal(np.zeros(2), 1))
        numpyro.sample("y", dist.Normal(a[group], 1), obs=y)

    own = jax.jit(lambda a: numpyro.infer.util.log_density(model, (), {}, {"a": a})[0])
    before = own(jnp.ones(2))
    result = fq.integrate(fq.Target.from_numpyro(model))
    np.testing.assert_allclose(result.mean["a"], [0.3 / 2, 1.8 / 3], atol=3e-3)
    assert own(jnp.ones(2)) == before


def test_overlapping_limits_on_blas_end_with_the_last():
    first, second = one_blas_thread(), one_blas_thread()
    with threadpool_limits(2, user_api="blas"):
        before = blas_threads()
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert blas_threads() <= {1}
        second.__exit__(None, None, None)
        assert blas_threads() == before


def test_calls_in_threads_leave_the_process_as_it_was():
    both_running = threading.Barrier(2, timeout=120)

    def mean(centre):
        waits = [both_running.wait]

        def f(x):
            while waits:
                waits.pop()()
            return x

        return fq.integrate(fq.Target(lambda x: -jnp.sum((x - centre) ** 2), 2), f).mean

    with threadpool_limits(2, user_api="blas"), ThreadPoolExecutor(2) as pool:
        before = blas_threads(), dtypes.canonicalize_value, sys.gettrace()
        np.testing.assert_allclose(list(pool.map(mean, [DATA, -DATA])), [DATA, -DATA], atol=3e-3)
        assert (blas_threads(), dtypes.canonicalize_value, sys.gettrace()) == before

"""The speed of a flow with its exact determinant, as a share of the matrix-multiply rate.

    python -m benchmarks.throughput

Both run in float64 on all cores. Only the flow's matrix products count as work: those for the
hidden units, the velocities and the Jacobians, in each of eight steps.
"""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Study, median, timed
from flowqmc.execution import Runner
from flowqmc.fields.discrete import DiscreteMap
from flowqmc.fields.ridge import RidgeNetwork
from flowqmc.maps.latent_flow import LatentFlow

SHAPES = {"2": (2, 32), "4": (4, 64), "8": (8, 64), "12": (12, 64), "30": (30, 64)}
STEPS = 8
TASKS, POINTS_PER_TASK = 8, 2**14
MATRIX_SIZE = 2048


def fastest(work):
    return min(timed(work)[1] for _ in range(4))


def measure(name, column, seed, options):
    dim, width = SHAPES[name]
    network = RidgeNetwork(dim, key=jax.random.key(seed), width=width)
    flow = LatentFlow(
        DiscreteMap.uniform(network, STEPS).untie(), jnp.eye(dim), jnp.zeros(dim), dim
    )
    rng = np.random.default_rng(seed)
    tasks, matrix = rng.normal(size=(TASKS, POINTS_PER_TASK, dim)), rng.random((MATRIX_SIZE,) * 2)
    flow.forward(tasks[0])
    seconds = fastest(lambda: list(Runner().map(LatentFlow.forward, flow, tasks, thread_safe=True)))
    points_per_second = TASKS * POINTS_PER_TASK / seconds
    return {
        "points_per_second": points_per_second,
        "gflops": points_per_second * STEPS * 2 * width * dim * (dim + 2) / 1e9,
        "matmul_gflops": 2 * MATRIX_SIZE**3 / fastest(lambda: matrix @ matrix) / 1e9,
    }


def tabulate(records):
    for name, (dim, width) in SHAPES.items():
        if runs := records.of(name):
            rate, peak = median(runs, "gflops"), median(runs, "matmul_gflops")
            yield {
                "directions": dim,
                "hidden units": width,
                "points/s": median(runs, "points_per_second"),
                "GFLOP/s": rate,
                "matrix multiply, GFLOP/s": peak,
                "share": f"{rate / peak:.0%}",
            }


if __name__ == "__main__":
    Study(
        name="throughput",
        description=__doc__,
        problems=tuple(SHAPES),
        measure=measure,
        tabulate=tabulate,
    ).main()

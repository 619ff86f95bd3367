"""vegas and SciPy's qmc_quad, on the unit cube."""

import math

import numpy as np

from benchmarks.race.integrands import CALLS, on_the_cube

BLOCK = 2**13  # points at a time, which suits the cache
ADAPTING_SHARE = 0.3


def vegas(entry):
    """Adapt the map and discard those estimates, then integrate with it nearly frozen."""
    import gvar  # pyright: ignore[reportMissingImports]
    import vegas  # pyright: ignore[reportMissingImports]

    gvar.ranseed(entry.seed + 1)
    integrand = _Counted(entry)
    integrator, f = vegas.Integrator([(0, 1)] * integrand.dim), vegas.lbatchintegrand(integrand)
    integrator(f, nitn=10, neval=ADAPTING_SHARE * CALLS / 10)
    result = integrator(f, nitn=4, neval=(CALLS - integrand.calls) / 4, alpha=0.1)
    yield entry.mark(result.mean, calls=integrand.calls)


def qmc_quad(entry):
    """Two scrambled Sobol' nets, the fewest that give an error bar, rounded up to powers of two."""
    from scipy import integrate, stats

    integrand = _Counted(entry)
    result = integrate.qmc_quad(
        lambda columns: integrand(np.atleast_2d(columns.T)),
        np.zeros(integrand.dim),
        np.ones(integrand.dim),
        n_estimates=2,
        n_points=2 ** math.ceil(math.log2(CALLS / 2)),
        qrng=stats.qmc.Sobol(integrand.dim, rng=entry.seed),
    )
    yield entry.mark(result.integral, calls=integrand.calls)


class _Counted:
    def __init__(self, entry):
        self.dim, self._function = on_the_cube(entry.problem, entry.data)
        self.calls = 0

    def __call__(self, points):
        self.calls += len(points)
        inside = np.clip(points, 2.0**-53, 1 - 2.0**-53)  # quantiles are infinite on the faces
        blocks = np.split(inside, range(BLOCK, len(inside), BLOCK))
        return np.concatenate([self._function(block) for block in blocks])

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest

import flowqmc as fq
from flowqmc.fitting import report
from flowqmc.maps.draws import Draws

from .checks import assert_right, plain


class Dialect(NamedTuple):
    """A way to write a density, and a tolerance that is quick to reach in it."""

    xp: ModuleType
    wrap: Callable
    tol: float

    def target(self, log_density, *args, **kwargs):
        return fq.Target(self.wrap(log_density), *args, **kwargs)

    def solves(self, target, log_evidence=None, mean=None, sd=1.0, f=None, **options):
        """Integrate with the default settings, and require the exact values."""
        result = fq.integrate(target, f and self.wrap(f), self.tol, **options)
        assert result.stop_reason == "tolerance"
        assert_right(result, log_evidence, mean, sd, self.tol)
        return result


DIALECTS = {
    "jax": Dialect(jnp, lambda function: function, 1e-3),
    "numpy": Dialect(np, plain, 5e-3),
}


@pytest.fixture
def unaudited(monkeypatch):
    """For many runs of one given map. Skipping its audit can only narrow the error bars."""
    monkeypatch.setattr(report, "audit", lambda pool, *_: Draws.empty(pool.density.dim))


@pytest.fixture(params=DIALECTS)
def dialect(request):
    return DIALECTS[request.param]

import os

import jax
import pytest
from hypothesis import settings

# The same examples in every run, and no deadline, since the first one pays for compiling.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")


def pytest_configure(config):
    """Workers inherit one BLAS thread each: more would only spin on each other's cores."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="module")
def float64():
    """JAX in double precision, for a module that tests JAX code directly."""
    with jax.enable_x64(True):
        yield

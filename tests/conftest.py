import jax
import pytest
from hypothesis import settings

# The same examples in every run, and no deadline, since the first one pays for compiling.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(scope="module")
def float64():
    """JAX in double precision, for a module that tests JAX code directly."""
    with jax.enable_x64(True):
        yield

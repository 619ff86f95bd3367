import gc
import os

import jax
import pytest
from hypothesis import settings
from jax.experimental.compilation_cache import compilation_cache

# The same examples in every run, and no deadline, since the first one pays for compiling.
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=30)
settings.load_profile("seeded")


def pytest_configure(config):
    """Workers inherit one BLAS thread each: more would only spin on each other's cores."""
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    """Spare the garbage collector the many objects that the imports have made."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _programs_are_compiled_once(tmp_path_factory):
    """Many tests make a new target of the same function. Each worker has its own folder."""
    jax.config.update("jax_compilation_cache_dir", str(tmp_path_factory.mktemp("programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()  # collecting the tests may have found that there was none


@pytest.fixture(scope="module")
def float64():
    """JAX in double precision, for a module that tests JAX code directly."""
    with jax.enable_x64(True):
        yield

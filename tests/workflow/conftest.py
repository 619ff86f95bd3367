import pytest

from .models import banana_target, run


@pytest.fixture(scope="session")
def unbroken():
    """The result that workers and checkpoints must reproduce."""
    return run(banana_target())


@pytest.fixture
def figures():
    """Closes the figures that a test opens."""
    from matplotlib import pyplot

    yield
    pyplot.close("all")

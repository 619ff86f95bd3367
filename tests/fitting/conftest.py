import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quiet_overflow():
    """As in `integrate`: widened tails overflow by design."""
    with np.errstate(all="ignore"):
        yield

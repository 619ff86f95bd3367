import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from flowqmc.maps.base import Base

bases = st.builds(
    Base,
    st.sampled_from(["normal", "logistic"]),
    arrays(float, 2, elements=st.floats(0.1, 10)),
    arrays(float, 2, elements=st.floats(0, 1.2)),
)


@given(bases, arrays(float, (4, 2), elements=st.floats(1e-3, 1 - 1e-3)))
def test_the_density_is_that_of_the_image_of_the_cube(base, cube):
    y, log_density = base.from_cube(cube)
    slopes = (base.from_cube(cube + 1e-7)[0] - base.from_cube(cube - 1e-7)[0]) / 2e-7
    np.testing.assert_allclose(log_density, -np.log(slopes).sum(axis=1), atol=1e-6)
    np.testing.assert_allclose(base.log_densities(y), -np.log(slopes), atol=1e-6)


@given(bases)
def test_the_outermost_points_stay_finite(base):
    y, log_density = base.from_cube(np.array([[2.0**-53, 1 - 2.0**-53]]))
    assert np.isfinite([*y[0], *log_density]).all()


@pytest.mark.parametrize(
    ("kind", "law"),
    [("normal", stats.norm(0, 3)), ("logistic", stats.logistic(0, 27**0.5 / np.pi))],
)
def test_widening_sets_the_standard_deviation(kind, law):
    cube = np.linspace(0.01, 0.99, 9)[:, None]
    y = Base.standard(kind, 1).widened(3.0).from_cube(cube)[0]
    np.testing.assert_allclose(y, law.ppf(cube), atol=1e-12)

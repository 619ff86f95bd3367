import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from flowqmc.maps.box import Box

pytestmark = pytest.mark.usefixtures("float64")

BOX = Box.from_bounds([(None, None), (3, 3), (-1, 2), (0, np.inf), (None, 5), (0, 1e-30)])
constrain = jax.jit(BOX.constrain)


def coordinates(limit):
    return arrays(float, BOX.dim, elements=st.floats(-limit, limit))


@given(coordinates(5))
def test_the_round_trip(u):
    x = np.asarray(constrain(u)[0])
    assert x[1] == 3
    np.testing.assert_allclose(BOX.unconstrain(x), u, atol=1e-8)


@given(coordinates(3))
def test_the_jacobian_against_differences(u):
    slopes = (constrain(u + 1e-5)[0] - constrain(u - 1e-5)[0])[BOX.free] / 2e-5
    assert constrain(u)[1] == pytest.approx(np.log(np.abs(slopes)).sum(), abs=1e-6)


@given(coordinates(1e4))
def test_points_stay_strictly_inside_however_far_out(u):
    x = np.asarray(constrain(u)[0])
    assert np.all(((BOX.lower < x) & (x < BOX.upper))[BOX.free])


@given(coordinates(1e3))
def test_numpy_and_jax_agree(u):
    with np.errstate(over="ignore"):
        for own, traced in zip(BOX.constrain(u), constrain(u), strict=True):
            np.testing.assert_allclose(own, traced, rtol=1e-12, atol=1e-14)


@given(coordinates(30))
def test_gradients_are_finite(u):
    assert np.isfinite(jax.grad(lambda u: sum(part.sum() for part in constrain(u)))(u)).all()


@pytest.mark.parametrize(("bounds", "u"), [((0, 1), -20.0), ((-1, 0), 20.0)])
def test_either_end_of_an_interval_keeps_full_precision(bounds, u):
    box = Box.from_bounds([bounds])
    x = np.asarray(box.constrain(np.array([u]))[0])
    assert abs(x[0]) == pytest.approx(stats.norm.sf(20), rel=1e-10, abs=0)
    assert box.unconstrain(x)[0] == pytest.approx(u)


def test_a_point_on_a_face_has_finite_coordinates():
    assert np.isfinite(BOX.unconstrain(np.array([0, 3, 2, 0, 5, 0]))).all()


@pytest.mark.parametrize(("u", "touching"), [(0, False), (-7, False), (-800, True), (800, True)])
def test_points_that_rounding_holds_at_a_face(u, touching):
    assert BOX.touches(np.asarray(constrain(np.full(BOX.dim, float(u)))[0])) == touching

"""Which points the known peaks do not explain."""

import numpy as np
import pytest
from scipy import special

from flowqmc.fitting.landscape import Landscape
from flowqmc.fitting.laplace import laplace
from flowqmc.maps.draws import Draws

from .gaussians import density_of, round_density


def landscape_of(density, tops):
    tops = np.array(tops, float)
    return Landscape(
        density, tuple(map(laplace, [density] * len(tops), tops, density.log_prob(tops)))
    )


def evaluated(density, points):
    points = np.array(points, float)
    return Draws(points, density.log_prob(points), np.zeros(len(points)))


def test_a_point_beyond_a_valley_or_above_the_top_is_on_no_known_peak():
    density = round_density([[0, 0], [9, 0], [0, 0.5]], [1.0, 1.0, 0.01], [1.0, 1.0, 0.01])
    points = evaluated(density, [[0.3, 0], [-7, 3], [8, 1], [0, 0.5]])
    assert landscape_of(density, [[0, 0]]).on_a_peak(points).tolist() == [True, True, False, False]


def test_most_points_go_around_the_widest_peak():
    landscape = landscape_of(round_density([[0] * 4, [400] * 4], [1.0, 0.2]), [[0] * 4, [400] * 4])
    points = landscape.around(4000, np.random.default_rng(0))
    assert np.mean(np.linalg.norm(points, axis=1) < 100) > 0.85
    assert np.any(np.linalg.norm(points - 400, axis=1) < 10)


@pytest.mark.parametrize("seed", range(3))
def test_bounds_do_not_hide_the_flank_of_an_unknown_mode(seed):
    """Both modes are round in the user's coordinates, and far from round in their probits."""
    dim, known, unknown = 6, np.full(6, 0.3), np.array([0.6, 0.6, 0.3, 0.3, 0.3, 0.3])

    def terms(x):
        return -((x - known) ** 2).sum(-1) / 0.04**2 / 2, -((x - unknown) ** 2).sum(
            -1
        ) / 0.03**2 / 2

    density = density_of(lambda x: np.logaddexp(*terms(np.asarray(x))), dim, [(0, 1)] * dim)
    landscape = landscape_of(density, [special.ndtri(known)])
    points = landscape.around(3000, np.random.default_rng(seed))
    assert np.isfinite(points).all()
    first = points[landscape.by_fall(evaluated(density, points))[:5]]
    assert np.less(*terms(special.ndtr(first))).all()
    assert np.less(*terms(special.ndtr(points))).mean() < 0.1

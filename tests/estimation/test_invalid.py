"""Whether points at which the density is NaN matter."""

import numpy as np
import pytest

import flowqmc as fq
from flowqmc.budget import Budget
from flowqmc.estimation.invalid import lost_mass
from flowqmc.estimation.sums import Tally
from flowqmc.execution import Runner
from flowqmc.maps.draws import Draws
from flowqmc.targets.density import Density


def lost_beyond(edge, point):
    """For a standard normal that is NaN beyond `edge`, and a map with 1% of its mass at `point`."""
    target = fq.Target(lambda x: np.where(x > edge, np.nan, -x * x / 2)[:, 0], 1, vectorized=True)
    density = Density(target, Budget(None, None), Runner())
    x = np.random.default_rng(0).normal(size=(1000, 1))
    x = x[x[:, 0] < edge]
    draws = Draws(x, density.log_prob(x), np.zeros(len(x)))
    tally = Tally(invalid_mass=10.0, worst_invalid_point=np.array([point]))
    return lost_mass(density, tally, 1000, draws, 0.0)


@pytest.mark.parametrize("point", [30.0, 1e4, 1e19, 1e100])
def test_nan_matters_only_if_the_density_has_not_fallen_away_before_it(point):
    assert lost_beyond(20, point) < 1e-20
    with pytest.raises(fq.DensityError, match="where the mass is"):
        lost_beyond(2, point)

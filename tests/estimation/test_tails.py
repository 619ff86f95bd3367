"""Pareto k, against ArviZ and against laws whose tail is known."""

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

from flowqmc.estimation.sums import TAIL_SIZE
from flowqmc.estimation.tails import tail_of


@pytest.mark.parametrize("count", [100, 1000, 100_000])
@pytest.mark.parametrize("k", [-0.5, 0.3, 0.9])
def test_k_is_that_of_arviz_on_the_whole_sample(k, count):
    values = stats.genpareto(k).rvs(count, random_state=0)
    expected = array_stats.psislw(-np.log(values))[1]
    assert tail_of(np.sort(values)[-TAIL_SIZE:], count).k == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("k", [0.0, 0.5, 1.0])
def test_k_is_the_true_shape_when_more_values_exist_than_were_kept(k):
    count = 2**21
    largest = np.sort(stats.genpareto(k).rvs(count, random_state=1))[-TAIL_SIZE:]
    stderr = (1 + k) / np.sqrt(TAIL_SIZE)
    assert abs(tail_of(largest, count).k - k) < 4 * stderr < 0.2


def test_equal_values_have_no_tail():
    assert not tail_of(np.ones(500), 500).exceeds(0.0)

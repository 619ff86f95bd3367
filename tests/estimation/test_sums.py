import math
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowqmc.estimation.sums import TAIL_SIZE, Sums, Tally

seeds = st.integers(0, 2**32 - 1)
REPLICATES, UNITS = 4, np.array([1.0, 1e3, 1e-3])


def points(seed, n):
    """Signed weights, deviations, and the replicate of each point."""
    rng = np.random.default_rng(seed)
    weights = rng.lognormal(size=n) * rng.choice([1, -1], n, p=[0.9, 0.1])
    return weights, UNITS[:, None] * rng.normal(size=(3, n)), np.sort(rng.integers(4, size=n))


def sums_of(weights, deviations, owners, log_scale=0.0, replicates=REPLICATES):
    scaled, centre = weights / math.exp(log_scale), np.zeros(len(UNITS))
    return Sums.of(log_scale, scaled, deviations.T, owners, replicates, centre, UNITS)


def assert_same(actual, expected):
    assert actual.log_scale == expected.log_scale
    for field in fields(Sums):
        pair = [getattr(sums, field.name) for sums in (actual, expected)]
        pair = map(np.sort, pair) if field.name.startswith("top") else pair
        np.testing.assert_allclose(*pair, rtol=1e-9, err_msg=field.name)


@given(seeds, st.integers(1, 50))
def test_sums_are_kept_for_each_replicate(seed, n):
    weights, deviations, owners = points(seed, n)
    sums, member = sums_of(weights, deviations, owners), owners == np.arange(REPLICATES)[:, None]
    np.testing.assert_allclose(sums.weight, member @ weights)
    np.testing.assert_allclose(sums.weighted, member @ (weights * deviations).T)
    assert sums.square_weight == pytest.approx(np.sum(weights**2))


@given(seeds, st.lists(st.floats(-200, 0), min_size=1, max_size=5), st.sampled_from([60, 5000]))
def test_pieces_on_any_scales_merge_into_the_whole(seed, log_scales, n):
    weights, deviations, owners = points(seed, n)
    merged, count = Sums.empty(REPLICATES, 3), len(log_scales)
    for start, log_scale in enumerate(log_scales):
        rows = slice(start, None, count)
        merged = merged.merged(sums_of(weights[rows], deviations[:, rows], owners[rows], log_scale))
    assert_same(merged, sums_of(weights, deviations, owners, max(log_scales)))
    assert len(merged.top_weights) == min(n, TAIL_SIZE)


@given(seeds)
def test_further_replicates_are_appended(seed):
    weights, deviations, owners = points(seed, 200)
    early = owners < 2
    first = sums_of(weights[early], deviations[:, early], owners[early], replicates=2)
    second = sums_of(weights[~early], deviations[:, ~early], owners[~early] - 2, replicates=2)
    assert_same(first.merged(second, 2), sums_of(weights, deviations, owners))


def test_nothing_merges_into_nothing():
    assert_same(Sums.empty(2, 3).merged(Sums.empty(2, 3)), Sums.empty(2, 3))


def test_tallies_add_up_and_keep_the_worst_point():
    mild = Tally(calls=3, invalid=1, worst_invalid_mass=0.1, worst_invalid_point=np.zeros(1))
    worst = Tally(calls=4, folded=2, worst_invalid_mass=0.5, worst_invalid_point=np.ones(1))
    for total in mild + worst, worst + mild:
        assert (total.calls, total.folded, total.invalid) == (7, 2, 1)
        assert total.worst_invalid_point == 1

"""Point sets: their structure, their randomization and their rates."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from flowqmc.points import MAX_POINTS, PointSet, cube_points, max_dimension
from flowqmc.points.cube import _cell_centres
from flowqmc.points.lattice import generating_vector

KINDS = get_args(PointSet)
NETS = ("sobol", "shifted_sobol")
FALSE_ALARM = 1e-4  # the chance that a statistical test fails a correct point set


def seeds(count):
    return [(7, replicate) for replicate in range(count)]


def digits(points, count=30):
    return np.ldexp(points, count).astype(np.int64)


def test_shifted_sobol_is_scipys_sequence_with_a_digital_shift():
    ours = digits(cube_points("shifted_sobol", 40, 0, 2**15, seeds(1))[0])
    scipys = digits(stats.qmc.Sobol(40, scramble=False).random(2**15))
    index = np.arange(2**15)
    np.testing.assert_array_equal((ours ^ ours[0])[index ^ (index >> 1)], scipys)


def test_the_scramble_reaches_the_last_digits():
    scrambled, shifted = (digits(cube_points(k, 3, 0, 4096, seeds(1))[0], 52) for k in NETS)
    assert len(np.unique(shifted[:, 0] % 16)) == 1
    assert all(len(np.unique(column % 16)) == 16 for column in scrambled.T)


@pytest.mark.parametrize("kind", NETS)
@pytest.mark.parametrize(("start", "m"), [(0, 1), (0, 6), (0, 11), (5 * 2**20, 8)])
def test_the_first_two_coordinates_put_one_point_in_every_elementary_box(kind, start, m):
    for points in cube_points(kind, 2, start, start + 2**m, seeds(3)):
        for k in range(m + 1):
            boxes = digits(points[:, 0], k) << (m - k) | digits(points[:, 1], m - k)
            np.testing.assert_array_equal(np.sort(boxes), np.arange(2**m))


@pytest.mark.parametrize("kind", [*NETS, "lattice"])
@pytest.mark.parametrize("m", [0, 3, 10])
def test_every_coordinate_is_stratified(kind, m):
    cells = digits(cube_points(kind, 256, 0, 2**m, seeds(2)), m)
    assert np.all(np.sort(cells, axis=1) == np.arange(2**m)[:, None])


@pytest.mark.parametrize("start", [0, 2**20 - 3, MAX_POINTS - 100])
def test_lattice_points_are_the_radical_inverse_times_the_generating_vector(start):
    origin = digits(cube_points("lattice", 256, 0, 1, seeds(1))[0], 52)
    points = digits(cube_points("lattice", 256, start, start + 100, seeds(1))[0], 52)
    mirrored = [int(f"{i:030b}"[::-1], 2) for i in range(start, start + 100)]
    expected = np.outer(mirrored, generating_vector().astype(np.int64)) % MAX_POINTS
    np.testing.assert_array_equal((points - origin) % 2**52, expected << 22)


def test_the_lattice_never_repeats_a_coordinate():
    vector = generating_vector()
    assert np.all(vector % 2 == 1)
    assert len(np.unique(vector)) == max_dimension("lattice") == 256


@pytest.mark.parametrize("m", range(6, 21))
def test_the_planar_lattice_has_no_short_dual_vector(m):
    # The Zaremba index is the least |h₁ h₂| with h₁ + h₂ z = 0 modulo n. The best z for one n
    # has about 0.3 n; a z picked blindly falls below n / 20 at over a third of these levels.
    n, z = 2**m, int(generating_vector()[1])
    h2 = np.arange(1, n)
    h1 = np.minimum(h2 * z % n, -h2 * z % n)
    assert np.min(h1 * h2) >= n / 20


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(dim=st.integers(1, 5), start=st.integers(0, 40_000), length=st.integers(0, 700))
def test_a_range_is_that_slice_of_a_full_run(kind, dim, start, length):
    full = cube_points(kind, dim, 0, 2**16, seeds(2))
    part = cube_points(kind, dim, start, start + length, seeds(2))
    np.testing.assert_array_equal(part, full[:, start : start + length])


@pytest.mark.parametrize("kind", KINDS)
def test_a_replicate_depends_only_on_its_own_seed(kind):
    batch = [(1,), (1, 0), (0, 1), (2**70, 3)]
    together = cube_points(kind, 3, 5, 50, batch)
    with ThreadPoolExecutor(2) as pool:
        apart = list(pool.map(lambda seed: cube_points(kind, 3, 5, 50, [list(seed)])[0], batch))
    np.testing.assert_array_equal(together, apart)
    assert len(np.unique(together)) == together.size


def test_the_extreme_words_stay_inside_the_cube():
    lowest, highest = _cell_centres(np.array([0, 2**64 - 1], dtype=np.uint64))
    assert lowest == 1 - highest == 2.0**-53


@pytest.mark.parametrize("kind", KINDS)
def test_each_point_is_uniform_over_randomizations(kind):
    points = cube_points(kind, 2, 0, 6, seeds(1000))
    for index in (0, 1, 5):
        cells = digits(points[:, index], 2) @ [4, 1]
        assert stats.chisquare(np.bincount(cells, minlength=16)).pvalue > FALSE_ALARM


@pytest.mark.parametrize("kind", KINDS)
def test_an_average_over_any_range_is_unbiased(kind):
    estimates = np.exp(cube_points(kind, 3, 3, 40, seeds(1000)).sum(axis=2)).mean(axis=1)
    assert abs(estimates.mean() - np.expm1(1) ** 3) < 4 * stats.sem(estimates) < 0.1


def fitted_rate(kind, integrand, dim):
    """The slope of log RMSE against log N, for an integrand whose integral is 1."""
    sizes = 2 ** np.arange(7, 14)
    values = integrand(cube_points(kind, dim, 0, sizes[-1], seeds(64))).prod(axis=2)
    errors = [np.sqrt(np.mean((values[:, :n].mean(axis=1) - 1) ** 2)) for n in sizes]
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


@pytest.mark.parametrize(
    ("kind", "steepest", "flattest"),
    [("random", -0.6, -0.4), ("shifted_sobol", -1.1, -0.9), ("lattice", -1.1, -0.9)],
)
def test_the_rate_on_a_smooth_integrand(kind, steepest, flattest):
    assert steepest < fitted_rate(kind, lambda u: 0.5 + u, dim=2) < flattest


def test_the_scramble_beats_the_shift_alone():
    # The RMSE is of order N^-3/2, but rare scrambles carry it, and a sample often falls faster.
    assert fitted_rate("sobol", lambda u: 0.5 + u, dim=2) < -1.15


@pytest.mark.parametrize("dim", [2, 3, 4])
def test_the_lattice_is_of_higher_order_on_a_smooth_periodic_integrand(dim):
    # Fourier coefficients fall like h^-4, and the error like N^-4 up to logarithms.
    assert fitted_rate("lattice", lambda u: 30 * (u * (1 - u)) ** 2, dim) < -2.5


@pytest.mark.parametrize("kind", KINDS)
def test_empty_requests_and_numpy_integers(kind):
    assert cube_points(kind, 2, 0, 0, seeds(3)).shape == (3, 0, 2)
    assert cube_points(kind, 2, 0, 8, []).shape == (0, 8, 2)
    points = cube_points(kind, *np.array([2, 3, 9]), np.array(seeds(2)))
    np.testing.assert_array_equal(points, cube_points(kind, 2, 3, 9, seeds(2)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("halton", 2, 0, 8), "choose from sobol"),
        (("sobol", 0, 0, 8), "dimensions; got 0"),
        (("lattice", 257, 0, 8), "1 to 256 dimensions"),
        (("sobol", 2, 8, 4), "start <= stop"),
        (("random", 2, -1, 4), "0 <= start"),
        (("lattice", 2, MAX_POINTS, MAX_POINTS + 1), "stop <= 1073741824"),
    ],
)
def test_impossible_requests_name_the_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        cube_points(*arguments, seeds(1))


def test_the_last_coordinates_and_late_points_are_scipys_too():
    dim, index = max_dimension("sobol"), 2**16 - 1
    origin, ours = (
        digits(cube_points("shifted_sobol", dim, i, i + 1, seeds(1))[0])
        for i in (0, index ^ (index >> 1))
    )
    scipys = stats.qmc.Sobol(dim, scramble=False).fast_forward(index).random(1)
    np.testing.assert_array_equal(ours ^ origin, digits(scipys))


def test_importing_loads_neither_jax_nor_scipy():
    code = "import sys, flowqmc.points; print({'jax', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"

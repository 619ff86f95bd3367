"""Finding and weighing the mass that a map misses, and what that does to its chances."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from flowqmc.estimation.first_look import look_at_outputs
from flowqmc.estimation.goal import Goal
from flowqmc.estimation.missed import MissedMass
from flowqmc.fitting.audit import audit, defended, measured
from flowqmc.fitting.laplace import Peak
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.search import Effort, ModeSearch
from flowqmc.fitting.selection import Judge
from flowqmc.fitting.widening import exploring
from flowqmc.maps.draws import Draws
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.outputs import Integrand

from .gaussians import assert_mean_is, density_of, round_density, round_mixture, unwidened

# A standard normal with a shoulder, where the map of the normal alone puts next to no points.
SHOULDER = 0.01
PARTS = [[0, 0, 0], [6.5, 0, 0]], [1.0, 0.7], [1 - SHOULDER, SHOULDER]
WHOLE, BULK = round_mixture(*PARTS), round_mixture([[0, 0, 0]])


@pytest.fixture(scope="module")
def density():
    return round_density(*PARTS)


def the_point_itself(density):
    return Integrand.examine(density.target, None, density.evaluate(np.zeros((4, density.dim))))


def search_of(pool):
    """One that has not yet been run, with starts of scale 3."""
    effort = Effort.of("quick", pool.density)
    return ModeSearch(pool.density, lambda n, rng: rng.normal(0, 3, (n, 3)), effort, pool.rng)


def missed_by(transport, pool):
    density = pool.density
    return MissedMass.of(transport, pool.draws, Draws.empty(3), density, the_point_itself(density))


def audited(density, transport, seed):
    """A pool of the map's own points, and what the audit finds from those."""
    pool = Pool(density, np.random.default_rng(seed))
    pool.sample(transport, 2048)
    return pool, audit(pool, transport, Draws.empty(density.dim), 20_000, 1e-3)


def test_missed_mass_is_found_and_weighed(density):
    transport, masses, centres = unwidened(BULK), [], []
    for seed in range(8):
        pool, particles = audited(density, transport, seed)
        assert np.median(particles.points[:, 0]) > 4
        patched = measured(pool, transport, particles, 10)
        assert patched.components[0] is BULK.components[0]
        missed = missed_by(transport, pool)
        masses.append([np.exp(missed.log_masses).sum(), -np.expm1(patched.log_masses[0])])
        centres.append(np.average(missed.outputs, axis=0, weights=np.exp(missed.log_masses)))
    assert_mean_is(masses, SHOULDER, 0.05 * SHOULDER)
    assert_mean_is(centres, PARTS[0][1], 0.05)


@pytest.mark.parametrize("kind", ["bend", "neck"])
def test_a_thin_end_is_followed_in_any_direction(kind):
    """The map is exact in the bulk. Along one oblique direction, the density leaves it."""
    dim, far, masses = 8, 3.4, []
    axes = stats.special_ortho_group.rvs(dim, random_state=0)

    def log_density(x):
        along, across = (x @ axes)[0], (x @ axes)[1:]
        beyond = jnp.logaddexp(0, 4 * (along - 2.7)) / 4
        shift, log_precision = (3 * beyond**2, 0.0) if kind == "bend" else (0.0, 2 * beyond)
        standard = (across - shift) * jnp.exp(log_precision)
        return (dim - 1) * log_precision - (along**2 + standard @ standard) / 2

    density, transport = density_of(log_density, dim), unwidened(round_mixture([np.zeros(dim)]))
    for seed in range(6):
        pool, particles = audited(density, transport, seed)
        measured(pool, transport, particles, 100)
        masses.append(pool.draws.weights @ (pool.draws.points @ axes[:, 0] > far))
    # The farthest end stays out of reach, for which the error bar allows a factor of two.
    assert np.all(np.abs(np.log(masses / stats.norm.sf(far))) < np.log(2))


def test_a_neck_is_followed_though_the_map_is_worse_elsewhere():
    """The neck holds the highest peak. A bend at the other end draws the other chains away."""
    dim, far, masses = 8, 3.4, []

    def log_density(x):
        log_precision = jnp.logaddexp(0, 8 * (x[0] - 3)) / 4
        standard = (x[1:] - jnp.logaddexp(0, -4 * (x[0] + 1.5)) / 2) * jnp.exp(log_precision)
        return (dim - 1) * log_precision - (x[0] ** 2 + standard @ standard) / 2

    density, transport = density_of(log_density, dim), unwidened(round_mixture([np.zeros(dim)]))
    top = 9.0 * np.eye(dim)[0]
    peak = Peak(Triangular.affine(top, np.eye(dim)), density.log_prob(top[None])[0], False)
    for seed in range(6):
        pool = Pool(density, np.random.default_rng(seed))
        pool.sample(transport, 2048)
        particles = audit(pool, transport, Draws.empty(dim), 20_000, 1e-3, [peak])
        measured(pool, transport, particles, 100)
        masses.append(pool.draws.weights @ (pool.draws.points[:, 0] > far))
    assert_mean_is(masses, stats.norm.sf(far), 0.15 * stats.norm.sf(far))


def test_mass_that_is_too_diffuse_for_a_peak_gets_a_wide_component():
    density, shares = round_density([[0, 0, 0]] * 2, [0.01, 3.0], [1.0, 1e-5]), []
    transport = unwidened(round_mixture([[0, 0, 0]], 0.01))
    for seed in range(8):
        pool = Pool(density, np.random.default_rng(seed))
        pool.sample(transport, 1024)
        mixture = defended(pool, transport, search_of(pool), 1024)
        shares.append(np.exp(mixture.log_masses[1]))
    assert_mean_is(shares, 1e-5, 1e-7)


def test_a_little_mass_far_away_is_not_lost_among_more_that_is_near():
    """Only some of the missed places have their outputs evaluated."""
    rng, far = np.random.default_rng(0), np.array([[1e5, 0, 0]])
    wide = round_density([[0, 0, 0], PARTS[0][1], far[0]], [1.0, 0.7, 1.0], [1, SHOULDER, 1e-11])
    pool = Pool(wide, rng)
    pool.sample(exploring(round_mixture(*PARTS)), 2**14)
    draws = Draws.joined([pool.draws, Draws(far, wide.log_prob(far), np.log([1e-11]))])
    missed = MissedMass.of(unwidened(BULK), draws, Draws.empty(3), wide, the_point_itself(wide))
    is_far = missed.outputs[:, 0] > 1e4
    assert np.exp(missed.log_masses[is_far]).tolist() == [pytest.approx(1e-11, rel=1e-6)]


@pytest.mark.parametrize("seed", range(3))
def test_an_exact_map_misses_nothing(density, seed):
    transport = unwidened(WHOLE)
    pool, particles = audited(density, transport, seed)
    assert not len(particles)
    pool.sample(exploring(WHOLE), 2048)
    assert not len(missed_by(transport, pool).chances)


@pytest.mark.parametrize("goal", [Goal.of(1e-3, None, None), Goal.of(None, None, 4096)], ids=str)
def test_a_map_that_misses_mass_loses_though_its_pilot_looks_better(density, goal):
    rng, integrand = np.random.default_rng(0), the_point_itself(density)
    narrow, covering = unwidened(BULK), exploring(round_mixture(PARTS[0], 1.5, PARTS[2]))
    pool, reference = Pool(density, rng), look_at_outputs(density, integrand, covering)
    judge = Judge(density, integrand, reference, goal, rng, search_of(pool))
    pool.sample(covering, 4096)
    missing, whole = (judge.tried(transport, pool, 256) for transport in (narrow, covering))
    assert goal.excess(missing.pilot.scatter) < goal.excess(whole.pilot.scatter)
    assert whole.bias == 0
    assert missing.bias > 1
    assert whole.beats(missing)
    assert not missing.beats(whole)
    assert not whole.beats(whole._replace(work=1.05 * whole.work))  # within the noise of pilots

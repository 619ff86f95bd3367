"""Strata, their flows and their bases, on maps that were not fitted to anything."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from flowqmc.fields.discrete import DiscreteMap
from flowqmc.fields.ridge import RidgeNetwork
from flowqmc.fitting.component_fit import Shapes, fit_component
from flowqmc.fitting.widening import fitted_bases
from flowqmc.maps.base import Base
from flowqmc.maps.draws import Draws
from flowqmc.maps.latent_flow import LatentFlow
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import Transport
from flowqmc.maps.triangular import Triangular
from flowqmc.points import cube_points

seeds = st.integers(0, 2**32 - 1)


def random_transport(rng, dim, masses):
    roots = 1.5 * np.eye(dim) + rng.uniform(-0.3, 0.3, (len(masses), dim, dim))
    components = [Triangular.affine(rng.normal(size=dim), root) for root in roots]
    bases = [Base.standard("logistic", dim).widened(1.5)] * len(masses)
    return Transport.over(Mixture.of(components, np.log(masses)), bases)


def curved_component(rng, centre):
    z = rng.normal(size=(2000, 3))
    points = centre + z + np.outer(z[:, 0] ** 2, [0, 0.5, 0])
    draws = Draws(points, stats.norm.logpdf(z).sum(axis=1), np.zeros(len(z)))
    component = fit_component(Triangular.affine(centre, np.eye(3)), draws, Shapes(0.01, None))
    assert not component.is_affine
    return component


def with_random_flow(transport, rng):
    """A flow on two of three directions, behind a reflection."""
    network = RidgeNetwork(2, key=jax.random.key(0), width=8)
    network = jax.tree.map(lambda a: a + np.float32(0.2 * rng.normal(size=a.shape)), network)
    matrix = stats.special_ortho_group.rvs(3, random_state=rng) * [-1, 1, 1]
    flow = LatentFlow(DiscreteMap.uniform(network, 8), matrix, rng.normal(size=3), 2)
    return replace(transport, strata=(replace(transport.strata[0], flow=flow),))


@given(st.lists(st.floats(1e-12, 1), min_size=1, max_size=20))
def test_the_shares_of_the_strata_are_powers_of_two_that_sum_to_one(masses):
    transport = random_transport(np.random.default_rng(0), 1, masses)
    shares = np.array([2.0**-stratum.depth for stratum in transport.strata])
    assert shares.sum() == 1
    assert shares[np.argmax(masses)] >= shares.max() / 2
    assert transport.fewest_points == 1 / shares.min() <= 32 * len(masses)


@given(seeds, st.sampled_from([1.0, 1e3, 1e200]), st.sampled_from([3, 12]), st.booleans())
def test_responsibilities_sum_to_one_however_far_out(seed, distance, count, balanced):
    rng = np.random.default_rng(seed)
    transport = replace(random_transport(rng, 2, 0.5 ** np.arange(count)), balanced=balanced)
    points = distance * rng.normal(size=(10, 2))
    shares = np.exp([transport.log_responsibility(k, points) for k in range(count)])
    np.testing.assert_allclose(shares.sum(axis=0), 1)


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_many_components_at_once_agree_with_each_alone(offset, monkeypatch):
    monkeypatch.setattr("flowqmc.maps.mixture._BLOCK_NUMBERS", 1000)  # several blocks
    rng, count = np.random.default_rng(0), 20
    centres = offset + 5 * rng.normal(size=(count, 3))
    roots = 1.5 * np.eye(3) + rng.uniform(-0.3, 0.3, (count, 3, 3))
    components = [
        Triangular.affine(centre, root, rng.permutation(3))
        for centre, root in zip(centres, roots, strict=True)
    ]
    components[7] = curved_component(rng, centres[7])
    mixture = Mixture.of(components, rng.normal(size=count))
    points = offset + 5 * rng.normal(size=(100, 3))
    terms = np.array([c.log_prob(points) for c in components]) + mixture.log_masses[:, None]
    shares = special.log_softmax(terms, axis=0)

    np.testing.assert_allclose(mixture.log_terms(points), terms, atol=1e-10)
    np.testing.assert_allclose(mixture.log_prob(points), special.logsumexp(terms, axis=0))
    np.testing.assert_array_equal(mixture.most_responsible(points)[0], terms.argmax(axis=0))
    for index, (rows, own) in enumerate(mixture.responsibilities(points, -10)):
        np.testing.assert_array_equal(rows, np.flatnonzero(shares[index] > -10))
        np.testing.assert_allclose(own, shares[index, rows], atol=1e-9)
        np.testing.assert_allclose(mixture.log_responsibility(index, points)[rows], own, atol=1e-9)


@settings(max_examples=20)
@given(seeds, st.sampled_from([[1.0], [0.5, 0.5], [0.8, 0.15, 0.05]]), st.booleans())
def test_the_weights_of_any_strata_sum_to_the_mass(seed, masses, balanced):
    transport, n = random_transport(np.random.default_rng(seed), 2, masses), 2**14
    transport = replace(transport, balanced=balanced)
    total = 0.0
    for index, stratum in enumerate(transport.strata):
        mapped = transport.push(
            index, cube_points("lattice", 2, 0, n >> stratum.depth, [(seed,)])[0]
        )
        total += np.exp(mapped.log_weights(stats.norm.logpdf(mapped.points).sum(axis=1))).sum() / n
    assert total == pytest.approx(1, abs=1e-4)


@settings(max_examples=10)
@given(seeds, st.booleans())
def test_a_stratums_factor_is_its_jacobian_and_pull_undoes_push(seed, flowing):
    rng = np.random.default_rng(seed)
    transport, cube = random_transport(rng, 3, [1.0]), rng.uniform(0.01, 0.99, (8, 3))
    transport = with_random_flow(transport, rng) if flowing else transport
    mapped = transport.push(0, cube)
    columns = [
        (transport.push(0, cube + h).points - transport.push(0, cube - h).points) / 2e-6
        for h in 1e-6 * np.eye(3)
    ]
    log_jacobian = np.linalg.slogdet(np.stack(columns, axis=2))[1]
    np.testing.assert_allclose(mapped.log_factor, log_jacobian, atol=1e-6)
    assert np.all(mapped.sign == 1)
    np.testing.assert_allclose(transport.pull(0, mapped.points)[0], mapped.latent, atol=1e-8)
    np.testing.assert_allclose(transport.log_point_density(mapped.points), -log_jacobian, atol=1e-6)


def test_only_the_direction_that_needs_it_is_widened():
    rng, scales = np.random.default_rng(0), np.array([1.0, 3.0])
    points = scales * rng.normal(size=(20_000, 2))
    draws = Draws(points, stats.norm.logpdf(points, 0, scales).sum(axis=1), np.zeros(len(points)))
    mixture = Mixture.of([Triangular.affine(np.zeros(2), np.eye(2))])
    transport = Transport.over(mixture, [Base.standard("normal", 2)])
    (base,) = fitted_bases(transport, draws, "normal", 4096)
    one_sd = base.from_cube(np.full((1, 2), stats.norm.cdf(1)))[0][0]
    np.testing.assert_allclose(one_sd, scales, rtol=0.15)

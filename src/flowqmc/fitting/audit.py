"""Looking for mass that a map misses, with points that the map did not make.

A map cannot learn of such mass from its own points. Chains under the density itself can, when they
are confined to places that the map reaches ever more rarely. They understate what they find, so a
few rounds of importance sampling around them measure it; where those fail, their own word stands.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from flowqmc.estimation.missed import usual_log_weight
from flowqmc.fitting import mixture_fit
from flowqmc.fitting.adaptation import round_size
from flowqmc.fitting.chains import Chains
from flowqmc.fitting.component_fit import covering, needed_size
from flowqmc.fitting.laplace import Peak
from flowqmc.fitting.pool import Pool
from flowqmc.fitting.search import ModeSearch
from flowqmc.fitting.triangular_fit import moment_gaussian
from flowqmc.fitting.widening import exploring
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import Transport
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.density import LogDensity, affordable
from flowqmc.weights import from_logs

Score = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Maps points and their log densities to the values that subset simulation raises."""

SURVIVING_SHARE = 0.2

_FIRST_SHARE = 0.05  # of the mass, with the highest scores, from which chains start
_MOST_NEW_COMPONENTS = 4
_MOST_MEASURING_ROUNDS = 8


def subset_simulation(
    chains: Chains, guide: Mixture, score: Score, sweeps: int, highest: float = math.inf
) -> Iterator[float]:
    """Move `chains` above ever higher levels of `score`, up to `highest`; yield each level."""
    level = float(score(chains.points, chains.log_density).min())
    while True:
        chains.move(guide, sweeps, lambda *state, level=level: score(*state) >= level)
        yield level
        scores = score(chains.points, chains.log_density)
        level = min(float(np.quantile(scores, 1 - SURVIVING_SHARE, method="lower")), highest)
        survivors = np.flatnonzero(scores >= level)
        chains.restart_at(np.resize(chains.rng.permutation(survivors), len(scores)))


def audit_size(density: LogDensity, points: float) -> float:
    """The evaluations that an audit is worth, after this fit and ahead of so many `points`."""
    least = affordable(density, 300 * (density.dim + 8), 6)
    return min(
        max(least, min(max(points / 16, density.budget.evaluations / 6), 6 * least)),
        min(density.budget.evaluations_left / 3, density.budget.granted / 12),
    )


def audit(
    pool: Pool,
    transport: Transport,
    sightings: Draws,
    evaluations: float,
    tolerance: float,
    peaks: Sequence[Peak] = (),
) -> Draws:
    """Points of the pool's density to which `transport` would give unusually large weights.

    Their own weights are subset simulation's estimate of the mass there, which tends to be low.

    Args:
        sightings: points from elsewhere that may lie in such places.
        evaluations: about how many to spend.
        tolerance: a hundredth of this is the least mass that is looked for.
        peaks: those that the search found.
    """
    density, draws, plain = pool.density, pool.draws.thinned(8192), transport.without_flows()

    def log_weights(points: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        return log_density + transport.reach(points).log_factor - log_usual

    def excess(points: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        """Over the unwidened mixture. It grows where a ridge bends away, or a funnel narrows."""
        return log_density - transport.mixture.log_prob(points)

    def remoteness(points: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        """This goes on outwards where a bump or a covered tail would hold the excess."""
        log_factor, rarity = plain.reach(points)
        return rarity + np.logaddexp(0, log_density + log_factor - log_usual)

    def height(points: np.ndarray, log_density: np.ndarray) -> np.ndarray:
        """This goes down a neck that the map follows closely for a while, and then not at all."""
        return log_density

    log_usual = usual_log_weight(draws, transport.reach(draws.points))
    scores = [excess, remoteness]
    if peaks:
        top = max(peaks, key=lambda peak: peak.height).gaussian.centre[None]
        if log_weights(top, density.log_prob(top))[0] > 1:
            scores.append(height)
    levels = int(np.clip(math.log(tolerance / 100) / math.log(SURVIVING_SHARE), 3, 7))
    # Chains mix sooner in few dimensions, and many short ones take fewer batches than a few long.
    sweeps = int(np.clip(evaluations / (levels * 5 * 16), 1, min(3 + density.dim // 2, 12)))
    count = int(np.clip(evaluations / (levels * 5 * sweeps), 16, 256))
    found = []
    for score in scores:
        found += _climbed(pool, draws, transport.mixture, score, count, levels, sweeps)
    sightings = sightings.take(log_weights(sightings.points, sightings.log_density) > 1)
    if len(sightings):
        starts = sightings.resampled(count, pool.rng).points
        chains = Chains(density, starts, pool.rng, with_gradients=False)
        next(subset_simulation(chains, transport.mixture, excess, sweeps))
        found.append(replace(chains.draws, log_weights=np.full(count, -np.inf)))
    particles = Draws.joined(found)
    return particles.take(log_weights(particles.points, particles.log_density) > 0.5)


def measured(pool: Pool, transport: Transport, particles: Draws, harmful: float) -> Mixture | None:
    """Sample around what an audit found, so that the pool weighs it.

    Returns the mixture with components added for that mass, if there is any. Weights count for
    more the larger they are, up to `harmful` times the mean.
    """
    mixture = transport.mixture
    size = round_size(pool.density, mixture.take([0]))
    equal = replace(particles, log_weights=np.zeros(len(particles)))
    added, log_mass = _around(equal, covering(pool.draws)), -5.0
    pool.add_particles(particles)
    for turn in range(_MOST_MEASURING_ROUNDS):
        shares = np.append(np.exp(mixture.log_masses) / 3, np.full(len(added), 1 / len(added)))
        pool.sample(exploring(mixture.joined(added, log_mass), shares), size)
        draws = pool.draws.thinned(16384)
        reach = transport.reach(draws.points)
        log_weights = draws.log_density + reach.log_factor
        rows = np.flatnonzero(log_weights > usual_log_weight(draws, reach))
        if not len(rows):
            return None
        excess = draws.take(rows)
        before, log_mass = log_mass, min(excess.log_mass - draws.log_mass, -1e-3)
        excess = excess.times(np.minimum(log_weights[rows] - draws.log_mass - math.log(harmful), 0))
        parts = [
            part if part.effective_size > needed_size(mixture.dim) else mixture_fit.tempered(part)
            for part in mixture_fit.parts_of(added, excess)
        ]
        added = mixture_fit.pruned(mixture_fit.refit(added, excess, parts=parts), excess)
        # What is found may be the mouth of something larger.
        if turn and not (log_mass > before + 0.3 or excess.effective_size < mixture.dim):
            break
    return mixture.joined(added, log_mass - math.log(-math.expm1(log_mass)))


def defended(pool: Pool, transport: Transport, search: ModeSearch, size: float) -> Mixture | None:
    """Sample as widely as the search's starts lie, for mass too diffuse or too low to have shown.

    The search climbs from the heaviest finds. Returns the mixture with one wide component added
    for that mass, if there is any.
    """
    starts = search.scatter(512, pool.rng)
    wide = Mixture.of([covering(Draws(starts, *np.zeros((2, len(starts)))))])
    (own,) = pool.sample(exploring(wide), 2 ** int(math.log2(max(size, 16))))
    draws = pool.draws.thinned(8192)
    own = own.take(own.log_weights > draws.log_mass + mixture_fit.NEGLIGIBLE_LOG_MASS)
    if not len(own):
        return None
    log_weights = own.log_density + transport.reach(own.points).log_factor
    excess = own.take(log_weights > usual_log_weight(draws, transport.reach(draws.points)))
    if not len(excess):
        return None
    if search.density is pool.density:
        search.ascend_from(excess.take(np.argsort(-excess.log_weights)[:16]), 4)
    return transport.mixture.joined(wide, min(excess.log_mass - draws.log_mass, 0))


def _climbed(
    pool: Pool, draws: Draws, guide: Mixture, score: Score, count: int, levels: int, sweeps: int
) -> list[Draws]:
    """The states of `count` chains at each level, weighted for the mass up to the next level."""
    order = np.argsort(-score(draws.points, draws.log_density), kind="stable")
    outer = draws.take(order[: np.searchsorted(np.cumsum(draws.weights[order]), _FIRST_SHARE) + 1])
    chances = from_logs(outer.log_weights / 2)  # these favour the tails
    rows = pool.rng.choice(len(outer), count, p=chances)
    chains = Chains(pool.density, outer.points[rows], pool.rng, with_gradients=False)
    chains.log_weights = outer.log_weights[rows] - np.log(count * chances[rows])
    states: list[Draws] = []
    for level in islice(subset_simulation(chains, guide, score, sweeps), levels):
        if states:
            last = states[-1]
            is_left = score(last.points, last.log_density) < level
            states[-1] = replace(last, log_weights=np.where(is_left, last.log_weights, -np.inf))
        states.append(chains.draws)
    return states


def _around(particles: Draws, bulk: Triangular) -> Mixture:
    """Gaussians around clusters of particles. Those are related, so `bulk` lends its shape."""

    def gaussian(part: Draws) -> Triangular:
        shape = bulk
        for _ in range(4):  # each pass keeps less of it, or a neck would be far too wide
            shape = moment_gaussian(part.points, part.weights, shape, related=4)
        return shape

    dim = particles.points.shape[1]
    mixture = Mixture.of([bulk])
    count = int(np.clip(len(particles) / (2 * needed_size(dim)), 1, _MOST_NEW_COMPONENTS))
    if count > 1:
        mixture = mixture_fit.resized(particles, count)
    parts = [part for part in mixture_fit.parts_of(mixture, particles) if part.effective_size]
    return Mixture.of(map(gaussian, parts))

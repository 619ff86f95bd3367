"""A mixture fitted to short chains: the start where Laplace's approximation is a poor guide."""

import math

import numpy as np

from flowqmc.fitting import mixture_fit
from flowqmc.fitting.chains import Chains
from flowqmc.fitting.component_fit import AFFINE, Shapes, covering, fit_component
from flowqmc.fitting.triangular_fit import moment_gaussian
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.targets.density import LogDensity, is_costly

_STAGES = 4
_STATES_PER_STAGE = 6


def from_chains(
    density: LogDensity,
    sources: list[Draws],
    length: int,
    width: int,
    shapes: Shapes,
    rng: np.random.Generator,
) -> Mixture:
    """Run chains from equally many points of each source, in stages that refit their guide.

    `length` and `width` are factors on the usual numbers of steps and of chains.
    """
    count = (48 + 3 * density.dim) * max(width, 1 if is_costly(density) else 2)
    starts = [source.resampled(count // len(sources), rng).points for source in sources]
    chains = Chains(density, np.vstack(starts), rng, with_gradients=True)
    sweeps = length * math.ceil((8 + density.dim) / (6 + 6 * density.differentiable))
    guide = Mixture.of([covering(chains.draws)])
    for stage in range(_STAGES):
        states = []
        for _ in range(_STATES_PER_STAGE):
            chains.move(guide, sweeps)
            states.append(chains.draws)
        guide = clustered(states[3 * (stage < 2) :], shapes if stage else AFFINE)
    return guide


def clustered(states: list[Draws], shapes: Shapes) -> Mixture:
    """A mixture for successive states of some chains, with as many components as suit them.

    Those are counted on three chains in four, by the likelihood of the others.
    """
    is_held_out = np.arange(len(states[0])) % 4 == 3
    kept = [state.take(~is_held_out) for state in states]
    held_out = Draws.joined([state.take(is_held_out) for state in states])

    def likelihood(mixture: Mixture) -> float:
        log_probs = mixture.log_prob(held_out.points)
        return float(np.mean(np.maximum(log_probs, np.median(log_probs) - 20 - mixture.dim)))

    single = Mixture.of([fit_component(covering(Draws.joined(kept)), Draws.joined(kept), shapes)])
    best, to_beat, count = 1, likelihood(single), 2
    while count <= min(mixture_fit.MANY_COMPONENTS, len(kept[0]) / 4):
        if (value := likelihood(_around_clusters(kept, count))) > to_beat + 0.15 * math.log2(
            count / best
        ):
            best, to_beat = count, value
        count *= 2
    return single if best == 1 else _around_clusters(states, best)


def _around_clusters(states: list[Draws], count: int) -> Mixture:
    """Gaussians around the k-means clusters of the chains, in the metric of their own moves."""
    draws, paths = Draws.joined(states), np.array([state.points for state in states])
    means, local = paths.mean(axis=0), covering(draws)
    if len(states) > 1:
        moves = local.centre + (paths - means).reshape(len(draws), -1)
        local = moment_gaussian(moves, draws.weights, local)
    labels = np.tile(_k_means(local.whiten(means), count), len(states))
    clusters = [draws.take(labels == label) for label in np.unique(labels)]
    gaussians = (moment_gaussian(c.points, c.weights, local, len(states)) for c in clusters)
    return Mixture.of(gaussians, [cluster.log_mass for cluster in clusters])


def _k_means(points: np.ndarray, count: int) -> np.ndarray:
    """Labels by Lloyd's method. Each seed is the farthest point, so no small cluster is lost."""
    labels, distances = np.zeros(len(points), int), ((points - points[0]) ** 2).sum(axis=1)
    for label in range(1, count):
        new = ((points - points[np.argmax(distances)]) ** 2).sum(axis=1)
        labels, distances = np.where(new < distances, label, labels), np.minimum(new, distances)
    for _ in range(8):
        centres = np.array([points[labels == label].mean(axis=0) for label in np.unique(labels)])
        labels = np.argmin((centres**2).sum(axis=1) - 2 * points @ centres.T, axis=1)
    return labels

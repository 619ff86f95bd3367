"""Sharing a weighted sample out among the modes that the search found."""

import numpy as np

from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture


def mode_shares(modes: Mixture, mixture: Mixture, draws: Draws) -> np.ndarray:
    """Each mode's share of the weight, by the components of the `mixture` that covers them.

    Laplace's Gaussians are a poor guide far from their modes, so they only part the modes that lie
    in one component.
    """
    homes = mixture.most_responsible(np.array([mode.centre for mode in modes.components]))[0]
    owners = _linked(mixture, homes)[mixture.most_responsible(draws.points)[0]]
    shares = np.zeros(len(modes))
    for home in np.unique(owners):
        own, rows = np.flatnonzero(homes == home), owners == home
        nearest = modes.take(own).most_responsible(draws.points[rows])[0]
        shares[own] = np.bincount(nearest, draws.weights[rows], len(own))
    return shares


def _linked(mixture: Mixture, homes: np.ndarray) -> np.ndarray:
    """For each component, the one of `homes` that it reaches from neighbour to neighbour."""
    roots = np.full(len(mixture), -1)
    roots[homes] = homes
    if len(homeless := np.flatnonzero(roots < 0)):
        origin = np.zeros((1, mixture.dim))
        middles = np.vstack([mixture.components[k].forward(origin)[0] for k in homeless])
        closeness = mixture.log_terms(middles)
        for _ in homeless:
            links = np.where((roots >= 0)[:, None] & (roots[homeless] < 0), closeness, -np.inf)
            neighbour, column = np.unravel_index(np.argmax(links), links.shape)
            roots[homeless[column]] = roots[neighbour]
    return roots

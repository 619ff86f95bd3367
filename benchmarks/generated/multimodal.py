"""Random NumPy likelihoods under proper priors, in which each mode's share is known exactly."""

import itertools
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy import spatial, special

from benchmarks.generated import integrands, priors, truth
from benchmarks.generated.draws import log_uniform, log_uniform_integer
from benchmarks.generated.families import searches
from benchmarks.generated.families.mixtures import Mixture
from benchmarks.generated.model import Model
from benchmarks.generated.placement import Placement
from benchmarks.generated.problem import Problem

NOTABLE_SHARE = 0.02


@dataclass(frozen=True)
class Modes:
    """`membership(z)` has a column for each mode, and its expectation is `shares`."""

    shares: np.ndarray
    membership: Callable


def generate_multimodal(kind, seed):
    """A `Problem` and its `Modes`, of which at least two have a notable share."""
    rng = np.random.default_rng([zlib.crc32(f"multimodal {kind}".encode()), seed])
    build, *dims = KINDS[kind]
    dim = log_uniform_integer(rng, *dims)
    while True:
        model, modes = build(rng, dim)
        if np.sum(modes.shares >= NOTABLE_SHARE) >= 2:
            placement = Placement.draw(rng, model)
            point = integrands.point(rng, model, placement)
            return Problem(model, placement, point, "numpy"), modes


def _mixture(rng, dim):
    # Some basins are to be near the limit: here, 4 of a nested sampler's 2,000 live points.
    mixture = Mixture.draw(rng, dim, count=rng.integers(3, 9), least_basin=0.002)
    modes = Modes(mixture.shares, lambda z: special.softmax(mixture.log_components(z, np), axis=1))
    return mixture.in_box(rng), modes


def _search(build, rng, dim):
    """A mode is an interval of the searched parameter, around one peak."""
    model = build(rng, dim, rivals=rng.integers(1, 4))
    nodes, shares = model.truth.profile
    is_high = np.r_[False, shares > 1e-5 * shares.max(), False]
    peaks = np.flatnonzero(np.diff(is_high)).reshape(-1, 2)
    lower, upper = np.sort(nodes[peaks - [0, 1]], axis=1).T
    peak_shares = np.array([shares[start:stop].sum() for start, stop in peaks])
    return model, Modes(peak_shares, lambda z: (lower <= z[:, :1]) & (z[:, :1] <= upper))


def _label_switching(rng, dim):
    """The centres of unlabelled clusters. The evidence is a sum over the data's assignments."""
    count = rng.integers(min(3, dim), min(4, dim) + 1)
    axes, prior_sd = dim // count, log_uniform(rng, 15, 50)
    centres = rng.normal(0, prior_sd, (count, axes))
    while spatial.distance.pdist(centres).min() < 8:
        centres = rng.normal(0, prior_sd, (count, axes))
    y = rng.normal(np.repeat(centres, 9 // count, axis=0))
    constant = -len(y) * (np.log(count) + axes * truth.LOG_2PI / 2)

    def log_likelihood(z, xp):
        means = z.reshape(*z.shape[:-1], count, 1, axes)
        log_terms = -xp.sum((y - means) ** 2, axis=-1) / 2
        return constant + xp.sum(xp.logaddexp.reduce(log_terms, axis=-2), axis=-1)

    assigned = np.eye(count)[list(itertools.product(range(count), repeat=len(y)))]
    gram = assigned.sum(axis=1).repeat(axes, axis=1)[:, None] * np.eye(count * axes)
    sums = (assigned.mT @ y).reshape(len(assigned), -1)
    log_fits, *moments = truth.linear_posterior(gram, sums, 0.0, prior_sd)
    exact = truth.of_normals(constant - np.sum(y**2) / 2 + log_fits, *moments)
    chosen = [priors.normal(0, prior_sd)] * (count * axes)

    peaks = np.array([np.ravel(order) for order in itertools.permutations(centres)])
    equal = np.full(len(peaks), 1 / len(peaks))  # by symmetry
    modes = Modes(equal, lambda z: np.eye(len(peaks))[spatial.KDTree(peaks).query(z)[1]])
    return Model(f"{count} unlabelled clusters", log_likelihood, exact, priors=chosen), modes


KINDS = {
    "small_mixture": (_mixture, 2, 4),
    "large_mixture": (_mixture, 5, 10),
    "period": (partial(_search, searches.period), 4, 6),
    "narrow_event": (partial(_search, searches.narrow_event), 2, 6),
    "label_switching": (_label_switching, 3, 10),
}

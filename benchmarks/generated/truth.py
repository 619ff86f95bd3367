"""What is known exactly about a distribution, and the ways in which that is built up."""

from dataclasses import dataclass, field

import numpy as np
from scipy import linalg, special

from benchmarks.generated.marginals import NormalMixture, Shape, log_normal_mass

LOG_2PI = np.log(2 * np.pi)


@dataclass(frozen=True)
class Truth:
    """The evidence and the first two moments.

    Attributes:
        marginals: by coordinate, for those whose whole distribution is known.
        profile: the nodes and shares of the quadrature over the first coordinate, if there was one.
    """

    log_evidence: float
    mean: np.ndarray
    covariance: np.ndarray
    marginals: dict = field(default_factory=dict)
    profile: tuple | None = None


def of_shape(log_density):
    shape = Shape(log_density)
    nodes, log_masses = shape.rule
    shares = special.softmax(log_masses)
    mean = shares @ nodes
    variance = shares @ (nodes - mean) ** 2
    return Truth(shape.log_mass, np.array([mean]), np.array([[variance]]), {0: shape})


def of_normals(log_masses, means, covariances):
    """A mixture of normals: a finite one, or a quadrature over what the rest is normal given."""
    log_shares = special.log_softmax(log_masses)
    scales = np.sqrt(np.einsum("nii->in", covariances))
    marginals = {k: NormalMixture(log_shares, means[:, k], s) for k, s in enumerate(scales)}
    return Truth(special.logsumexp(log_masses), *_pooled(log_shares, means, covariances), marginals)


def of_normal(log_evidence, mean, covariance):
    return of_normals(np.array([log_evidence]), mean[None], covariance[None])


def of_standard_normal(dim):
    """Of exp(-|z|²/2)."""
    return of_normal(dim / 2 * LOG_2PI, np.zeros(dim), np.eye(dim))


def of_truncated_normals(log_masses, locs, scales, bounds, nodes=None):
    """A mixture of products of normals, with masses `log_masses` before `bounds` cut them.

    With `nodes`, the index of the mixture is itself a coordinate, and comes first.
    """
    locs, scales = np.broadcast_arrays(locs, scales)
    ends = (np.transpose(bounds)[:, None] - locs) / scales
    log_kept = log_normal_mass(*ends)
    heights = np.exp(-(ends**2) / 2 - LOG_2PI / 2 - log_kept)
    first = heights[0] - heights[1]
    second = 1 - np.diff(np.where(np.isfinite(ends), ends, 0) * heights, axis=0)[0]
    means, variances = locs + scales * first, scales**2 * (second - first**2)

    log_masses = log_masses + log_kept.sum(axis=1)
    log_shares = special.log_softmax(log_masses)
    marginals = {
        k + (nodes is not None): NormalMixture(log_shares, locs[:, k], scales[:, k], *pair)
        for k, pair in enumerate(bounds)
    }
    if nodes is not None:
        means, variances = np.c_[nodes, means], np.c_[np.zeros_like(nodes), variances]
    covariances = variances[:, None] * np.eye(means.shape[1])
    return Truth(special.logsumexp(log_masses), *_pooled(log_shares, means, covariances), marginals)


def normal_given(nodes, log_masses, means, covariances):
    """The first coordinate takes the values `nodes`, and the rest are normal given it."""
    rest = of_normals(log_masses, means, covariances)
    log_shares = special.log_softmax(log_masses)
    padded = np.pad(covariances, [(0, 0), (1, 0), (1, 0)])
    moments = _pooled(log_shares, np.c_[nodes, means], padded)
    marginals = {k + 1: marginal for k, marginal in rest.marginals.items()}
    return Truth(rest.log_evidence, *moments, marginals, (nodes, np.exp(log_shares)))


def independent(blocks):
    """The product of the blocks' densities, with their coordinates in order."""
    starts = np.cumsum([0] + [len(block.mean) for block in blocks]).tolist()
    return Truth(
        sum(block.log_evidence for block in blocks),
        np.concatenate([block.mean for block in blocks]),
        linalg.block_diag(*(block.covariance for block in blocks)),
        {starts[i] + k: m for i, block in enumerate(blocks) for k, m in block.marginals.items()},
    )


def linear_posterior(gram, projection, prior_mean, prior_sd):
    """For each row, the log evidence, mean and covariance of b under independent normal priors.

    The log likelihood is b·projection - b·gram·b / 2.
    """
    prior_precision = np.broadcast_to(np.power(prior_sd, -2.0), projection.shape[-1:])
    precision = gram + np.diag(prior_precision)
    covariances, natural = np.linalg.inv(precision), projection + prior_precision * prior_mean
    means = np.linalg.solve(precision, natural[..., None])[..., 0]
    log_ratio = np.log(prior_precision).sum() - np.linalg.slogdet(precision)[1]
    fit = (means * natural).sum(axis=-1) - (prior_precision * prior_mean**2).sum()
    return (log_ratio + fit) / 2, means, covariances


def _pooled(log_shares, means, covariances):
    """The laws of total expectation and covariance."""
    shares = np.exp(log_shares)
    mean = shares @ means
    between = (means - mean).T * shares @ (means - mean)
    return mean, between + np.tensordot(shares, covariances, 1)

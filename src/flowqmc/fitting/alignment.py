"""Turning affine components so that the outputs depend on the first coordinates of the cube.

A Gaussian looks the same from every side, but a point set does not: it is at its best in its first
coordinates. An integrand that varies in only a few directions then converges as if it had no more.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from flowqmc.estimation.run import Run
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.triangular import standard_log_prob
from flowqmc.targets.batches import outputs_in_tasks

GRADIENT_POINTS = 64  # each takes one more evaluation for every coordinate

_STEP = 1e-4
_ACTIVE_SHARE = 0.01  # of the largest eigenvalue


class Aligned(NamedTuple):
    """A turned mixture, and the number of leading directions that matter in any component."""

    mixture: Mixture
    active: int


def aligned(run: Run, rng: np.random.Generator) -> Aligned:
    """The run's mixture, whose components must be affine, in the order of its active subspaces."""
    mixture, components, active = run.transport.mixture, [], 1
    for index, component in enumerate(mixture.components):
        gradients = _gradients(run, index, rng)
        sizes, directions = np.linalg.eigh(gradients.T @ gradients)
        components.append(component.turned(directions[:, ::-1]))
        active = max(active, int(np.sum(sizes > _ACTIVE_SHARE * sizes[-1])))
    return Aligned(replace(mixture, components=tuple(components)), active)


def _gradients(run: Run, index: int, rng: np.random.Generator) -> np.ndarray:
    """Those of the terms of one component's sums, by differences; a row for each point and term."""
    dim = run.transport.dim
    centres = rng.normal(size=(GRADIENT_POINTS, 1, dim))
    z = (centres + _STEP * np.eye(dim + 1, dim)).reshape(-1, dim)
    terms = _terms(run, index, z).reshape(GRADIENT_POINTS, dim + 1, -1)
    gradients = (terms[:, :-1] - terms[:, -1:]).swapaxes(1, 2) / _STEP
    return np.nan_to_num(gradients.reshape(-1, dim), posinf=0, neginf=0)


def _terms(run: Run, index: int, z: np.ndarray) -> np.ndarray:
    """The weight, and its products with the standardised outputs, under a normal base."""
    mixture, estimate = run.transport.mixture, run.estimate
    points, log_jacobian = mixture.components[index].forward(z)
    evaluation = run.density.evaluate(points)
    log_weights = evaluation.log_density + log_jacobian - standard_log_prob(z)
    log_weights += mixture.log_responsibility(index, points)
    rows = np.flatnonzero(log_weights > -np.inf)
    terms = np.zeros((len(z), 1 + len(estimate.mean)))
    if len(rows):
        outputs = outputs_in_tasks(run.density, run.job.integrand, evaluation, rows)
        terms[rows, 0], terms[rows, 1:] = 1, (outputs - estimate.mean) / estimate.spread
        terms[rows] *= np.exp(log_weights[rows, None] - log_weights.max())
    return terms

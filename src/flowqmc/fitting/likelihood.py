"""Maximum likelihood for the conditionals of a triangular map, by Fisher scoring."""

import numpy as np

from flowqmc.fitting.conditional import SINGLE, Conditionals, damped_solve
from flowqmc.maps.triangular import feature_count

SHRINKAGE = 0.4  # of a step that gained nothing

_MOST_TRIALS = 16
_BEND_PRECISION = 100.0
_MEAN_LOG_ABS_NORMAL = -0.635


def most_likely(data: Conditionals, weights: np.ndarray) -> np.ndarray:
    """The θ of maximum likelihood. Coordinates are independent problems, and step together.

    Bends in the log scale have a prior, or they would shrink the scale onto the last point.
    """
    layout, weights = data.layout, weights.astype(SINGLE)
    priors = layout.zeros()
    layout.split(priors)[1][:] = _BEND_PRECISION * (weights @ weights)
    layout.split(priors)[1][:, [0, *map(feature_count, range(layout.form.drivers))]] = 0
    theta, trial = layout.zeros(), _start(data, weights)
    best, lengths = np.full(len(theta), -np.inf), np.ones(len(theta))
    rows, roots = np.arange(len(theta)), np.sqrt(weights)
    for _ in range(_MOST_TRIALS):
        residuals = data.residuals(trial, rows)
        values = residuals.log_prob @ weights - np.sum(priors * trial**2, axis=1)[rows] / 2
        for place, i in enumerate(rows.tolist()):
            if not values[place] > best[i]:
                lengths[i] *= SHRINKAGE
                trial[i] = theta[i] + SHRINKAGE * (trial[i] - theta[i])
                continue
            theta[i], best[i], free = trial[i], values[place], layout.free[i]
            terms = data.terms(i, residuals.precision[place]) * roots
            derivatives, prior = residuals.derivatives[place] * roots, priors[i, free.columns]
            gradient = (terms @ derivatives.T)[free.terms, free.kinds]
            gradient = gradient - prior * theta[i, free.columns]
            # The derivatives are taken to be independent of the terms, as they are in a true model.
            information = (terms @ terms.T)[free.terms][:, free.terms].astype(float)
            information *= (derivatives @ derivatives.T)[free.kinds][:, free.kinds]
            step = damped_solve(information + np.diag(prior), gradient)
            trial[i, free.columns] += step
            lengths[i] = step @ gradient > 5e-4
        if not len(rows := rows[lengths[rows] > SHRINKAGE**2.5]):
            break
    return theta


def _start(data: Conditionals, weights: np.ndarray) -> np.ndarray:
    """Alternating least squares, since scoring would creep across the decades of a funnel."""
    layout, theta, roots = data.layout, data.layout.zeros(), np.sqrt(weights)
    rows = np.flatnonzero([len(free.features) > 1 for free in layout.free])
    if not len(rows):
        return theta
    (mean, scale, *_), features = layout.split(theta), data.features * roots
    gram = features @ features.T
    for _ in range(2):
        gaps = (data.y[rows] - mean[rows] @ data.linear).astype(SINGLE)
        sizes = np.log(np.abs(gaps) + 1e-12) - _MEAN_LOG_ABS_NORMAL
        for i, products in zip(rows, (sizes * roots) @ features.T, strict=True):
            own, count = layout.free[i].features, layout.free[i].linear
            scale[i, own] = damped_solve(gram[own][:, own], products[own])
            precision = roots * np.exp(-scale[i].astype(SINGLE) @ data.features)
            terms = data.linear[:count] * precision
            mean[i, :count] = damped_solve(terms @ terms.T, terms @ (data.y[i] * precision))
    gains = (data.residuals(theta, rows).log_prob + data.y[rows] ** 2 / 2) @ weights
    theta[rows[~(gains > 0)]] = 0
    return theta

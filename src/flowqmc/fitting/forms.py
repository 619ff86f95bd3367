"""Guessing from weighted draws which coordinates bend and scale the others."""

from collections.abc import Iterator

import numpy as np

from flowqmc.fitting.conditional import Form
from flowqmc.fitting.directions import bending_directions, funnel_directions, independent_directions
from flowqmc.maps.draws import Draws
from flowqmc.maps.triangular import Triangular

_MOST_DENSE_DRIVERS = 3
_MOST_DRIVERS = 16


def forms_on_given_axes(
    whitening: Triangular, sample: Draws, evidence: np.ndarray
) -> Iterator[tuple[Triangular, Form]]:
    """Orders of the user's own coordinates, each with a form, from the simplest up.

    Dependence is measured under the weights `evidence`.
    """
    dim, weights = len(whitening.centre), sample.weights
    if dim == 1:
        yield whitening, Form(skewed=True)
        return
    precision = whitening.inverse_factor * np.linalg.norm(whitening.factor, axis=1)
    x = standardised(sample.points, weights)
    residuals = standardised(whitening.whiten(sample.points) @ precision, weights)
    scaling, bending = _links(x, residuals, sample, evidence)
    # Coordinates that the others determine best, such as a group's mean, explain them best too.
    hubs = np.argsort(-np.sum(precision**2, axis=0), kind="stable")

    (spread,) = _strongest(scaling, 1)
    choices = [([spread], False), ([spread], True)]
    if dim > _MOST_DENSE_DRIVERS + 1:  # a hierarchy: the spread of a group, and its mean
        choices.append((_led_by([spread], hubs)[:2].tolist(), True))
    if (choice := (_strongest(scaling + bending, _MOST_DENSE_DRIVERS), True)) not in choices:
        choices.append(choice)
    forms = [(_led_by(d, hubs), Form(len(d), skewed=True, bent=bent)) for d, bent in choices]
    if dim > _MOST_DENSE_DRIVERS:
        forms[2:2] = _sparse(scaling + bending, hubs, sample.effective_size)
    for order, form in forms:
        yield Triangular.affine(whitening.centre, whitening.factor, order), form


def forms_of_a_funnel(whitening: Triangular, sample: Draws) -> Iterator[tuple[Triangular, Form]]:
    """Forms that are led by whatever direction sets the spread of the others, if one does."""
    if (axes := funnel_directions(whitening.whiten(sample.points), sample.weights)) is not None:
        for drivers in range(1, min(len(axes), 3)):
            yield whitening.turned(axes), Form(drivers, skewed=True, bent=True, oblique=True)


def forms_on_own_axes(whitening: Triangular, sample: Draws) -> Iterator[tuple[Triangular, Form]]:
    """The same on the axes of the draws themselves, for a structure that is rotated."""
    y = whitening.whiten(sample.points)
    axes, active = independent_directions(y, sample.weights)
    if not active:
        return
    yield whitening.turned(axes), Form(skewed=True)
    for turn in axes, bending_directions(y, sample.weights):
        scaling, bending = _links(y @ turn, y @ turn, sample, sample.weights)
        # A bent coordinate predicts its parent's spread too, but it is the parent that drives.
        links = bending + scaling / 8
        for order, form in _sparse(links, np.arange(len(turn)), sample.effective_size):
            yield whitening.turned(turn[:, order]), form._replace(oblique=True)


def standardised(columns: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With mean 0 and variance 1."""
    columns = columns - weights @ columns
    return columns / np.sqrt(weights @ columns**2 + 1e-300)


def _links(
    x: np.ndarray, residuals: np.ndarray, sample: Draws, evidence: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How much of the spread, and of the mean, of residual j is explained by x_i, beyond noise."""
    weights, x = sample.weights, x.clip(-3, 3)

    def explained(causes: np.ndarray, effects: np.ndarray) -> np.ndarray:
        links = ((standardised(causes, weights).T * evidence) @ standardised(effects, weights)) ** 2
        np.fill_diagonal(links, 0)
        return np.maximum(links - 1 / sample.effective_size, 0)

    bending = explained(x * x, residuals) + explained(x * (x * x - 3), residuals)
    return explained(x, np.log(residuals**2 + 0.1)), bending


def _strongest(links: np.ndarray, most: int) -> list[int]:
    dim, strength = len(links), links.sum(axis=1)
    clear = dim - 1 if dim <= most + 1 else int(np.sum(strength > 0.1 * strength.max()))
    return np.argsort(-strength, kind="stable")[: np.clip(clear, 1, most)].tolist()


def _sparse(links: np.ndarray, others: np.ndarray, size: float) -> list[tuple[np.ndarray, Form]]:
    """Drivers, chosen greedily, that each act only where they are linked; if there are any."""
    links = np.where(links > max(12 / size, 0.03 * links.max()), links, 0)
    left, drivers = links.copy(), []
    while left.any() and len(drivers) < _MOST_DRIVERS:
        drivers.append(driver := int(np.argmax(left.sum(axis=1))))
        children = left[driver] > 0.3 * left[driver].max()
        left[children] = left[:, children] = left[driver] = left[:, driver] = 0
    order = _led_by(drivers, others)
    parents = tuple(tuple(np.flatnonzero(links[drivers, i]).tolist()) for i in order)
    return [(order, Form(len(drivers), skewed=True, bent=True, parents=parents))] if drivers else []


def _led_by(drivers: list[int], others: np.ndarray) -> np.ndarray:
    return np.append(drivers, others[~np.isin(others, drivers)]).astype(int)

"""One-dimensional rules, each as nodes and the logs of their weights."""

import numpy as np
from scipy import special

_NODES, _WEIGHTS = special.roots_sh_legendre(8)
_PANEL_ERROR = 1e-12  # as a share of the whole integral


def even(lower, upper, count):
    """The trapezoid rule, which converges geometrically if the integrand vanishes at both ends."""
    nodes, step = np.linspace(lower, upper, count, retstep=True)
    return nodes, np.full(count, np.log(step))


def half_line(log_lower=-35.0, log_upper=80.0, step=0.02):
    """For (0, ∞): even in the log, so that it serves any scale and a polynomial tail."""
    logs = np.arange(log_lower, log_upper, step)
    return np.exp(logs), logs + np.log(step)


def panels(starts, widths):
    """Gauss-Legendre on each interval, with a row for each."""
    return starts[:, None] + widths[:, None] * _NODES, np.log(widths[:, None] * _WEIGHTS)


def adaptive(log_integrand, edges):
    """Halve the panels until that changes nothing. The first ones must not step over a peak."""

    def log_masses(starts, widths):
        nodes, log_weights = panels(starts, widths)
        values = log_integrand(nodes.ravel()).reshape(nodes.shape)
        return special.logsumexp(values + log_weights, axis=1)

    starts, widths = edges[:-1], np.diff(edges)
    whole, log_settled, settled = log_masses(starts, widths), -np.inf, []
    while len(starts):
        both = np.stack([starts, starts + widths / 2]), np.stack([widths, widths]) / 2
        halves = log_masses(both[0].ravel(), both[1].ravel()).reshape(2, -1)
        log_total = np.logaddexp(log_settled, special.logsumexp(halves))
        change = np.exp(halves - log_total).sum(axis=0) - np.exp(whole - log_total)
        done = np.abs(change) < _PANEL_ERROR
        settled.append(panels(starts[done], widths[done]))
        log_settled = np.logaddexp.reduce(whole[done], initial=log_settled)
        starts, widths, whole = (part[:, ~done].ravel() for part in (*both, halves))
    nodes, log_weights = (np.concatenate(part).ravel() for part in zip(*settled, strict=True))
    order = np.argsort(nodes)
    return nodes[order], log_weights[order]

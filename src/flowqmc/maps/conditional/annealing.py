"""Annealed importance sampling of the locals, from their Gaussian to their own density.

The Hamiltonian moves have no Metropolis test, as in Geffner and Domke (2021): their errors go into
the weights, which stay exact and vary smoothly with the globals.
"""

import math

import numpy as np

from flowqmc.maps.conditional.laplace import Gaussians

_FRICTION = 1.0
_LARGEST_KICK = 3.0  # any kick that depends on the position alone preserves volume


def annealed(
    gaussians: Gaussians, z: np.ndarray, temperatures: int, step: float
) -> tuple[np.ndarray, np.ndarray]:
    """Whitened locals for standard normals `z` (copies, n, locals), and logs of weight factors.

    The Gaussian's share of each `step` is an exact rotation, so only the rest makes any error.
    """
    # A point's own bits seed its moves, so that they do not depend on the batch that it is in.
    streams = [np.random.default_rng(row[:4].copy().view(np.uint64)) for row in z[0]]
    noise = np.stack([rng.normal(size=(temperatures + 1, z.shape[2])) for rng in streams], axis=1)
    signs = np.resize([1.0, -1.0], (len(z), 1, 1))
    kept, half_turn = math.exp(-_FRICTION * step), np.exp(-0.5j * step)
    state, log_factor = z + 1j * signs * noise[0], np.zeros(z.shape[:2])  # position + i momentum
    for turn in range(1, temperatures + 1):
        state.imag = kept * state.imag + math.sqrt(1 - kept**2) * signs * noise[turn]
        log_factor += (state.imag**2).sum(axis=2) / 2
        state *= half_turn
        kick = step * (turn - 0.5) / temperatures * gaussians.residual(state.real)
        state.imag += np.nan_to_num(kick).clip(-_LARGEST_KICK, _LARGEST_KICK)
        state *= half_turn
        log_factor -= (state.imag**2).sum(axis=2) / 2
    return state.real, log_factor

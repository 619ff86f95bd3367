"""Choosing each direction's base so that the weights have light tails."""

import numpy as np
from scipy import optimize

from flowqmc.bijections.base import Base, BaseName
from flowqmc.transport.draws import Draws
from flowqmc.transport.transport import Transport
from flowqmc.weights import from_logs, log_sum_exp

_MOMENT = 4  # far above the variance, so that rare large weights decide
_POINTS = 4096
_LARGEST_TAIL = 1.2


def fitted_bases(transport: Transport, draws: Draws, kind: BaseName) -> list[Base]:
    """For each chart, the base that minimises a high moment of its weights over `draws`."""
    bases = []
    for index, log_share in enumerate(transport.mixture.log_responsibilities(draws.points)):
        piece = draws.times(log_share).thinned(4 * _POINTS)
        latent, log_jacobian = transport.pull(index, piece.points)
        log_terms = piece.log_weights + (_MOMENT - 1) * (piece.log_density + log_jacobian)
        usable = np.isfinite(log_terms) & (np.abs(latent) < 1e6).all(axis=1)
        if usable.sum() < 4 * transport.dim:
            bases.append(exploring_base(transport.dim))
        else:
            bases.append(_lightest_tailed(latent[usable], log_terms[usable], kind))
    return bases


def exploring_base(dim: int) -> Base:
    """A base that reaches well into the tails, and still keeps about half of its points useful."""
    return Base("normal", np.ones(dim), np.full(dim, (0.6 / np.sqrt(dim)) ** 0.5))


def _lightest_tailed(latent: np.ndarray, log_terms: np.ndarray, kind: BaseName) -> Base:
    """Minimise log Σ_i exp(log_terms_i) / base(latent_i)^(moment - 1)."""
    dim = latent.shape[1]
    # Thinning by the terms under a standard base keeps the points that can dominate the sum.
    standard = log_terms - (_MOMENT - 1) * Base.standard("logistic", dim).log_densities(latent).sum(
        1
    )
    farthest = np.argsort(np.einsum("ij,ij->i", latent, latent))[-_POINTS // 8 :]
    standard[farthest] = np.maximum(standard[farthest], np.quantile(standard, 0.99))
    kept = Draws(np.arange(len(latent)), standard, standard).thinned(_POINTS)
    latent, log_terms = (
        latent[kept.points],
        log_terms[kept.points] + kept.log_weights - kept.log_density,
    )

    def base(parameters: np.ndarray) -> Base:
        return Base(kind, np.exp(parameters[0]), np.sqrt(parameters[1]))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters, step = flat.reshape(2, dim), 1e-6
        here = base(parameters).log_densities(latent)
        exponents = log_terms - (_MOMENT - 1) * here.sum(axis=1)
        shares = from_logs(exponents)
        # The directions are independent, so one difference gives the derivatives of them all.
        moved = (
            base(parameters + step * unit[:, None]).log_densities(latent) for unit in np.eye(2)
        )
        gradient = np.concatenate([shares @ (here - there) / step for there in moved])
        return float(log_sum_exp(exponents)) / (_MOMENT - 1), gradient

    found = optimize.minimize(
        objective,
        np.repeat([0.0, 0.02], dim),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0.0, 3.0)] * dim + [(0.0, _LARGEST_TAIL**2)] * dim,
        options={"maxiter": 25, "gtol": 2e-3},
    )
    return base(found.x.reshape(2, dim))

"""Choosing each direction's base so that the weights have light tails."""

import numpy as np
from scipy import optimize, special

from flowqmc.fitting.mixture_fit import MANY_COMPONENTS, parts_of
from flowqmc.maps.base import Base, BaseName
from flowqmc.maps.draws import Draws
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import Transport
from flowqmc.maps.triangular import standard_log_prob
from flowqmc.weights import from_logs, log_sum_exp

_EXACT = 1e-3  # log weights that differ by less have no tail to lighten
_LARGEST_TAIL = 1.2
_POWER = 3.0  # far above the variance's 1, so that rare large weights decide
_LOG_CEILING = float(np.log(40.0))
_POWER_PAST_CEILING = 1.0


def fitted_bases(transport: Transport, draws: Draws, kind: BaseName, size: int) -> list[Base]:
    """For each stratum, the base under which the weights of `draws` are the least often large.

    It is fitted to at most `size` of them.
    """
    if len(transport.strata) > 2 * MANY_COMPONENTS:
        return [exploring_base(transport.dim)] * len(transport.strata)
    bases = []
    for index, part in enumerate(parts_of(transport.mixture, draws)):
        part = part.thinned(size)
        latent, log_jacobian = transport.pull(index, part.points)
        part = Draws(latent, part.log_density + log_jacobian - part.log_mass, part.log_weights)
        part = part.take(np.isfinite(part.log_density) & (np.abs(latent) < 1e6).all(axis=1))
        log_weights = part.log_density - standard_log_prob(part.points)
        if part.effective_size < 4 * transport.dim:
            bases.append(exploring_base(transport.dim))
        elif kind == "normal" and np.ptp(log_weights) < _EXACT:
            bases.append(Base.standard(kind, transport.dim))
        else:
            bases.append(_lightest_tailed(part, kind))
    return bases


def exploring(mixture: Mixture, shares: np.ndarray | None = None) -> Transport:
    """The components under heavy-tailed bases."""
    return Transport.over(mixture, [exploring_base(mixture.dim)] * len(mixture), shares)


def exploring_base(dim: int) -> Base:
    """A base that reaches well into the tails, and still keeps about half of its points useful."""
    return Base("normal", np.ones(dim), np.full(dim, (0.6 / np.sqrt(dim)) ** 0.5))


def far_base(dim: int) -> Base:
    """A base whose thousands of points reach as far as millions of the exploring one's."""
    return Base("normal", np.full(dim, 1 + 1.2 / max(dim, 4)), 1.1 * exploring_base(dim).tail)


def _lightest_tailed(part: Draws, kind: BaseName) -> Base:
    """Minimise the mean over `part` of a high power of w = density / base.

    The power falls past a ceiling: a little mass that is out of reach does no more harm for being
    further out, and must not ruin the base for all the rest.
    """
    dim = part.points.shape[1]

    def base(parameters: np.ndarray) -> Base:
        return Base(kind, np.exp(parameters[0]), np.sqrt(parameters[1]))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        parameters, step, drop = flat.reshape(2, dim), 1e-6, _POWER - _POWER_PAST_CEILING
        here = base(parameters).log_densities(part.points)
        over = part.log_density - here.sum(axis=1) - _LOG_CEILING
        # Far past the ceiling even a small power would take over, so there it acts on log w.
        tamed = np.where(over > 0, np.log1p(np.abs(over)), over)
        log_terms = part.log_weights + _POWER * tamed - drop * np.logaddexp(0, tamed)
        slopes = (_POWER - drop * special.expit(tamed)) / (1 + np.maximum(over, 0))
        shares = from_logs(log_terms) * slopes
        # The directions are independent, so one difference gives the derivatives of them all.
        moved = (base(parameters + step * unit[:, None]) for unit in np.eye(2))
        gradient = [shares @ (here - other.log_densities(part.points)) for other in moved]
        return float(log_sum_exp(log_terms)), np.concatenate(gradient) / step

    found = optimize.minimize(
        objective,
        np.repeat([0.0, 0.1 / np.sqrt(dim)], dim),
        jac=True,
        method="L-BFGS-B",
        bounds=[(0.0, 2.0)] * dim + [(0.0, _LARGEST_TAIL**2)] * dim,
        options={"maxiter": 15, "gtol": 5e-3, "ftol": 1e-4},
    )
    return base(found.x.reshape(2, dim))

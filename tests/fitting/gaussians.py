"""Densities and maps whose masses are known in closed form."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp

import flowqmc as fq
from flowqmc.budget import Budget
from flowqmc.execution import Runner
from flowqmc.maps.base import Base
from flowqmc.maps.mixture import Mixture
from flowqmc.maps.transport import Transport
from flowqmc.maps.triangular import Triangular
from flowqmc.targets.density import Density

SIGMAS = 5


def density_of(log_density, dim, bounds=None):
    return Density(fq.Target(log_density, dim, bounds=bounds), Budget(), Runner())


def round_density(centres, sds=1.0, masses=1.0):
    """A sum of isotropic Gaussians with these masses."""
    centres = np.array(centres, float)
    dim, sds = centres.shape[1], np.asarray(sds, float)
    heights = np.log(masses) - dim * np.log(np.sqrt(2 * np.pi) * sds)
    return density_of(
        lambda x: logsumexp(heights - jnp.sum((x - centres) ** 2, axis=1) / (2 * sds**2)), dim
    )


def round_mixture(centres, sds=1.0, masses=1.0):
    """The same as a mixture of affine maps."""
    pairs = zip(np.array(centres, float), np.broadcast_to(sds, len(centres)), strict=True)
    components = [Triangular.affine(centre, sd * np.eye(len(centre))) for centre, sd in pairs]
    return Mixture.of(components, np.log(masses))


def unwidened(mixture):
    return Transport.over(mixture, [Base.standard("normal", mixture.dim)] * len(mixture))


def assert_mean_is(values, exact, largest_stderr):
    """Independent `values` average to `exact`, within a standard error that is small."""
    mean, stderr = np.mean(values, axis=0), np.std(values, axis=0, ddof=1) / np.sqrt(len(values))
    assert np.all(np.abs(mean - exact) <= SIGMAS * stderr), f"{mean} ± {stderr}, against {exact}"
    assert np.all(stderr <= largest_stderr), f"{stderr} exceeds {largest_stderr}"

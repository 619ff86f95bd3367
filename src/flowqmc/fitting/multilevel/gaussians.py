"""The Gaussians for a structure's locals, from which their map may start."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from flowqmc.fitting.multilevel.structure import Structure
from flowqmc.fitting.multilevel.warm_up import Typical
from flowqmc.maps.conditional.band import SketchedBand, solve
from flowqmc.maps.conditional.laplace import Conditionals
from flowqmc.maps.conditional.local_map import LocalMap
from flowqmc.targets.density import LogDensity

_FEW_COLOURS, _MOST_COLOURS = 8, 256
_EXAMPLES, _PROBES = 48, 3
_MOST_EXAMPLE_ENTRIES = 2**22
_RESTARTS = 3
_DIFFERENCE = 1e-3  # in standard deviations of the globals


def gaussian_maps(
    density: LogDensity, structure: Structure, typical: Typical, rng: np.random.Generator
) -> Iterator[LocalMap]:
    """The cheapest first: a fixed shape, a sketch of Laplace's, and Laplace's itself."""
    exact, factor = _laplace_map(density, structure, typical)
    colours = len(structure.band.directions)
    yield replace(exact, factor=factor[0])
    if colours > _FEW_COLOURS and structure.band.mask.size * _EXAMPLES <= _MOST_EXAMPLE_ENTRIES:
        points = rng.permutation(typical.points)[:_EXAMPLES]
        yield replace(exact, band=_sketched(density, exact, factor, points, rng))
    if colours <= _MOST_COLOURS:
        yield exact


def _laplace_map(
    density: LogDensity, structure: Structure, typical: Typical
) -> tuple[LocalMap, np.ndarray]:
    """The map, and its Cholesky factor at typical globals."""
    shared, local, band = structure
    centre, spreads = np.median(typical.points, axis=0), typical.spreads[shared]
    flat = np.zeros((len(shared), len(local)))
    rough = LocalMap(shared, local, band, centre, spreads, flat, typical.scales[local])
    found = rough.gaussians(density.gradient, centre[shared][None])
    for _ in range(_RESTARTS):  # this mode is worth finding, however many steps it takes
        found = rough.gaussians(density.gradient, centre[shared][None], found.centres)
    (mode,) = found.conditionals.filled(found.centres)
    shifts = np.zeros((len(shared) + 1, len(mode)))
    shifts[np.arange(len(shared)), shared] = _DIFFERENCE * spreads
    gradients = density.gradient(mode + shifts)[1][:, local]
    mixed = np.nan_to_num(gradients[:-1] - gradients[-1]) / _DIFFERENCE
    slopes = solve(found.factors, solve(found.factors, mixed), transposed=True)
    return replace(rough, centre=mode, slopes=slopes), found.factors


def _sketched(
    density: LogDensity,
    exact: LocalMap,
    factor: np.ndarray,
    points: np.ndarray,
    rng: np.random.Generator,
) -> SketchedBand:
    """With the Hessians at `points` as its examples."""
    band, scales, examples, sketches = exact.band, exact.scales, [], []
    probes = solve(factor, rng.choice([-1.0, 1.0], (_PROBES, len(scales))), transposed=True)
    vectors = np.vstack([probes, band.directions * scales])[:, None]
    for point in points[:, None]:
        own, x = Conditionals(density.gradient, point, exact.local), point[:, exact.local]
        products = np.nan_to_num(own.curvatures(x, own(x)[1], vectors))
        examples += list(band.matrices(products[_PROBES:], scales))
        sketches.append(solve(factor, products[:_PROBES, 0]).ravel())
    # Least squares in whitened coordinates, so that the flattest directions count too.
    decoder = np.linalg.pinv(np.array(sketches), rcond=1e-5).T.reshape(len(points), _PROBES, -1)
    decoder = solve(factor, decoder, transposed=True).reshape(len(points), -1).T
    return SketchedBand(band.mask, band.colours, probes / scales, decoder, np.array(examples))

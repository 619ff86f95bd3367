"""Precision matrices that are banded, in batches: independent locals, blocks and dense alike.

A batch has the shape (n, size, width), and holds entry (j + k, j) of each matrix at [:, j, k].
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

_MOST_REPAIRS = 64
_pbtrf, _tbtrs = linalg.get_lapack_funcs(("pbtrf", "tbtrs"), dtype=np.float64)


@dataclass(frozen=True, eq=False)
class Band:
    """Where a Hessian is not zero.

    Attributes:
        mask: of the shape (size, width).
        colours: coordinates of one colour have no neighbour in common, so that one difference of
            gradients gives the columns of them all.
    """

    mask: np.ndarray
    colours: np.ndarray

    @property
    def directions(self) -> np.ndarray:
        """For each colour, which coordinates have it."""
        return self.colours == np.arange(self.colours.max() + 1)[:, None]

    @property
    def blocks(self) -> np.ndarray:
        """For each coordinate, the number of its independent block."""
        size, width = self.mask.shape
        reach = np.maximum.accumulate(np.arange(size) + (self.mask * np.arange(width)).max(axis=1))
        return np.append(0, np.cumsum(reach[:-1] < np.arange(1, size)))

    @property
    def ranks(self) -> np.ndarray:
        """For each coordinate, its position in its block."""
        blocks = self.blocks
        return np.arange(len(blocks)) - np.searchsorted(blocks, blocks)

    def matrices(self, products: np.ndarray, scales: np.ndarray) -> np.ndarray:
        """From their `products` (directions, n, size) with the `directions` times `scales`."""
        size, width = self.mask.shape
        rows = np.minimum(np.arange(size)[:, None] + np.arange(width), size - 1)
        entries = products.transpose(1, 0, 2)[:, self.colours[:, None], rows]
        return np.where(self.mask, entries / scales[:, None], 0.0)


@dataclass(frozen=True, eq=False)
class SketchedBand(Band):
    """For too many colours. Matrices are combinations of some `examples`, told by a few `probes`.

    Scale parameters enter a Hessian linearly, through a few functions of them, so a few dozen
    examples span nearly all that it does.

    Attributes:
        decoder: from the products with all probes, end to end, to the share of each example.
    """

    probes: np.ndarray
    decoder: np.ndarray
    examples: np.ndarray

    @property
    def directions(self) -> np.ndarray:
        return self.probes

    def matrices(self, products: np.ndarray, scales: np.ndarray) -> np.ndarray:
        # Row by row, so that rounding does not depend on the batch.
        shares = np.hstack(list(products))[:, None] @ self.decoder
        return (shares @ self.examples.reshape(len(self.examples), -1)).reshape(
            -1, *self.mask.shape
        )


def cholesky(matrices: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Lower factors. Where a matrix is not positive, some of the `usual` diagonal is added."""
    matrices = np.nan_to_num(matrices, posinf=0, neginf=0)
    if (width := matrices.shape[2]) == 1:
        return np.sqrt(np.where(matrices > 0, matrices, usual[:, None]))
    factors = np.zeros(matrices.shape)
    factors[:, :, 0] = np.sqrt(usual)
    for matrix, factor in zip(matrices, factors, strict=True):
        diagonal, damping = matrix[:, 0].copy(), np.zeros(len(usual))
        for _ in range(_MOST_REPAIRS):
            found, failed = _pbtrf(matrix.T, lower=1)
            if not failed:
                factor[:] = found.T
                break
            rows = slice(max(failed - width, 0), failed + width - 1)
            # The wider the band, the flatter its flattest direction can be.
            damping[rows] = np.maximum(4 * damping[rows], width**-3.0)
            matrix[:, 0] = diagonal + damping * usual
    return factors


def solve(factors: np.ndarray, vectors: np.ndarray, transposed: bool = False) -> np.ndarray:
    """L⁻¹ v or L⁻ᵀ v, for `vectors` (..., n, size) and n factors L, or one for them all."""
    count, size, width = factors.shape
    if width == 1:
        return vectors / factors[:, :, 0]
    # The factors make one long band, along which a NaN would spread from each point to the next.
    finite = np.nan_to_num(vectors, posinf=0, neginf=0).clip(-1e100, 1e100)
    band, columns = factors.reshape(-1, width).T, finite.reshape(-1, count * size).T
    solution = _tbtrs(band, columns, uplo="L", trans="T" if transposed else "N")[0]
    if count > 1 and not np.isfinite(solution).all():
        each = (solve(factors[[i]], vectors[..., [i], :], transposed) for i in range(count))
        return np.concatenate(list(each), axis=-2)
    return solution.T.reshape(vectors.shape)

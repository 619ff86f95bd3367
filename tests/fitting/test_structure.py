"""Finding a model's global parameters from its gradients."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse

from flowqmc.fitting.multilevel.structure import by_degree, dependences, scales_among, split
from flowqmc.fitting.multilevel.warm_up import Typical


def typical(dim):
    return Typical(np.random.default_rng(0).normal(size=(2, 8, dim)), np.ones(dim))


def with_hessian(hessian):
    return SimpleNamespace(dim=hessian.shape[0], gradient=lambda u: (None, -u @ hessian))


def arrow(locals_, shared, seed=0):
    """A matrix with full rows for some globals, in a random order; and where those went."""
    size = locals_.shape[0]
    border = np.ones((size, shared))
    whole = sparse.block_array([[np.ones((shared, shared)), border.T], [border, locals_]])
    order = np.random.default_rng(seed).permutation(size + shared)
    return whole.tocsr()[order][:, order], np.flatnonzero(order < shared)


@pytest.mark.parametrize("size", [60, 3000])
@pytest.mark.parametrize(
    ("build", "width", "colours"),
    [
        (sparse.eye_array, 1, 1),
        (lambda n: sparse.block_diag([np.ones((3, 3))] * (n // 3)), 3, 3),
        (lambda n: sparse.diags_array([1.0, 3.0, 1.0], offsets=[-1, 0, 1], shape=(n, n)), 2, 3),
    ],
    ids=["independent", "blocks", "chain"],
)
def test_globals_are_found_wherever_they_lie(build, width, colours, size):
    hessian, shared = arrow(build(size), 4)
    graph = dependences(with_hessian(hessian), typical(size + 4))
    assert (graph != (hessian != 0)).nnz == 0
    np.testing.assert_array_equal(by_degree(graph), shared)
    band = split(graph, size + 4, shared).band
    assert (band.mask.shape[1], len(band.directions)) == (width, colours)


def test_the_scales_of_a_dense_model_are_found():
    design = np.random.default_rng(1).normal(size=(40, 30)) / 8

    def gradient(u):
        """The first ten effects have the log scale u[30], and the others u[31]."""
        groups = np.repeat(np.eye(2), [10, 20], axis=0)
        pulls = u[:, :30] * (np.exp(-2 * u[:, 30:]) @ groups.T)
        by_effects = -pulls - u[:, :30] @ design.T @ design
        return None, np.c_[by_effects, (pulls * u[:, :30] - 1) @ groups]

    states = typical(32).states * np.r_[np.ones(30), 0.2, 0.2]
    found = scales_among(
        SimpleNamespace(dim=32, gradient=gradient),
        Typical(states, np.r_[np.ones(30), 0.2, 0.2]),
        np.arange(32),
        np.random.default_rng(0),
    )
    np.testing.assert_array_equal(found, [30, 31])

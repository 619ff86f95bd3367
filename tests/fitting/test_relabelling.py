"""Modes that are copies of one another under a swap of labels."""

import math

import numpy as np
import pytest

import flowqmc as fq
from flowqmc.fitting.relabelling import label_swaps


@pytest.mark.parametrize("dim", [1, 2, 7, 12])
def test_every_swap_is_its_own_inverse(dim):
    for order in label_swaps(dim):
        np.testing.assert_array_equal(order[order], np.arange(dim))


@pytest.mark.parametrize("layout", ["by part", "by parameter"])
def test_the_other_labelling_of_two_narrow_parts_is_found_from_the_first(layout):
    """Only the given point shows one mode, and no search would come upon the other."""
    parts, sd = np.array([[0.1, 0.9, 0.3], [0.45, 0.2, 0.7]]), 1e-3
    modes = np.array([(p if layout == "by part" else p.T).ravel() for p in (parts, parts[::-1])])

    def log_density(x):
        squares = ((np.asarray(x)[:, None] - modes) ** 2).sum(axis=-1).min(axis=1) / sd**2
        return np.where(squares < 400, -squares / 2, -np.inf)

    target = fq.Target(log_density, bounds=[(0, 1)] * 6, periodic=[0, 1, 3], vectorized=True)
    result = fq.integrate(target, tol=1e-2, samples=modes[:1])
    exact = math.log(2) + 3 * math.log(2 * math.pi * sd**2)
    assert result.converged
    assert abs(result.log_evidence - exact) < 5 * result.log_evidence_stderr < 0.05
    assert [mode.share for mode in result.modes] == pytest.approx([0.5, 0.5], abs=0.02)

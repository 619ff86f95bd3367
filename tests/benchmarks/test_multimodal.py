"""The evidence and the modes' shares agree with weighted draws around the exact modes."""

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.generated.multimodal import generate_multimodal

DRAWS = 40_000


@pytest.mark.parametrize(
    ("kind", "seed"),
    [("small_mixture", 0), ("large_mixture", 2), ("label_switching", 0), ("label_switching", 3)],
)
def test_mixtures_match_importance_sampling(kind, seed):
    problem, modes = generate_multimodal(kind, seed)
    marginals = problem.model.truth.marginals.values()
    heavy = next(iter(marginals)).log_shares > np.log(1e-3)
    locs = np.column_stack([marginal.locs[heavy] for marginal in marginals])
    scales = 1.2 * np.column_stack([marginal.scales[heavy] for marginal in marginals])
    rng = np.random.default_rng(0)
    chosen = rng.integers(len(locs), size=DRAWS)
    z = rng.normal(locs[chosen], scales[chosen])
    log_proposal = special.logsumexp(stats.norm.logpdf(z[:, None], locs, scales).sum(-1), axis=1)
    log_prior = sum(p.in_scipy().logpdf(z[:, k]) for k, p in enumerate(problem.model.priors))
    log_weights = log_prior + problem.model.log_density(z, np) - log_proposal + np.log(len(locs))

    terms = np.exp(log_weights - problem.log_evidence)[:, None] * modes.membership(z)
    assert stats.sem(terms).max() < 0.01
    np.testing.assert_array_less(np.abs(terms.mean(axis=0) - modes.shares), 4 * stats.sem(terms))


@pytest.mark.parametrize("kind", ["period", "narrow_event"])
def test_the_peaks_of_a_search_are_disjoint_and_hold_the_mass(kind):
    problem, modes = generate_multimodal(kind, 0)
    nodes, shares = problem.model.truth.profile
    membership = modes.membership(nodes[:, None])
    assert membership.sum(axis=1).max() == 1
    np.testing.assert_allclose(shares @ membership, modes.shares)
    assert modes.shares.sum() > 0.99

"""Draws in every container give the same coordinates as a plain array."""

import numpy as np
import pytest
from scipy import stats

import flowqmc as fq
from flowqmc.targets.samples import read_samples

pd = pytest.importorskip("pandas")
az = pytest.importorskip("arviz")

TARGET = fq.Target.from_prior(
    {"tau": stats.halfnorm(), "fixed": 2.0, "beta": stats.norm(np.zeros((2, 3)))}, lambda p: 0.0
)
RNG = np.random.default_rng(0)
TAU, BETA = RNG.exponential(size=(2, 10)), RNG.normal(size=(2, 10, 2, 3))
EXPECTED = np.column_stack([np.log(TAU.ravel()), BETA.reshape(20, 6)])


def table(pattern, first=0):
    columns = {"lp__": np.zeros(20), "note": ["text"] * 20}
    for j, i in np.ndindex(3, 2):  # Stan's order, with the last index slowest
        columns[pattern.format(i + first, j + first)] = BETA[:, :, i, j].ravel()
    return pd.DataFrame(columns | {"tau": TAU.ravel()})


def container():
    posterior = {"beta": BETA, "other": TAU, "tau": TAU}
    if az.__version__.startswith("0."):
        return az.from_dict(posterior=posterior)
    return az.from_dict({"posterior": posterior})


def tree():
    from xarray import DataTree

    data = container()
    return data if isinstance(data, DataTree) else DataTree.from_dict(dict(data.items()))


FORMS = {
    "array": lambda: np.column_stack([TAU.ravel(), np.full(20, 2.0), BETA.reshape(20, 6)]),
    "dict with chains": lambda: {"beta": BETA, "tau": TAU, "other": None},
    "dict": lambda: {"beta": BETA.reshape(20, 2, 3), "tau": TAU.ravel()},
    "frame from 0": lambda: table("beta[{}, {}]"),
    "frame from 1": lambda: table("beta[{},{}]", 1),
    "frame with dots": lambda: table("beta.{}.{}", 1),
    "frame in capitals": lambda: table("BETA[{},{}]"),
    "structured array": lambda: table("beta[{},{}]").to_records(),
    "ArviZ": container,
    "DataTree": tree,
    "its posterior": lambda: container()["posterior"],
    "stacked, with the draws last": lambda: az.extract(container()),
}


@pytest.mark.parametrize("form", FORMS)
def test_draws_are_matched_by_name(form):
    u, weights = read_samples(TARGET, FORMS[form](), None)
    np.testing.assert_allclose(u, EXPECTED, rtol=1e-14)
    np.testing.assert_allclose(weights, 1 / 20)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (table("beta[{},{}]").drop(columns="tau"), r"lacks \['tau'\]"),
        (table("beta[{},{}]").drop(columns="beta[0,0]"), r"shape \(2, 3\), which does not match"),
        (table("beta[{},{}]").assign(tau="a"), "array of numbers"),
        (table("beta[{},{}]").assign(tau=-1.0), "20 draws lie outside the support"),
        (table("beta[{},{}]").assign(tau=np.nan), "NaN"),
        (table("beta[{},{}]").head(0), "empty"),
        ({"beta": BETA, "tau": TAU[0]}, "different numbers of draws"),
        ({"beta": BETA[..., :2], "tau": TAU}, r"must have shape \(draws, 2, 3\)"),
    ],
)
def test_faults_are_named(samples, message):
    with pytest.raises(ValueError, match=message):
        read_samples(TARGET, samples, None)


def test_a_simplex_may_be_rounded_as_in_a_file_but_not_wrong():
    target = fq.Target.from_prior({"p": stats.dirichlet(np.ones(5))}, lambda p: 0.0)
    draws = np.random.default_rng(0).dirichlet(np.full(5, 3), 1000)
    assert read_samples(target, draws.round(6), None)[0].shape == (1000, 4)
    with pytest.raises(ValueError, match="outside the support"):
        read_samples(target, 0.99 * draws, None)


def test_a_flat_target_takes_columns_by_its_names_or_else_in_order():
    frame = pd.DataFrame({"chain": [0, 0], "y": [1.0, 2.0], "x": [3.0, 4.0]})
    named, unnamed = fq.Target(np.sum, names=["x", "y"]), fq.Target(np.sum, dim=2)
    assert read_samples(named, frame, None)[0].tolist() == [[3, 1], [4, 2]]
    assert read_samples(unnamed, frame, None)[0].tolist() == [[1, 3], [2, 4]]
    with pytest.raises(ValueError, match="names="):
        read_samples(unnamed, frame.assign(z=0.0), None)

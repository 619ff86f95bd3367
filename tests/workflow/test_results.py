"""Results in ArviZ, in a notebook, in JSON and in a figure."""

import dataclasses
import io
import json

import numpy as np
import pytest

import flowqmc as fq
from flowqmc.integration.export import to_json
from flowqmc.storage.draws import read_columns

from .models import banana_target

NAMES = ("<b>a</b>", r"$\nonsense$")


@pytest.fixture(scope="module")
def result():
    return fq.integrate(banana_target(names=NAMES), tol=1e-2)


def test_arviz_summarises_plots_and_saves_the_draws_with_their_evidence(
    unbroken, tmp_path, figures
):
    az = pytest.importorskip("arviz")
    data = unbroken.to_arviz()
    summary = az.summary(data, round_to=6)
    errors = (summary["mean"].to_numpy(float) - unbroken.mean) / summary["mcse_mean"].to_numpy(
        float
    )
    assert np.abs(errors).max() < 5
    assert summary["r_hat"].to_numpy(float).max() < 1.05
    az.plot_trace(data)

    data.to_netcdf(str(tmp_path / "draws.nc"))
    attributes = az.from_netcdf(str(tmp_path / "draws.nc"))["posterior"].attrs
    assert attributes["log_evidence"] == unbroken.log_evidence
    assert attributes["log_evidence_stderr"] == unbroken.log_evidence_stderr
    column = read_columns(tmp_path / "draws.nc")["x[1]"]
    np.testing.assert_array_equal(column, data["posterior"]["x"].values[..., 1].ravel())


def test_a_notebook_gets_a_table_in_which_names_stay_text(result):
    page = result._repr_html_()
    assert "<th>&lt;b&gt;a&lt;/b&gt;</th>" in page
    assert "<th>log evidence</th>" in page


def test_json_is_strict(result):
    diagnostics = dataclasses.replace(result.diagnostics, convergence_rate=np.nan)
    record = to_json(dataclasses.replace(result, diagnostics=diagnostics))
    record = json.loads(json.dumps(record, allow_nan=False))
    assert record["mean"] == result.mean.tolist()
    assert record["names"] == list(NAMES)
    assert record["diagnostics"]["convergence_rate"] is None


def test_a_plain_integral_is_drawn_without_a_distribution(figures):
    result = fq.integrate(fq.Target(bounds=[(0, 1)]), lambda x: float(x[0]), n=64)
    assert [axes.get_title() for axes in result.plot().axes] == ["Error against N"]


def test_the_figure_has_its_panels_and_names_stay_text(result, figures):
    figure = result.plot()
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    assert len(figure.axes) == 3 + 2
    assert set(NAMES) <= {axes.get_xlabel() for axes in figure.axes}
    assert len(result.plot(NAMES[1]).axes) == 1 + 2
    with pytest.raises(ValueError, match="no parameter 'c'"):
        result.plot(["c"])

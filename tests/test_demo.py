"""The demo, and the paper's four estimators."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.image import imread

import flowqmc as fq
from flowqmc.demo import convergence
from flowqmc.demo import run as demo
from flowqmc.demo.convergence import Curve, moment_rmse, paper_curves
from flowqmc.plots.demo import error_figure, flow_figure
from flowqmc.problems import get_problem

SIZES = [2**k for k in range(6, 15)]


def affine_transport(name):
    """Quick to fit and far from the target, with a base wide enough for the QMC rate to hold."""
    problem = get_problem(name)
    target = fq.Target(problem.log_density, dim=problem.dim)
    method = fq.Method.paper(flow=False, widening=3.0)
    draws = problem.draw(2000)
    return problem, fq.fit_transport(target, draws, method=method, max_evaluations=50_000)


@pytest.fixture(scope="module")
def banana():
    return affine_transport("banana")


def test_weights_remove_the_floor_and_sobol_points_beat_independent_ones(banana):
    problem, transport = banana
    curves = paper_curves(problem, transport, "random", SIZES, 16, 0)
    curves |= paper_curves(problem, transport, "sobol", SIZES, 16, 0)
    assert abs(curves["FM-QMC"].last(4).slopes[1]) < 0.05
    assert curves["FM-MC"].rmse[1, -1] == pytest.approx(curves["FM-QMC"].rmse[1, -1], rel=0.05)
    assert curves["FM-ISMC"].slopes == pytest.approx(-0.5, abs=0.1)
    assert (curves["FM-ISQMC"].slopes < -0.7).all()
    assert curves["FM-ISQMC"].rmse[1, -1] < curves["FM-QMC"].rmse[1, -1] / 100


def test_curves_do_not_depend_on_the_block_size(banana, monkeypatch):
    problem, transport = banana
    whole = paper_curves(problem, transport, "sobol", [64, 512], 2, 0)
    monkeypatch.setattr(convergence, "_BLOCK", 100)
    for name, curve in paper_curves(problem, transport, "sobol", [64, 512], 2, 0).items():
        np.testing.assert_allclose(curve.rmse, whole[name].rmse)


def test_several_components_are_refused(banana):
    problem, transport = banana
    with pytest.raises(ValueError, match=r"need one \w+, got 2"):
        paper_curves(problem, replace(transport, strata=transport.strata * 2), "sobol", [64], 2, 0)


def test_rmse_is_euclidean_within_a_replicate_and_a_mean_square_across_them():
    problem = get_problem("banana")
    exact = np.stack([problem.mean, problem.second_moment])
    estimates = np.stack([exact + np.array([3, 4]), exact])
    np.testing.assert_allclose(moment_rmse(problem, estimates), 5 / np.sqrt(2))
    in_units_of_ten = moment_rmse(problem, estimates, 10.0)
    np.testing.assert_allclose(in_units_of_ten, np.array([0.5, 0.05]) / np.sqrt(2))


def test_slopes_leave_out_round_off():
    sizes = np.array([1e1, 1e2, 1e3, 1e4, 1e5])
    curve = Curve(sizes, np.stack([np.maximum(sizes**-5, 1e-16), np.full(5, 1e-16)]))
    legends = (axes.get_legend() for axes in error_figure("", {"ours": curve}).axes)
    labels = [legend.get_texts()[0].get_text() for legend in legends if legend]
    assert labels == ["ours, slope -5.00", "ours, at round-off"]


def test_above_two_dimensions_the_picture_is_of_the_principal_components():
    problem, transport = affine_transport("bananas10")
    dots = np.asarray(flow_figure(problem, transport, 0).axes[0].lines[0].get_xydata())
    largest = np.linalg.eigvalsh(problem.covariance)[:-3:-1]
    np.testing.assert_allclose(np.cov(dots, rowvar=False), np.diag(largest), atol=0.1)


def test_the_demo_prints_the_truth_and_writes_its_pictures(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(demo, "PAPER_METHOD", replace(demo.PAPER_METHOD, training_steps=100))
    monkeypatch.setattr(demo, "_SIZES", (64, 256))
    result = demo.run_demo("banana", tmp_path / "new" / "folder")

    assert result.reliable
    assert (np.abs(result.mean - [0, -0.7]) < 5 * result.stderr).all()
    assert result.stderr.max() < 1e-3
    text = capsys.readouterr().out
    row = next(line.split() for line in text.splitlines() if line.startswith("E[x[1]]"))
    assert float(row[1]) == pytest.approx(result.mean[1], abs=result.stderr[1])
    assert float(row[2]) == -0.7
    assert all(name in text for name in ("FM-MC", "FM-QMC", "FM-ISMC", "FM-ISQMC", "defaults"))
    for kind in "flow", "errors":
        assert imread(tmp_path / "new" / "folder" / f"banana-{kind}.png").std() > 0.05


def test_an_unknown_name_lists_the_choices_and_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"Unknown problem 'bananna'.*banana, square"):
        demo.run_demo("bananna", tmp_path / "pictures")
    assert not (tmp_path / "pictures").exists()

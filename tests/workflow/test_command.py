import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import flowqmc as fq
from flowqmc.cli import app

from .models import MODEL
from .write_version_1 import FOLDER


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("model.py").write_text(MODEL)


def flowqmc(line, code=0):
    outcome = CliRunner().invoke(app, line, catch_exceptions=False)
    assert outcome.exit_code == code, outcome.output
    return outcome


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "flowqmc", "integrate", "--help"]
    outcome = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--checkpoint" in outcome.stdout
    imported = {line.rpartition("|")[2].strip() for line in outcome.stderr.splitlines()}
    assert not imported & {"jax", "numpy", "scipy", "matplotlib"}


def test_json_holds_the_estimates_and_nothing_that_the_model_prints():
    record = json.loads(flowqmc("integrate model.py --f square --tol 3e-3 --json -o r.fq").stdout)
    assert record["reliable"]
    assert record["converged"]
    [mode] = record["modes"]
    assert mode["share"] == pytest.approx(1)
    assert mode["location"] == pytest.approx([0, 0], abs=0.05)
    assert abs(record["mean"] - 1) < 5 * record["stderr"] < 5 * 3e-3 * 1.5
    assert abs(record["log_evidence"] - np.log(2 * np.pi)) < 5 * record["log_evidence_stderr"]
    assert fq.load("r.fq").mean == record["mean"]
    assert "log evidence" in flowqmc("integrate model.py --transport r.fq -n 64").stdout


def test_a_harder_search_takes_more_evaluations():
    quick, counted = (
        json.loads(flowqmc(f"integrate model.py -n 64 --json --search {effort}").stdout)
        for effort in ("quick", "2e4")
    )
    assert quick["n_evaluations"] + 10_000 < counted["n_evaluations"]


def test_every_file_of_draws_gives_the_same_result():
    az = pytest.importorskip("arviz")
    draws = np.random.default_rng(0).normal(size=(200, 2))
    np.save("draws.npy", draws)
    np.savetxt("bare.csv", draws, delimiter=",")
    for chain, rows in enumerate(np.split(draws, 2)):
        columns = np.column_stack([np.zeros(100), rows[:, ::-1]])
        np.savetxt(f"{chain}.csv", columns, delimiter=",", header="# Stan\nlp__,b,a", comments="")
    posterior = {"a": draws[:, 0].reshape(2, -1), "b": draws[:, 1].reshape(2, -1)}
    is_old = az.__version__.startswith("0.")
    data = az.from_dict(posterior=posterior) if is_old else az.from_dict({"posterior": posterior})
    data.to_netcdf("draws.nc")
    printed = {
        flowqmc(f"integrate model.py -n 64 --json --samples {files}").stdout
        for files in ("draws.npy", "bare.csv", "0.csv --samples 1.csv", "draws.nc")
    }
    assert len(printed) == 1


def test_an_unreliable_result_is_printed_with_a_code_of_its_own():
    assert "NOT RELIABLE" in flowqmc("integrate model.py -n 2", 3).stdout


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("integrate missing.py", 1, "there is no file missing.py"),
        ("integrate empty.py", 1, "defines no Target"),
        ("integrate model.py --target other", 1, "choose from ['target']"),
        ("integrate model.py --f cube", 1, "no function named 'cube'"),
        ("integrate model.py --tol -1", 1, "tol must be a positive number"),
        ("integrate model.py --search hard", 2, "--search must be"),
        ("integrate model.py --samples table.csv", 1, "table.csv: samples lacks ['b']"),
        ("integrate model.py -o table.csv", 1, "exists; choose another name, or pass --force"),
        ("integrate model.py -o model.py --force", 1, "named twice"),
        ("integrate model.py -o run --checkpoint run", 1, "named twice"),
        ("integrate model.py --checkpoint table.csv", 1, "not a flowqmc file"),
        ("integrate model.py --plot missing/a.png", 1, "there is no folder"),
        ("integrate model.py --plot a.txt", 2, "--plot must end in"),
        ("fit table.csv -o f.fq", 1, "line 2, column 'note': 'x' is not a plain number"),
        ("fit table.csv -o f.fq --column c", 1, "has no column 'c'"),
        ("fit table.csv -o f.fq --bounds a=0", 2, "NAME=LOW:HIGH"),
        ("fit table.csv -o table.csv --force", 1, "named twice"),
        ("sample table.csv", 1, "not a flowqmc file"),
        (f"sample '{FOLDER / 'posterior.fq'}'", 1, "needs --given"),
    ],
    ids=lambda value: value.partition("'")[0] if isinstance(value, str) else None,
)
def test_a_fault_in_the_input_gets_one_message(line, code, message):
    Path("empty.py").touch()
    Path("table.csv").write_text("a,note\n1.5,x\n")
    outcome = flowqmc(line, code)
    assert message in outcome.stderr
    assert "Traceback" not in outcome.stderr
    assert Path("table.csv").read_text() == "a,note\n1.5,x\n"


def test_a_fault_in_the_model_gets_its_traceback():
    Path("model.py").write_text(MODEL.replace("float(x @ x)", "x[0].nothing"))
    printed = flowqmc("integrate model.py", 1).stderr
    assert 'File "model.py", line 6' in printed
    assert "Raised at the point" in printed


@pytest.mark.slow
def test_a_conditional_fit_keeps_its_columns_and_bounds():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    rows = np.column_stack([np.arange(1000), x, np.exp(x + 0.1 * rng.normal(size=1000))])
    np.savetxt("t.csv", rows, delimiter=";", header="draw;x;=y", comments="")
    flowqmc("fit t.csv -o f.fq --given x --bounds =y=0: --steps 50")
    header, *lines = flowqmc("sample f.fq -n 400 --given x=1").stdout.splitlines()
    assert header == "'=y"
    # The fit's own error, about 0.1 / sqrt(1000 / 2), is as large as that of 400 draws.
    assert abs(np.log(np.array(lines, float)).mean() - 1) < 5 * 0.1 * np.sqrt(2 / 400)
    flowqmc("sample f.fq -n 400 --given x=1 -o draws.npy")
    assert np.load("draws.npy").ravel().tolist() == list(map(float, lines))

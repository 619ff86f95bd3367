"""The code in the README and the manual runs as it is printed."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from flowqmc.cli import app

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    """The fenced blocks of a page, but for those that a comment marks as needing a cluster."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    found = re.findall(rf"(?<!needs a cluster -->\n)^```{language}\n(.*?)^```", text, re.M | re.S)
    assert found
    return found


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


PAGES = ["../README.md", "integration.md", "models.md", "saving.md"]
PAGES += [
    pytest.param(page, marks=pytest.mark.slow)
    for page in (
        "multilevel.md",
        "parallel.md",
        "density-estimation.md",
        "simulation-based-inference.md",
    )
]


@pytest.mark.parametrize("page", PAGES)
def test_python(page, figures):
    for extra in "arviz", "distributed", "pymc", "stanli":
        pytest.importorskip(extra)
    variables = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), variables)


def test_commands():
    shutil.copytree(ROOT / "examples", "examples")
    for line in "".join(blocks("command.md", "sh")).splitlines():
        _, *arguments = shlex.split(line, comments=True)
        outcome = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert outcome.exit_code == 0, f"{line}\n{outcome.output}"

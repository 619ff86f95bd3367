"""`flowqmc demo`."""

from pathlib import Path
from typing import Annotated

import typer

from flowqmc.cli.files import Seed
from flowqmc.cli.reporting import ExitCode

Name = Annotated[str, typer.Argument(help="A built-in target with a known answer.")]
Folder = Annotated[Path, typer.Option("--output", "-o", help="The folder for the pictures.")]


def demo(target: Name = "banana", output: Folder = Path("flowqmc-demo"), seed: Seed = 0) -> None:
    """Integrate a built-in target, and draw what happened."""
    from flowqmc.demo.run import run_demo

    if not run_demo(target, output, seed).reliable:
        raise typer.Exit(ExitCode.UNRELIABLE)

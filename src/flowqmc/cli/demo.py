"""`flowqmc demo`."""

from pathlib import Path
from typing import Annotated

import typer


def demo(
    target: Annotated[
        str, typer.Argument(help="A built-in target with a known answer.")
    ] = "banana",
    output: Annotated[Path, typer.Option(help="The folder for the pictures.")] = Path(
        "flowqmc-demo"
    ),
    seed: Annotated[int, typer.Option(min=0, help="Fixes the result.")] = 0,
) -> None:
    """Integrate a built-in target, and draw what happened."""
    from flowqmc.demo import run_demo

    run_demo(target, output, seed)

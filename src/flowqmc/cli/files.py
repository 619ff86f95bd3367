"""Options and checks that the commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from flowqmc.storage.atomic import check_writable

Seed = Annotated[int, typer.Option(min=0, metavar="N", help="Fixes the result.")]
Force = Annotated[bool, typer.Option("--force", help="Replace output files that exist.")]


def check_outputs(
    outputs: Iterable[Path | None], inputs: Iterable[Path | None], force: bool
) -> None:
    """Raise before any work is done if writing the `outputs` would fail, or destroy something."""
    taken = [path for path in inputs if path is not None]
    for path in filter(None, outputs):
        check_writable(path)
        if any(_is_same(path, other) for other in taken):
            raise ValueError(f"{path} is named twice; each output needs a file of its own")
        if path.exists() and not force:
            raise FileExistsError(f"{path} exists; choose another name, or pass --force")
        taken.append(path)


def _is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else a.resolve() == b.resolve()

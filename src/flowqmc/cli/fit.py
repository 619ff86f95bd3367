"""`flowqmc fit`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from flowqmc.cli.files import Force, Seed, check_outputs


def fit(
    table: Annotated[Path, Argument(help="One sample per row: CSV, .npy or ArviZ's .nc.")],
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="Save the flow here.")],
    column: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A column to fit; by default, all of them. Repeatable."),
    ] = None,
    given: Annotated[
        list[str] | None, Option(metavar="NAME", help="A column to condition on. Repeatable.")
    ] = None,
    weights: Annotated[str | None, Option(metavar="NAME", help="A column of weights.")] = None,
    bounds: Annotated[
        list[str] | None,
        Option(metavar="NAME=LOW:HIGH", help="A column's range, such as sigma=0:. Repeatable."),
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Training steps; by default, from the rows.")
    ] = None,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Learn the distribution of a table's rows."""
    ranges = dict(map(_range, bounds or ()))
    check_outputs([output], [table], force)

    import numpy as np

    import flowqmc
    from flowqmc.storage.draws import read_columns
    from flowqmc.storage.format import write
    from flowqmc.storage.table import is_bookkeeping

    columns, given = read_columns(table), given or []
    others = [*given, weights] if weights else given
    names = column or [name for name in columns if name not in others and not is_bookkeeping(name)]
    _check_names(table, columns, names, others)
    if unknown := ranges.keys() - names:
        raise ValueError(f"--bounds names {sorted(unknown)}, but the columns fitted are {names}")
    try:
        samples = np.column_stack([columns[name] for name in names])
    except ValueError as error:
        error.add_note("To leave a column out, name the others with --column.")
        raise
    context: Any = np.column_stack([columns[name] for name in given]) if given else None
    flow = flowqmc.fit_density(
        samples,
        context=context,
        weights=columns[weights] if weights else None,
        bounds=[ranges.get(name, (-math.inf, math.inf)) for name in names],
        method=flowqmc.DensityMethod(steps=steps),
        seed=seed,
    )
    write(output, flow, {"columns": names, "given": given})
    condition = f" given {', '.join(given)}" if given else ""
    print(f"Fitted {', '.join(names)}{condition} to {len(samples):,} rows, and saved {output}.")


def _range(text: str) -> tuple[str, tuple[float, float]]:
    name, _, ends = text.rpartition("=")
    try:
        low, high = ends.split(":")
        return name, (float(low or "-inf"), float(high or "inf"))
    except ValueError:
        raise typer.BadParameter(f"--bounds takes NAME=LOW:HIGH, got {text!r}") from None


def _check_names(
    path: Path, columns: Mapping[str, Any], names: list[str], others: list[str]
) -> None:
    from flowqmc.targets.named_draws import shown

    used = [*names, *others]
    if missing := [name for name in used if name not in columns]:
        raise ValueError(f"{path} has no column {missing[0]!r}; it has {shown(list(columns))}")
    if repeated := [name for name in used if used.count(name) > 1]:
        raise ValueError(f"column {repeated[0]!r} of {path} is there twice, or is used twice")
    if not names:
        raise ValueError(f"{path} has no columns left to fit")

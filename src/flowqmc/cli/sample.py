"""`flowqmc sample`."""

import io
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from flowqmc.cli.files import Force, Seed, check_outputs
from flowqmc.storage.atomic import write_atomically


def sample(
    file: Annotated[Path, Argument(help="A saved flow, posterior or result.")],
    n: Annotated[int, Option("-n", "--n", min=1, metavar="N", help="The number of draws.")] = 1000,
    given: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="The value of a column conditioned on. Repeatable."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="A CSV or .npy file; by default, print."),
    ] = None,
    log_prob: Annotated[
        bool, Option("--log-prob", help="Add a column lp__, of a flow's log density.")
    ] = False,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Draw from a saved flow, posterior or result."""
    values = dict(map(_assignment, given or ()))
    check_outputs([output], [file], force)

    import numpy as np

    from flowqmc.storage.format import read
    from flowqmc.storage.table import as_csv

    source, notes = read(file)
    names, draws = _draws(_conditioned(source, notes, values), notes, n, seed, log_prob)
    if output is None:
        print(as_csv(names, draws), end="")
    elif output.suffix.lower() == ".npy":
        np.save(buffer := io.BytesIO(), draws)
        write_atomically(output, buffer.getvalue())
    else:
        write_atomically(output, as_csv(names, draws).encode())


def _assignment(text: str) -> tuple[str, float]:
    name, _, value = text.rpartition("=")
    try:
        return name, float(value)
    except ValueError:
        raise typer.BadParameter(f"--given takes NAME=VALUE, got {text!r}") from None


def _conditioned(source: Any, notes: dict[str, Any], values: dict[str, float]) -> Any:
    import numpy as np

    from flowqmc import ConditionalFlow
    from flowqmc.targets.named_draws import shown

    if not isinstance(source, ConditionalFlow):
        if values:
            raise ValueError("--given needs a flow that was fitted with --given")
        return source
    shape = source.context_shape
    names = notes.get("given") or [f"context[{i}]" for i in range(int(np.prod(shape)))]
    if values.keys() != set(names):
        raise ValueError(f"this flow needs --given NAME=VALUE for each of {shown(names)}")
    return source.given(np.reshape([values[name] for name in names], shape))


def _draws(
    source: Any, notes: dict[str, Any], n: int, seed: int, log_prob: bool
) -> tuple[list[str], Any]:
    """The names of the columns, and a row for each draw."""
    import numpy as np

    from flowqmc import Flow, Result

    if isinstance(source, Result):
        if log_prob:
            raise ValueError("--log-prob needs a flow; a result has only weighted points")
        layout = source.point_layout
        return list(map(layout.label, range(layout.size))), layout.flatten(source.sample(n, seed))
    if not isinstance(source, Flow):
        raise ValueError(f"a {type(source).__name__} has no draws; give a flow or a result")
    names = notes.get("columns") or [f"x[{i}]" for i in range(source.dim)]
    if not log_prob:
        return names, source.sample(n, seed=seed)
    return [*names, "lp__"], np.column_stack(source.sample(n, seed=seed, with_log_prob=True))

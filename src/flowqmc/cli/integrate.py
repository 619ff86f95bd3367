"""`flowqmc integrate`."""

import io
import json
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from flowqmc.cli.files import Force, Seed, check_outputs
from flowqmc.cli.model_file import run_model_file, target_in
from flowqmc.cli.reporting import ExitCode
from flowqmc.errors import needing_extra
from flowqmc.storage.atomic import write_atomically

_PLOT_FORMATS = (".png", ".pdf", ".svg")
_SEARCHES = ("quick", "normal", "thorough")


def _option(metavar: str, text: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=text)


def _count(text: str) -> int:
    """A whole number, which may be written as 1e6."""
    if not float(text).is_integer():
        raise ValueError(text)
    return int(float(text))


def _search(text: str) -> Any:
    """A named effort, or a number of evaluations."""
    try:
        return text if text in _SEARCHES else _count(text)
    except ValueError:
        raise typer.BadParameter(
            f"--search must be {', '.join(_SEARCHES)} or a whole number; got {text!r}"
        ) from None


def integrate(
    model: Annotated[Path, Argument(help="A Stan program, or Python that defines a Target.")],
    data: Annotated[Path | None, _option("FILE", "A Stan program's data, in JSON.")] = None,
    target: Annotated[str | None, _option("NAME", "Which target, if it has several.")] = None,
    f: Annotated[
        str | None, _option("NAME", "Its function to average; by default, the point.", "--f")
    ] = None,
    tol: Annotated[
        float | None, _option("X", "The standard error wanted, in sds; 0.001 by default.")
    ] = None,
    rtol: Annotated[float | None, _option("X", "The same, as a share of each estimate.")] = None,
    n: Annotated[int | None, _option("N", "Points per replicate, if fixed.", "-n", "--n")] = None,
    replicates: Annotated[int | None, _option("N", "Randomizations; 16 by default.")] = None,
    search: Annotated[
        str, _option("EFFORT", "The search for modes: quick, normal, thorough or a count of calls.")
    ] = "normal",
    max_evaluations: Annotated[
        int | None, Option(parser=_count, metavar="N", help="A limit on density calls.")
    ] = None,
    max_seconds: Annotated[float | None, _option("X", "A limit on the time.")] = None,
    samples: Annotated[
        list[Path] | None, _option("FILE", "Draws to start from: CSV, .npy or .nc. Repeatable.")
    ] = None,
    transport: Annotated[
        Path | None, _option("FILE", "A saved transport, result or flow to start from.")
    ] = None,
    workers: Annotated[int | None, _option("N", "Local worker processes.")] = None,
    scheduler: Annotated[str | None, _option("ADDRESS", "A Dask scheduler to run on.")] = None,
    checkpoint: Annotated[Path | None, _option("FILE", "Save progress here, and resume.")] = None,
    output: Annotated[Path | None, _option("FILE", "Save the result.", "--output", "-o")] = None,
    plot: Annotated[Path | None, _option("FILE", "Draw the result: .png, .pdf or .svg.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    seed: Seed = 0,
    force: Force = False,
) -> None:
    """Estimate a target's evidence and expectations.

    If MODEL defines a flowqmc.Method named `method`, it is used too.
    """
    if workers is not None and scheduler is not None:
        raise typer.BadParameter("give --workers or --scheduler, not both")
    if plot is not None and plot.suffix.lower() not in _PLOT_FORMATS:
        raise typer.BadParameter(f"--plot must end in one of {', '.join(_PLOT_FORMATS)}")
    effort = _search(search)
    check_outputs([output, plot], [model, data, transport, checkpoint, *(samples or ())], force)

    import flowqmc
    from flowqmc.integration.export import to_json
    from flowqmc.storage.format import write

    # What the model prints must not get into the JSON.
    with redirect_stdout(sys.stderr), _executor(workers, scheduler) as executor:
        variables = run_model_file(model, data)
        chosen, method = target_in(variables, target, model), variables.get("method")
        if f is not None and not callable(variables.get(f)):
            raise ValueError(f"{model} defines no function named {f!r}")
        start = None if transport is None else flowqmc.load(transport)
        start = start.transport if isinstance(start, flowqmc.Result) else start
        is_fitted = isinstance(start, flowqmc.Transport)
        result = flowqmc.integrate(
            chosen,
            variables[f] if f else None,
            tol,
            seed,
            rtol=rtol,
            n=n,
            replicates=replicates,
            samples=_draws(chosen, samples) if samples else None,
            transport=start,
            method=method if isinstance(method, flowqmc.Method) and not is_fitted else None,
            search=effort,
            max_evaluations=max_evaluations,
            max_seconds=max_seconds,
            executor=executor,
            checkpoint=checkpoint,
        )
    if output is not None:
        write(output, result)
    print(json.dumps(to_json(result), indent=2, allow_nan=False) if as_json else result)
    if plot is not None:
        _save_plot(result, plot)
    if result.stop_reason == "interrupted":
        raise typer.Exit(ExitCode.INTERRUPTED)
    if not result.reliable:
        raise typer.Exit(ExitCode.UNRELIABLE)


def _executor(workers: int | None, scheduler: str | None) -> AbstractContextManager[Any]:
    if scheduler is None:
        return nullcontext(workers)
    with needing_extra("dask"):
        from distributed import Client

    return Client(scheduler)


def _draws(target: Any, paths: list[Path]) -> dict[str, Any]:
    """The draws of several files, such as one for each chain, joined by name."""
    import numpy as np

    from flowqmc.storage.draws import read_draws
    from flowqmc.targets.samples import variables_in

    parts = []
    for path in paths:
        contents = read_draws(path)
        try:
            parts.append(variables_in(target, contents))
        except ValueError as error:
            raise ValueError(error if str(path) in str(error) else f"{path}: {error}") from None
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _save_plot(result: Any, path: Path) -> None:
    from matplotlib import pyplot

    pyplot.switch_backend("agg")
    figure, image = result.plot(), io.BytesIO()
    figure.savefig(image, format=path.suffix[1:].lower(), dpi=150)
    pyplot.close(figure)
    write_atomically(path, image.getvalue())

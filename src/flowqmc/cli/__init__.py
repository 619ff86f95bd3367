"""The `flowqmc` command. Commands import the library when they run, so that help is instant."""

from importlib import metadata
from typing import Annotated

import typer

from flowqmc.cli.demo import demo
from flowqmc.cli.fit import fit
from flowqmc.cli.integrate import integrate
from flowqmc.cli.reporting import reported
from flowqmc.cli.sample import sample

app = typer.Typer(
    help="Expectations and evidence by learned transport maps and quasi-Monte Carlo.",
    epilog="Exit codes: 0 success, 1 error, 2 bad usage, 3 unreliable result, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in demo, integrate, fit, sample:
    app.command()(reported(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"flowqmc {metadata.version('flowqmc')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line."""
    app(prog_name="flowqmc")

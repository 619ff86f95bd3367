"""The `flowqmc` command. Commands import the library when they run, so that help is instant."""

import typer

from flowqmc.cli.demo import demo

app = typer.Typer(
    help="Expectations and evidence by learned transport maps and quasi-Monte Carlo.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(demo)


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    """Run the command line."""
    app()

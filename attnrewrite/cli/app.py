"""The `attnrewrite` command."""

import sys
import warnings
from typing import Annotated

import typer

from attnrewrite import __version__
from attnrewrite.cli.console import note
from attnrewrite.cli.generate import generate
from attnrewrite.cli.options import with_source
from attnrewrite.errors import Error

BAD_INPUT = 2

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for command in (generate,):
    app.command()(with_source(command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"attnrewrite {__version__}")
        raise typer.Exit


@app.callback()
def _main(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """A compiler for the attention in language models."""


def main() -> None:
    # Commands print the report's notes, which hold every warning of ours.
    warnings.filterwarnings("ignore", module="attnrewrite")
    try:
        app(prog_name="attnrewrite")
    except Error as error:
        note(f"error: {error}", style="red")
        sys.exit(BAD_INPUT)

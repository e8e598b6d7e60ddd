"""The `attnrewrite` command."""

import gc
import os
import sys
import warnings
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from attnrewrite import __version__
from attnrewrite.cli.bench import bench
from attnrewrite.cli.calibrate import calibrate
from attnrewrite.cli.chat import chat, plan_to_chat
from attnrewrite.cli.console import note, stderr
from attnrewrite.cli.export import export
from attnrewrite.cli.generate import generate
from attnrewrite.cli.inspect import inspect
from attnrewrite.cli.options import with_source
from attnrewrite.cli.plan import plan
from attnrewrite.cli.search import search
from attnrewrite.cli.serve import plan_to_serve, serve
from attnrewrite.cli.verify import verify
from attnrewrite.errors import Error, InputError
from attnrewrite.support import disk_cache

BAD_INPUT = 2


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of an option that is given twice, the parser would keep the last value."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(f"{option.opts[0]} is given twice, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
_OWN_PLANS: dict[Any, Any] = {chat: plan_to_chat, serve: plan_to_serve}
for command in (generate, chat, serve, plan, inspect, verify, calibrate, search, bench, export):
    app.command(cls=_Command)(with_source(command, _OWN_PLANS.get(command)))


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
    gc.set_threshold(50_000)  # Imports and traces make millions of objects that stay, and each collection walks them.
    # A program that calls us, or that Python ran at its start, can have changed the libraries only by importing them.
    disk_cache.knows_all_code = "torch" not in sys.modules and "transformers" not in sys.modules
    # Commands print the report's notes, which hold every warning of ours.
    warnings.filterwarnings("ignore", module="attnrewrite")
    # Under torchrun the first rank speaks for all, and the others only when they fail.
    if int(os.environ.get("RANK", 0)):
        sys.stdout, stderr.quiet = open(os.devnull, "w"), True  # noqa: SIM115
    try:
        app(prog_name="attnrewrite")
    except Error as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        cause = str(error).partition("\n")[0][:200]
        _fail(f"out of memory. Use fewer rows or tokens, smaller buckets, or a window. {cause}")


def _is_out_of_memory(error: Exception) -> bool:
    import torch

    # torch has no class of error for the CPU's allocator.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def _fail(message: str) -> NoReturn:
    stderr.quiet = False
    note(f"error: {message}", style="red")
    sys.exit(BAD_INPUT)

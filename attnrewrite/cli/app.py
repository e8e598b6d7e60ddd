"""The `attnrewrite` command."""

import functools
import gc
import os
import sys
import warnings
from collections.abc import Callable
from inspect import Signature, signature
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from attnrewrite import __version__
from attnrewrite.cli.bench import bench
from attnrewrite.cli.calibrate import calibrate
from attnrewrite.cli.chat import chat, plan_to_chat
from attnrewrite.cli.compare import compare
from attnrewrite.cli.console import note, stderr, write
from attnrewrite.cli.export import export
from attnrewrite.cli.generate import generate
from attnrewrite.cli.inspect import inspect
from attnrewrite.cli.plan import plan
from attnrewrite.cli.search import search
from attnrewrite.cli.serve import plan_to_serve, serve
from attnrewrite.cli.source import Source
from attnrewrite.cli.verify import verify
from attnrewrite.errors import Error, InputError
from attnrewrite.support import disk_cache

if TYPE_CHECKING:
    from attnrewrite.plan.plan import Plan

BAD_INPUT = 2


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Of an option that is given twice, the parser would keep the last value."""
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(f"{option.opts[0]} is given twice, and takes one value. Keep one.")
        return super().parse_args(ctx, args)


def _with_source(command: Callable[..., None], plan_of: Callable[..., "Plan"] | None) -> Callable[..., None]:
    """Spread a command's first parameter, a Source, into the options that make it up.

    A command that adds to the plan has a `plan_of`, which takes the Source and the command's other arguments.
    """
    shared = signature(Source).parameters
    model, *options = shared.values()
    _, *own = signature(command).parameters.values()
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (model, *own, *options)]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        source = Source(**{name: values.pop(name) for name in shared})
        disk_cache.knows_all_code &= not (source.trust_remote_code or source.rules or source.passes)
        if source.print_plan:
            from attnrewrite.plan.plan import anchored, as_toml

            write(as_toml(anchored(plan_of(source, **values) if plan_of else source.load_plan(), None)))
        else:
            command(source, **values)

    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
_OWN_PLANS: dict[Any, Any] = {chat: plan_to_chat, serve: plan_to_serve}
for command in (generate, chat, serve, plan, inspect, verify, compare, calibrate, search, bench, export):
    app.command(cls=_Command)(_with_source(command, _OWN_PLANS.get(command)))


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


def run_and_exit() -> None:
    """The program itself, as against `main`, after which its caller may go on."""
    try:
        main()
    except SystemExit as stop:
        # A user's objects, and a card's libraries, may have work to do when they are destroyed.
        torch = sys.modules.get("torch")
        if not stop.code and disk_cache.knows_all_code and torch and not torch.accelerator.is_available():
            sys.stdout.flush()
            gc.callbacks.append(_leave_if_finalizing)
        raise


def _leave_if_finalizing(*_: object) -> None:
    """Python ends by joining its threads, calling `atexit`, flushing its output, and then collecting every object.

    With torch and transformers that last part takes over a second, and only frees memory.
    """
    if sys.is_finalizing():
        os._exit(0)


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

"""`attnrewrite export`."""

from collections.abc import Callable
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from attnrewrite.cli.console import note, stderr, stdout, table
from attnrewrite.cli.options import Dtype, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError
from attnrewrite.support.limits import MOST_TOKENS


class Format(StrEnum):
    onnx = "onnx"
    pt2 = "pt2"


def export(
    source: Source,
    out: Annotated[Path, Option(metavar="DIR", help="The export's folder. Your other files there are kept.")],
    format: Annotated[Format | None, Option(case_sensitive=False, help="Default: onnx.")] = None,
    opset: Annotated[int | None, Option(help="The ONNX opset. Default: 18.")] = None,
    max_length: Annotated[
        int | None,
        length_option("The most slots in the cache. Default: the plan's, or the trained length.", MOST_TOKENS),
    ] = None,
    check_only: Annotated[bool, Option("--check-only", help="Check the export in DIR, and write nothing.")] = False,
) -> None:
    """Write a checked ONNX or torch.export file that runs without attnrewrite."""
    if check_only:
        if (format, opset, max_length) != (None, None, None):
            raise InputError("--check-only reads the format, opset and length from the manifest; leave them out")
        return _check_existing(source, out)
    plan = source.load_plan()

    from attnrewrite.exporting.formats import format_named
    from attnrewrite.exporting.steps import plan_to_export, write_folder

    target, plan = format_named(format or Format.onnx, opset), plan_to_export(plan, max_length)
    if target.name == "onnx":  # On a card the default would be the checkpoint's, which is often bfloat16.
        source = replace(source, dtype=source.dtype or Dtype.float32)
    tokenizer, fast = _tokenizer(source), source.compile(plan)
    writing = partial(write_folder, fast, target, out, tokenizer)
    _show(writing, "Exporting and checking", f"Exported to {out}.", f"Nothing was written to {out}.")


def _check_existing(source: Source, folder: Path) -> None:
    plan = source.load_plan()

    from attnrewrite.exporting.steps import check_folder, plan_to_check

    given = plan if source.plan or source.settings or plan.fp8 else None
    plan = plan_to_check(given, folder, source.trust_remote_code)
    fast = source.compile(replace(plan, backend=source.backend) if source.backend else plan)
    verdicts = f"The export in {folder} matches.", f"Do not use the export in {folder} with this model."
    _show(partial(check_folder, fast, folder), "Checking", *verdicts)


def _show(check: Callable[[], list[Any]], status: str, on_success: str, on_failure: str) -> None:
    """Prints the comparisons that `check` makes, or exits with 1 if one fails."""
    from attnrewrite.exporting import ExportMismatch

    try:
        with stderr.status(status):
            comparisons = check()
    except ExportMismatch as error:
        note(f"check failed: {error}\n{on_failure}", style="red")
        raise Exit(1) from None
    rows = table("stage", "against", "measure", "found", "allowed", numbers=2)
    for each in comparisons:
        rows.add_row(each.stage, each.against, each.measure, f"{each.value:.1e}", f"{each.allowed:.1e}")
    stdout.print(rows)
    stdout.print(on_success, soft_wrap=True)


def _tokenizer(source: Source) -> Any:
    source.checkpoint().config()  # A wrong name is the model's fault, not the tokenizer's.
    try:
        return source.load_tokenizer()
    except InputError as error:
        if source.tokenizer:
            raise
        note(f"Exporting without a tokenizer: {error}")
        return None

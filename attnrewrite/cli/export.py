"""`attnrewrite export`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Exit, Option

from attnrewrite.cli.console import note, stderr, stdout, table
from attnrewrite.cli.options import Source
from attnrewrite.errors import InputError
from attnrewrite.plan import Plan

if TYPE_CHECKING:
    from attnrewrite.tools.exporting.checking import Comparison

FAILED_CHECK = 1


class Format(StrEnum):
    onnx = "onnx"
    pt2 = "pt2"


def export(
    source: Source,
    out: Annotated[Path, Option(metavar="DIR", help="The export's folder. Your other files there are kept.")],
    format: Annotated[Format | None, Option(case_sensitive=False, help="Default: onnx.")] = None,
    opset: Annotated[int | None, Option(help="The ONNX opset. Default: 18.")] = None,
    max_length: Annotated[
        int | None, Option(min=1, help="The most slots in the cache. Default: the plan's, or the trained length.")
    ] = None,
    check_only: Annotated[bool, Option("--check-only", help="Check the export in DIR, and write nothing.")] = False,
) -> None:
    """Write a checked ONNX or torch.export file that runs without attnrewrite."""
    if check_only:
        if (format, opset, max_length) != (None, None, None):
            raise InputError("--check-only reads the format, opset and length from the manifest; leave them out")
        check_existing(source, out)
        return
    plan, rules, name = source.load_plan(), source.load_rules(), str(format or Format.onnx)

    from attnrewrite.tools import exporting
    from attnrewrite.tools.exporting.formats import format_named

    format_named(name, opset)  # Fail before the weights are read.
    tokenizer, model = _tokenizer(source), source.load_model()
    try:
        with stderr.status("Exporting and checking"):
            comparisons = exporting.export(
                model, plan, out, format=name, opset=opset, max_length=max_length, tokenizer=tokenizer, rules=rules
            )
    except exporting.ExportMismatch as error:
        note(f"check failed: {error}\nNothing was written to {out}.", style="red")
        raise Exit(FAILED_CHECK) from None
    _show(comparisons, f"Exported to {out}.")


def check_existing(source: Source, folder: Path) -> None:
    """Print how the export in `folder` compares with the model, or exit with 1 if it is wrong."""
    plan, rules = source.load_plan(), source.load_rules()

    from attnrewrite.tools.exporting import ExportMismatch, check_export, read_checkable

    read_checkable(folder.expanduser(), source.trust_remote_code)  # Fail before the weights are read.
    model, given = source.load_model(), plan if source.plan or plan != Plan() else None
    try:
        with stderr.status("Checking"):
            comparisons = check_export(model, given, folder, trust_code=source.trust_remote_code, rules=rules)
    except ExportMismatch as error:
        note(f"check failed: {error}", style="red")
        raise Exit(FAILED_CHECK) from None
    _show(comparisons, f"The export in {folder} matches.")


def _tokenizer(source: Source) -> Any:
    source.checkpoint().config()  # A wrong name is the model's fault, not the tokenizer's.
    try:
        return source.load_tokenizer()
    except InputError as error:
        if source.tokenizer:
            raise
        note(f"Exporting without a tokenizer: {error}")
        return None


def _show(comparisons: list["Comparison"], conclusion: str) -> None:
    rows = table("stage", "against", "measure", "found", "allowed", numbers=2)
    for each in comparisons:
        rows.add_row(each.stage, each.against, each.measure, f"{each.value:.1e}", f"{each.allowed:.1e}")
    stdout.print(rows)
    stdout.print(conclusion, soft_wrap=True)

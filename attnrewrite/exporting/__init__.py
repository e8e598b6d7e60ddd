"""`attnrewrite.export`: the planned graph as a checked file that runs without attnrewrite."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from attnrewrite.compiler import compile
from attnrewrite.exporting.checking import ExportMismatch, StageError
from attnrewrite.exporting.formats import format_named
from attnrewrite.exporting.steps import check_folder, plan_to_check, plan_to_export, write_folder
from attnrewrite.hf.loading import tokenizer_on_disk
from attnrewrite.passes import Pass
from attnrewrite.patterns.rules import Rule
from attnrewrite.plan.plan import Plan, PlanLike
from attnrewrite.support.files import PathLike

__all__ = ["ExportMismatch", "check_export", "export"]


def export(
    model: nn.Module,
    plan: PlanLike,
    out: PathLike,
    *,
    format: str = "onnx",
    opset: int | None = None,
    max_length: int | None = None,
    tokenizer: Any = None,
    rules: Sequence[Rule] = (),
    passes: Sequence[Pass] = (),
) -> list[StageError]:
    """Write the model under `plan` into the folder `out`, and return the comparisons that the written file passed.

    Raises ExportMismatch if it fails one. After any error, `out` is as it was.

    Args:
        model: As for `compile`. It is left unchanged.
        plan: As for `compile`.
        out: A folder, which is made if need be. An earlier export there is replaced, and other files stay.
        format: "onnx" or "pt2".
        opset: For ONNX. The default is 18.
        max_length: Takes the place of the plan's `buckets.max_length`.
        tokenizer: A tokenizer to copy, or its folder or hub name. The default is the model's own, if that is on disk.
        rules: As for `compile`.
        passes: As for `compile`. The file holds what they compute, and runs without them.
    """
    target = format_named(format, opset)
    fast = compile(model, plan_to_export(Plan.load(plan), max_length), rules=rules, passes=passes)
    return write_folder(fast, target, Path(out), tokenizer_on_disk(model) if tokenizer is None else tokenizer)


def check_export(
    model: nn.Module,
    plan: PlanLike,
    folder: PathLike,
    *,
    trust_code: bool = False,
    rules: Sequence[Rule] = (),
    passes: Sequence[Pass] = (),
) -> list[StageError]:
    """Check an existing export as `export` does. With `plan=None`, the plan is the one in its manifest.

    An export that was made with `passes` needs the same ones here.
    torch can run code from a pt2 file as it loads it, so that format needs `trust_code`.
    """
    plan = plan_to_check(None if plan is None else Plan.load(plan), Path(folder), trust_code)
    return check_folder(compile(model, plan, rules=rules, passes=passes), Path(folder))

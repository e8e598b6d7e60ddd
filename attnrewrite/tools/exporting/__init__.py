"""`attnrewrite.export`: the planned graph as a checked file that runs without attnrewrite."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from torch import nn

from attnrewrite.compiler import compile
from attnrewrite.errors import Error, InputError, PlanError, UnsupportedModel
from attnrewrite.files import PathLike
from attnrewrite.hf.loading import Checkpoint, tokenizer_on_disk
from attnrewrite.identity import model_name
from attnrewrite.model import CompiledModel
from attnrewrite.patterns.rules import Rule
from attnrewrite.plan import Plan, PlanLike
from attnrewrite.tools.exporting.checking import Comparison, ExportMismatch, compare, summary
from attnrewrite.tools.exporting.folder import Destination, digests
from attnrewrite.tools.exporting.formats import format_named
from attnrewrite.tools.exporting.interface import interface_of
from attnrewrite.tools.exporting.manifest import Interface, Manifest
from attnrewrite.tools.exporting.portable import refuse_the_unportable, trace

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
) -> list[Comparison]:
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
    """
    target, plan = format_named(format, opset), _exportable(Plan.load(plan), max_length)
    destination = Destination(Path(out).expanduser(), format)
    with destination.staging() as staged:
        _save_tokenizer(tokenizer_on_disk(model) if tokenizer is None else tokenizer, staged)
        earlier = destination.make_way(staged, target.files)

        fast = compile(model, plan, rules=rules)
        program, interface = fast._planned.program, interface_of(fast._planned)
        refuse_the_unportable(program)
        target.refuse_what_it_cannot_hold(program)
        if max_length and max_length > program.limit.tokens:
            raise InputError(
                f"a max length of {max_length:,} is too long: {program.limit.reason}. "
                f"Use {program.limit.tokens:,} or less."
            )
        try:
            target.write(trace(program, interface), interface, staged)
        except (Error, OSError):
            raise
        except Exception as error:  # torch's exporters have no common class of error.
            advice = " The pt2 format holds more ops." if format == "onnx" else ""
            raise UnsupportedModel(f"torch cannot write this graph as {format}: {summary(error)}{advice}") from error

        files = {name: digest for name, digest in digests(staged).items() if not destination.is_shared(name, earlier)}
        Manifest(format, target.opset, model_name(model), plan.to_dict(), _eos_ids(fast), interface, files).save(staged)
        return _check(staged, fast)


def check_export(
    model: nn.Module, plan: PlanLike, folder: PathLike, *, trust_code: bool = False, rules: Sequence[Rule] = ()
) -> list[Comparison]:
    """Check an existing export as `export` does. With `plan=None`, the plan is the one in its manifest.

    torch can run code from a pt2 file as it loads it, so that format needs `trust_code`.
    """
    folder = Path(folder).expanduser()
    recorded = Plan.load(read_checkable(folder, trust_code).plan)
    plan = recorded if plan is None else Plan.load(plan)
    return _check(folder, compile(model, _exportable(plan, recorded.buckets.max_length), rules=rules))


def read_checkable(folder: Path, trust_code: bool) -> Manifest:
    """The manifest of an export that may be loaded."""
    manifest = Manifest.load(folder)
    format_named(manifest.format, manifest.opset)
    if manifest.format == "pt2" and not trust_code:
        raise InputError(
            f"loading a pt2 file can run code that came with it. If you trust {folder}, "
            "pass --trust-remote-code (in Python, trust_code=True)."
        )
    return manifest


def _check(folder: Path, fast: CompiledModel) -> list[Comparison]:
    manifest, expected = Manifest.load(folder), interface_of(fast._planned)
    if unlike := [
        f.name for f in fields(Interface) if getattr(manifest.interface, f.name) != getattr(expected, f.name)
    ]:
        raise ExportMismatch(f"the export is not of this model, dtype and plan: they differ in {', '.join(unlike)}")
    target = format_named(manifest.format, manifest.opset)
    try:
        run = target.load(folder)
    except Exception as error:  # Each runtime has errors of its own.
        raise ExportMismatch(f"{target.files[0]} does not load: {summary(error)}") from error
    return compare(run, expected, fast)


def _exportable(plan: Plan, max_length: int | None) -> Plan:
    if plan.parallel.tensor > 1:
        raise PlanError("an export runs in one process, so it cannot hold parallel.tensor. Remove it from the plan.")
    return plan if max_length is None else replace(plan, buckets=replace(plan.buckets, max_length=max_length))


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = Checkpoint(str(tokenizer)).tokenizer()
    if hasattr(tokenizer, "save_pretrained"):
        tokenizer.save_pretrained(folder)
    elif tokenizer is not None:
        raise InputError(f"tokenizer is a {type(tokenizer).__name__}; give one from transformers, a folder or a name")


def _eos_ids(fast: CompiledModel) -> list[int]:
    ids = fast.generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or ())

"""The steps before and after `compile`, which the Python functions and the command share."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from attnrewrite.backends.portable.lowering import refuse_the_unportable
from attnrewrite.errors import Error, InputError, PlanError, UnsupportedModel
from attnrewrite.exporting.checking import ExportMismatch, StageError, compare, refuse_a_long_check, summary
from attnrewrite.exporting.folder import Destination
from attnrewrite.exporting.formats import Format, format_named
from attnrewrite.exporting.manifest import Interface, Manifest, record_passes, require_recorded_passes
from attnrewrite.exporting.tracing import interface_of, trace
from attnrewrite.hf.endings import reply_ending
from attnrewrite.hf.loading import Checkpoint
from attnrewrite.hf.text import message
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.model import CompiledModel, parts_of
from attnrewrite.passes.latent import EXPANDED, Latent
from attnrewrite.plan.plan import Plan
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.torch_private import TRACING


def plan_to_export(plan: Plan, max_length: int | None) -> Plan:
    if plan.parallel.tensor > 1:
        raise PlanError("an export runs in one process, so it cannot hold parallel.tensor. Remove it from the plan.")
    plan = replace(plan, latent=EXPANDED, fuse=plan.fuse is True)  # A few checks do not repay building kernels.
    return plan if max_length is None else replace(plan, buckets=replace(plan.buckets, max_length=max_length))


def plan_to_check(plan: Plan | None, folder: Path, trust_code: bool) -> Plan:
    """`plan` or else the manifest's, for an export that may be loaded."""
    manifest = Manifest.load(folder.expanduser())
    format_named(manifest.format, manifest.opset)
    if manifest.format == "pt2" and not trust_code:
        raise InputError(
            f"loading a pt2 file can run code that came with it. If you trust {folder}, "
            "pass --trust-remote-code (in Python, trust_code=True)."
        )
    recorded = Plan.load(manifest.plan)
    return plan_to_export(plan or recorded, recorded.buckets.max_length)


def write_folder(fast: CompiledModel, target: Format, folder: Path, tokenizer: Any) -> list[StageError]:
    planned = parts_of(fast).planned
    program = planned.program
    interface = interface_of(planned, target)
    _refuse_to_export(program)
    refuse_a_long_check(interface)
    target.refuse_what_it_cannot_hold(program)
    if (wanted := fast.plan.buckets.max_length or 0) > program.limit.tokens:
        raise PlanError(
            f"a max length of {wanted:,} is too long: {program.limit.reason}. Use {program.limit.tokens:,} or less."
        )

    tokenizer = _loaded(tokenizer)
    ending = reply_ending(fast.generation_config, tokenizer, [message("user", "Hello")])
    destination = Destination(folder.expanduser(), target.name)
    with destination.staging() as staged:
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        record_passes(planned.given, staged)
        destination.replaceable(staged, target.files)  # Fail before the slow part.
        try:
            # Under autocast the file would hold its casts. ONNX conversion traces too.
            with TRACING, torch.autocast("cpu", enabled=False):
                target.write(trace(program, interface, target.own_lowerings()), interface, staged)
        except (Error, OSError):
            raise
        except Exception as error:  # torch's exporters have no common class of error.
            advice = " The pt2 format holds more ops." if target.name == "onnx" else ""
            raise UnsupportedModel(f"cannot write this graph as {target.name}: {summary(error)}{advice}") from error
        Manifest(
            format=target.name,
            opset=target.opset,
            model=fast.report.model,
            # Every export is expanded and unfused, so none need say so.
            plan=replace(fast.plan, latent=Latent(), fuse=fast.plan.fuse or "auto").to_dict(),
            eos_token_ids=ending.tokens,
            interface=interface,
            files=destination.digests(staged),
            stop_strings=ending.stop_strings,
        ).save(staged)
        return check_folder(fast, staged)


def check_folder(fast: CompiledModel, folder: Path) -> list[StageError]:
    planned, folder = parts_of(fast).planned, folder.expanduser()
    _refuse_to_export(planned.program)
    manifest = Manifest.load(folder)
    require_recorded_passes(planned.given, manifest, folder)
    target = format_named(manifest.format, manifest.opset)
    expected = interface_of(planned, target)
    names = (field.name for field in fields(Interface))
    if unlike := [name for name in names if getattr(manifest.interface, name) != getattr(expected, name)]:
        raise ExportMismatch(f"the export is not of this model, dtype and plan: they differ in {', '.join(unlike)}")
    try:
        run = target.load(folder)
    except Exception as error:  # Each runtime has errors of its own.
        raise ExportMismatch(f"{target.files[0]} does not load: {summary(error)}") from error
    with torch.autocast("cpu", enabled=False), without_autocast(fast.device):
        return compare(run, expected, fast)


def _refuse_to_export(program: Program) -> None:
    if program.calls(ops.observe):
        raise PlanError("a plan that measures cannot be exported. Measure first, then export with the scales.")
    refuse_the_unportable(program)


def _loaded(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        return Checkpoint(str(tokenizer)).tokenizer()
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"tokenizer is a {type(tokenizer).__name__}; give one from transformers, a folder or a name")
    return tokenizer

"""Writes the results of `generate --prompts`."""

import json
import sys
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from attnrewrite.cli.console import note, progress, stderr, write
from attnrewrite.cli.prompts import Line
from attnrewrite.engine.requests import Answer, Request
from attnrewrite.errors import ContextOverflow, Error

if TYPE_CHECKING:
    from attnrewrite.engine.answering import Prepared
    from attnrewrite.engine.engine import Engine

_VERSION = 1


def answer_lines(
    engine: "Engine", lines: list[Line], requests: list[Request], options: dict[str, Any], seed: int | None
) -> None:
    """Checks every line, and then writes a line of JSON for each. One that fails on the way stops no other."""
    prepared = [
        # With one seed for all, a prompt that comes twice would get the same answer twice.
        _prepared(engine, line, request, options | {"seed": None if seed is None else seed + index})
        for index, (line, request) in enumerate(zip(lines, requests, strict=True))
    ]
    failures = []
    with progress() as update, closing(engine.try_generate(prepared)) as outcomes:
        update("Answering", 0, len(lines))
        for done, (line, outcome) in enumerate(zip(lines, outcomes, strict=True), 1):
            if isinstance(outcome, Exception):
                if not engine.alive:
                    raise outcome
                failures.append(f"line {line.number}: {outcome}")
            _write(_record(line, outcome))
            update("Answering", done, len(lines))
    if failures:
        raise Error(f"{len(failures):,} of {len(lines):,} prompts failed. The first was {failures[0]}")


def _prepared(engine: "Engine", line: Line, request: Request, options: dict[str, Any]) -> "Prepared":
    with line.blamed():
        try:
            return engine.prepare(replace(request, **options))
        except ContextOverflow as error:
            sizes = f"the prompt has {len(request.prompt):,} tokens, and --max-new-tokens is {options['max_tokens']:,}"
            raise ContextOverflow(f"{sizes}: {error}") from None


def _record(line: Line, outcome: Answer | Exception) -> dict[str, Any]:
    record = {"version": _VERSION, "line": line.number} | ({"id": line.content["id"]} if "id" in line.content else {})
    if isinstance(outcome, Exception):
        return record | {"error": str(outcome)}
    return record | {
        "text": outcome.text,
        "finish_reason": outcome.finish_reason,
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": len(outcome.tokens),
        "cached_tokens": outcome.cached_tokens,
        **({"reasoning_content": outcome.reasoning} if outcome.reasoning else {}),
    }


def _write(record: dict[str, Any]) -> None:
    if sys.stdout.isatty() and stderr.is_terminal:  # Only the bar's own console can write above it.
        note(json.dumps(record, ensure_ascii=False), style="none")
    else:
        write(json.dumps(record) + "\n")

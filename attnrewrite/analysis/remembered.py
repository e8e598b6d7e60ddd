"""Keeps a model's attention graph on disk, so that a later start neither traces the model nor runs the rules."""

from collections.abc import Sequence
from contextlib import suppress

from attnrewrite.analysis.recognize import BUILT_IN, recognize
from attnrewrite.capture.description import Indescribable, digest_of
from attnrewrite.capture.trace import Request
from attnrewrite.disk_cache import Entry, is_on, make_room
from attnrewrite.errors import Error
from attnrewrite.ir.program import Program
from attnrewrite.ir.serialisation import load_program, save_program
from attnrewrite.patterns.rules import Rule


def recall_or_recognize(request: Request, rules: Sequence[Rule], afresh: bool) -> tuple[Program, bool]:
    """The graph, and whether it came from the disk. It is checked against the model afterwards, like any other."""
    entry = _entry(request, rules)
    if entry and entry.path and entry.path.exists() and not afresh:
        with suppress(Error):  # It is damaged, or rests on the values of weights that have changed.
            program = load_program(entry.path, request.model)
            entry.mark_used()
            return program, True
    program = recognize(request, rules)
    if entry and entry.path:
        with suppress(Error):  # As with opaque modules, or a full disk.
            save_program(program, request.model, entry.path)
            make_room()
    return program, False


def _entry(request: Request, rules: Sequence[Rule]) -> Entry | None:
    if not is_on():
        return None
    built_in = {id(rule): index for index, rule in enumerate(BUILT_IN)}
    described = [built_in.get(id(rule), rule) for rule in rules]
    try:
        return Entry("program", digest_of(request.model, vars(request), described))
    except (Indescribable, RecursionError):
        return None

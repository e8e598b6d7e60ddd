"""An attention's masks, score functions and key range, as the pieces of source that its template pastes in."""

import math
from dataclasses import dataclass, replace

from attnrewrite.backends.source import KeySet, constant, recent_keys, sink_keys, varies_with_key
from attnrewrite.backends.triton.printer import TritonPrinter
from attnrewrite.expr.expressions import SCORE, Expr, apply, number, steps, substitute
from attnrewrite.ir.specs import AttentionSpec

LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Code:
    """Statements, for the sinks or for the recent keys."""

    before_keys: list[str]
    mask: list[str]
    """These set `visible`."""
    factor: float
    """What `s` is multiplied by before `score`."""
    score: list[str]
    """These leave in `s` the changed scores, in base 2."""


class VariantSource:
    def __init__(self, spec: AttentionSpec, interpreted: bool) -> None:
        sinks, recent = sink_keys(spec), recent_keys(spec)
        roots = [sinks.mask, sinks.score, recent.mask, recent.score, recent.first_seen, recent.first_open]
        self.printer = TritonPrinter(spec.heads, roots, interpreted)
        self.sinks = code_of(self.printer, sinks, spec.scale) if spec.sinks else None
        recent_code = code_of(self.printer, recent, spec.scale, recent.first_seen, recent.first_open)
        ends = [
            f"low = {self._reduced(recent.first_seen, 'min')}",
            f"shared = {self._reduced(recent.first_open, 'max')}",
        ]
        self.recent = replace(recent_code, before_keys=recent_code.before_keys + ends)
        self.has_open_tiles = recent.may_have_open_keys
        self.skips_tiles = recent.may_have_gaps
        self.has_wide_edges = "h" in recent.first_seen.variables and not recent.may_have_gaps
        """Heads that share a program may start far apart, and every tile between them is masked."""

    def _reduced(self, end: Expr, how: str) -> str:
        return f"tl.{how}({self.printer.value(end, 'tl.int32')})" if end.variables else str(constant(end))


def code_of(printer: TritonPrinter, keys: KeySet, scale: float, *ends: Expr) -> Code:
    factor, score = _without_factor(_times(keys.score, LOG2_E))
    before_keys = printer.before_keys(*ends, keys.mask, score)
    visible = [*printer.for_keys(keys.mask), f"visible = {_on_tile(printer, keys.mask)}"]
    changed = [] if score is SCORE else [*printer.for_keys(score), f"s = {_on_tile(printer, score)}"]
    return Code(before_keys, visible, factor * scale, changed)


def _on_tile(printer: TritonPrinter, x: Expr) -> str:
    value = printer.value(x, on_tile=True)
    if "score" in x.variables or x.variables >= {"q", "k"}:
        return value
    return f"tl.broadcast_to({value}, [BLOCK_M, BLOCK_N])"


def _times(x: Expr, factor: float) -> Expr:
    """`x * factor`, with the factor moved to where it is applied once instead of to every score."""
    if x.op in ("add", "sub") and sum("score" in arg.variables for arg in x.args) == 1:
        return apply(x.op, *(_times(arg, factor) for arg in x.args))
    if x.op == "mul":
        for fixed, other in (x.args, x.args[::-1]):
            if not varies_with_key(fixed):
                return other * _times(fixed, factor)
    return number(x.value * factor) if x.op == "number" else x * factor


def _without_factor(score: Expr) -> tuple[float, Expr]:
    """Where a function only reads the score times a number, that number can join the scale."""
    uses = [x for x in steps(score) if any(arg is SCORE for arg in x.args)]
    if len(uses) == 1 and uses[0].op in ("mul", "div") and uses[0].args[1].op == "number":
        value = uses[0].args[1].value
        if 1e-10 < abs(value) < 1e10:
            return value if uses[0].op == "mul" else 1 / value, substitute(score, {uses[0]: SCORE})
    return 1.0, score

"""Proves for which lengths a trace holds, and narrows the program's `start` and `limit` to them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import sympy
import torch
from torch.fx import Node

from attnrewrite.capture.guards import Assumption, bounds_of, value_at
from attnrewrite.expr.bounds import Bounds, exactly
from attnrewrite.ir.elements import Elements
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import ancestors, token_axes_of
from attnrewrite.ir.program import Limit, Program

_MOST_STEPS = 8192
_LARGEST_TRIAL = 2**24
"""In elements. A length that bounds cannot decide is tried, unless that needs a larger tensor."""


def narrow_to_assumptions(program: Program, assumptions: Sequence[Assumption]) -> None:
    for assumption in sorted(assumptions, key=lambda assumption: assumption.about_strides):
        if _always_holds(formula := assumption.formula):
            continue
        is_steady, agrees = partial(_is_steady, formula), partial(_agrees, formula, program.traced_length)
        _narrow(program, assumption.what, is_steady, agrees, spared=int(assumption.about_strides))


def _always_holds(formula: sympy.Basic) -> bool:
    """torch 2.11 assumes the like of `min(n * n, 2 * n * n) == n * n`. sympy can prove that, and bounds cannot."""
    own = {"Min": sympy.Min, "Max": sympy.Max}
    return formula.replace(lambda x: type(x).__name__ in own, lambda x: own[type(x).__name__](*x.args)) is sympy.true


def _is_steady(formula: sympy.Basic, lengths: Bounds) -> bool:
    return bounds_of(formula, lengths).constant is not None


def _agrees(formula: sympy.Basic, traced: int, length: int) -> bool:
    return bool(value_at(formula, length) == value_at(formula, traced))


def narrow_to_steady(program: Program, node: Node, what: str) -> None:
    """To the lengths at which `node`, which has no entry for each token, keeps the value that it was traced with."""
    program.consult([node])
    constants = Evaluator(program, program.traced_length)
    value = constants(node)
    rank = max(len(token_axes_of(used)) for used in ancestors([node]))

    def is_steady(lengths: Bounds) -> bool:
        return Elements(constants, lengths).steady(node) is not None

    def agrees(length: int) -> bool:
        with suppress(RuntimeError, IndexError):
            return length**rank <= _LARGEST_TRIAL and torch.equal(Evaluator(program, length)(node), value)
        return False

    _narrow(program, what, is_steady, agrees)


def _narrow(
    program: Program, what: str, is_steady: Callable[[Bounds], bool], agrees: Callable[[int], bool], spared: int = 0
) -> None:
    def furthest(stop: int) -> int:
        reached, stride = program.traced_length, abs(stop - program.traced_length)
        for _ in range(_MOST_STEPS):
            if reached == stop:
                break
            ahead = min(reached + stride, stop) if stop > reached else max(reached - stride, stop)
            if is_steady(exactly([reached, ahead])):
                reached, stride = ahead, 2 * stride
            elif stride > 1:
                stride //= 2
            elif agrees(ahead):
                reached = ahead
            else:
                break
        return reached

    if (last := furthest(program.limit.tokens)) + spared < program.limit.tokens:
        program.limit = Limit(last, f"past it, {what} changes with the length", movable=True)
    if not program.fixed and (first := furthest(program.start.tokens)) - spared > program.start.tokens:
        program.start = Limit(first, what)

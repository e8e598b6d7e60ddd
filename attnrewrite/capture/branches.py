"""Python branches on the length or on a tensor, which a traced graph no longer shows."""

import inspect
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir.evaluate import Evaluator, last_holding, thresholds
from attnrewrite.ir.nodes import aten, describe, operand
from attnrewrite.ir.program import Limit, Program

LONGEST_PROOF = 2**21
_USUAL_LENGTHS = [*range(2, 66), *(2**power for power in range(7, 22))]


class Branches(TorchFunctionMode):
    """Answers `if tensor:` with a guess, and leaves an assertion in the graph so that the guess can be checked."""

    def __init__(self) -> None:
        super().__init__()
        self.guesses: dict[str, bool] = {}
        self.latest: str | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        frame = inspect.currentframe()
        while frame and frame.f_globals["__name__"].partition(".")[0] in ("torch", "attnrewrite"):
            frame = frame.f_back
        self.latest = f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_lasti}" if frame else ""
        guess = self.guesses.setdefault(self.latest, False)
        aten._assert_async.msg(args[0] != 0 if guess else args[0] == 0, self.latest)
        return guess

    def flip(self, site: str) -> None:
        self.guesses[site] = not self.guesses[site]

    def assertions(self, program: Program) -> list[Node]:
        return [node for node in program.calls(aten._assert_async.msg) if node.args[1] in self.guesses]


def holds(program: Program, assertion: Node, length: int) -> bool:
    return bool(Evaluator(program, length)(operand(assertion)))


def limit_while(condition: Callable[[int], bool], marks: set[int], program: Program, what: str, fixed: bool) -> Limit:
    """How far `condition`, true at the traced length, stays true.

    Shorter lengths must agree as well, unless the plan has `fixed` the model's choices at the traced length.
    """
    lengths = {*_USUAL_LENGTHS, program.traced_length, *(mark + step for mark in marks for step in (-1, 0, 1))}
    shortest = program.traced_length if fixed else 2
    last = last_holding(condition, (length for length in lengths if shortest <= length <= LONGEST_PROOF))
    if last is None:
        return Limit()
    if last < program.traced_length:
        raise UnsupportedModel(
            f"{what} gives earlier tokens another result as the length grows, so no cache can hold them"
        )
    return Limit(last, f"past it, {what} changes with the length", movable=True)


def branch_limit(program: Program, assertion: Node, fixed: bool) -> Limit:
    what = f"a branch ({describe(operand(assertion))})"
    return limit_while(lambda length: holds(program, assertion, length), thresholds([assertion]), program, what, fixed)


def guard_limit(program: Program, guards: list[sympy.Expr], fixed: bool) -> Limit:
    """The limit from what tracing assumed about the length."""

    def limit_from(guard: sympy.Expr) -> Limit:
        def condition(length: int) -> bool:
            return bool(guard.xreplace({symbol: sympy.Integer(length) for symbol in guard.free_symbols}))

        marks = {abs(int(number)) for number in guard.atoms(sympy.Integer)}
        shown = guard.xreplace({symbol: sympy.Symbol("length") for symbol in guard.free_symbols})
        return limit_while(condition, marks, program, f"the model's code (it assumed {shown})", fixed)

    bound = min((limit_from(guard) for guard in guards if not isinstance(guard, sympy.Ne)), default=Limit())
    # Slicing a table leaves "length != its size" behind, which concerns strides and not values.
    unequal = (limit_from(guard) for guard in guards if isinstance(guard, sympy.Ne))
    return min([bound, *(limit for limit in unequal if limit.tokens + 1 < bound.tokens)])

"""Python branches on a tensor, which a traced graph no longer shows."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from attnrewrite.capture.sites import calling_site
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import operand
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import ASSERT


class Branches(TorchFunctionMode):
    """Answers `if tensor:` with a guess, and leaves an assertion in the graph so that the guess can be checked."""

    def __init__(self) -> None:
        super().__init__()
        self.guesses: dict[str, bool] = {}
        self.latest: str | None = None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.__bool__:
            return func(*args, **(kwargs or {}))
        self.latest = calling_site()
        guess = self.guesses.setdefault(self.latest, False)
        ASSERT(args[0] != 0 if guess else args[0] == 0, self.latest)
        return guess

    def flip(self, site: str) -> None:
        self.guesses[site] = not self.guesses[site]

    def assertions(self, program: Program) -> list[Node]:
        return [node for node in program.calls(ASSERT) if node.args[1] in self.guesses]


def holds(program: Program, assertion: Node, length: int) -> bool:
    return bool(Evaluator(program, length)(operand(assertion)))

"""Prints expressions as statements. Only numbers and our own names ever enter the source."""

from typing import Any

import torch

from attnrewrite.expr.expressions import Expr, steps
from attnrewrite.expr.formula import Formula


def varies_with_key(x: Expr) -> bool:
    return not x.variables.isdisjoint(("k", "score"))


def constant(x: Expr) -> Any:
    """The value of an expression that has no variables, as torch computes it."""
    return Formula(x, torch.device("cpu"))(None, torch.empty(0)).item()


class Printer:
    """One statement for each op. A subclass says how its language spells them."""

    def __init__(self) -> None:
        self.names: dict[Expr, str] = {}

    def before_keys(self, *roots: Expr) -> list[str]:
        """The statements that need only the query and the head, and so belong outside the loop over keys."""
        return [self.statement(x) for x in steps(*roots) if x.args and x.variables and not varies_with_key(x)]

    def for_keys(self, root: Expr) -> list[str]:
        """The other statements."""
        return [self.statement(x) for x in steps(root) if x.args and varies_with_key(x)]

    def name(self, x: Expr) -> str:
        return self.names.setdefault(x, f"x{len(self.names)}")

    def statement(self, x: Expr) -> str:
        raise NotImplementedError

"""What a model does to its scores, and what we take that to mean."""

from dataclasses import dataclass
from typing import NamedTuple

from torch.fx import Node

from attnrewrite.expr.expressions import Expr

HIDDEN = -5e3
"""A bias below this hides a key. Old models use -1e4 in place of minus infinity."""


@dataclass(frozen=True)
class Term:
    """One step applied to the scores."""

    kind: str
    table: Node | None = None
    number: float = 0.0
    outer: tuple[int, ...] = ()
    """The scores' axes before [queries, keys] at this step, against which `table` broadcasts."""


class Scoring(NamedTuple):
    """All the steps together, as the fields of attention's spec."""

    scale: float
    mask: Expr
    score: Expr

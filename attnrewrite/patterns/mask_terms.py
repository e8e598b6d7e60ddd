"""What a model does to its scores, and what we take that to mean."""

from dataclasses import dataclass

from torch.fx import Node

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

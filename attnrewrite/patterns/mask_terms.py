"""What a model does to its scores, and what we take that to mean."""

from dataclasses import dataclass

from torch.fx import Node

from attnrewrite.ir.specs import FULL, AttentionSpec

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


@dataclass(frozen=True)
class Mask:
    window: int = FULL
    chunk: int = FULL
    slopes: tuple[float, ...] = ()
    rounded_slopes_gain: float | None = None

    def as_spec(self) -> AttentionSpec:
        fields = {
            "native_window": self.window,
            "native_chunk": self.chunk,
            "rounded_slopes_gain": self.rounded_slopes_gain,
        }
        return AttentionSpec(0, 1, 1, 1, 1, 1.0, slopes=self.slopes, **fields)  # type: ignore[arg-type]

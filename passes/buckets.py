"""The sizes that a cache may have, and the passes that end every plan."""

from dataclasses import dataclass
from typing import Any

from attnrewrite.errors import PlanError
from attnrewrite.expr.key_ranges import sinks_and_reach
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.passes.base import Pass, Phase, Planning, Section, Silent
from attnrewrite.passes.logits import SelectLogits
from attnrewrite.passes.stores import InsertCache
from attnrewrite.plan import keys


@dataclass(frozen=True)
class Buckets(Section, section="buckets", phase=Phase.CACHE):
    size: int | None = None
    lengths: tuple[int, ...] | None = None
    max_length: int | None = None
    chunk: int | None = None

    def __post_init__(self) -> None:
        for name in ("size", "max_length", "chunk"):
            self._check(name, keys.tokens)
        if self.size is not None and self.lengths is not None:
            raise PlanError("[buckets] takes size or lengths, not both")
        self._check("lengths", _lengths)

    def choose_passes(self, planning: Planning) -> list[Pass]:
        has_own_masks = any(current.phase is Phase.MASK for current in planning.passes)
        has_own_masks |= not all(layer.spec.is_standard for layer in planning.layers)
        return [*[KeepVisible()] * has_own_masks, InsertCache(), SelectLogits()]

    @property
    def most_slots(self) -> int | None:
        return self.max_length or (self.lengths[-1] if self.lengths else None)

    def round_up(self, length: int) -> int:
        """The bucket that holds `length` tokens."""
        if self.lengths:
            bucket = next((bucket for bucket in self.lengths if bucket >= length), self.max_length or length)
        elif self.size:
            bucket = -(-length // self.size) * self.size
        else:
            bucket = max(64, 1 << (length - 1).bit_length())
        return min(bucket, self.most_slots or bucket)


def _lengths(key: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple) or not value:
        raise PlanError(f"{key} is {value!r}; use a list such as [256, 1024]")
    return tuple(sorted({keys.tokens(f"an entry of {key}", length) for length in value}))


@dataclass(frozen=True)
class KeepVisible(Silent, name="retention", phase=Phase.SCORE):
    """A mask that shows only some first keys and some recent ones gets the sinks and the window that hide no more."""

    exact = True

    def apply(self, program: Program) -> None:
        for node in program.attentions():
            if (spec := ops.spec_of(node)).spans or spec.reach < FULL or spec.chooses:
                continue
            sinks, reach = sinks_and_reach(spec.mask, max(spec.model_heads) + 1)
            if reach < FULL:
                ops.update_spec(node, sinks=sinks, spans=(reach,) * spec.heads)

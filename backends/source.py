"""What generated kernels compute for the sinks and the recent keys, and its expressions as statements.

Only numbers and our own names ever enter the source.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch

from attnrewrite.expr.expressions import FULL, TRUE, ZERO, Expr, K, Q, Sum, apply, steps, substitute
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import Intervals
from attnrewrite.ir.specs import AttentionSpec, Variant

LONGEST = FULL + 1024
"""A tile may reach past the last token, and its hidden keys are computed too."""


@dataclass(frozen=True)
class KeySet:
    mask: Expr
    score: Expr
    first_seen: Expr
    """The query sees no key before this one. Like `first_open`, it is between 0 and LONGEST."""
    first_open: Expr
    """It sees every key from this one to its own."""

    @property
    def may_have_gaps(self) -> bool:
        """Otherwise every key from `first_seen` on is visible, and looking for keys to skip is in vain."""
        return self.first_seen is not self.first_open

    @property
    def may_have_open_keys(self) -> bool:
        """Otherwise every key needs the mask."""
        return not any((part > Q) is TRUE for part in _operands_of_maximum(self.first_open))


def sink_keys(spec: AttentionSpec) -> KeySet:
    return KeySet(*spec.for_sinks, ZERO, Q + 1)


def listed_keys(variant: Variant) -> KeySet:
    """For a kernel that gathers its keys, and leaves out those that follow the query."""
    mask = substitute(variant.mask, {K <= Q: TRUE})
    return KeySet(mask, variant.score, ZERO, ZERO if mask is TRUE else Q + 1)


def recent_keys(spec: AttentionSpec) -> KeySet:
    first_seen, first_open = (_tidied(end, spec.heads) for end in spec.recent_keys)
    mask = spec.for_recent.mask
    if first_seen is first_open:
        # A kernel starts at the lowest `first_seen`, so one that never varies needs no comparison.
        mask = (K <= Q) & (first_seen <= K) if first_seen.variables else K <= Q
    return KeySet(mask, spec.for_recent.score, first_seen, first_open)


def _tidied(end: Expr, heads: int) -> Expr:
    """Drops each operand of a maximum that never wins, such as the reach, which would set layers' source apart."""
    intervals = Intervals(heads)
    kept = list(dict.fromkeys(_operands_of_maximum(end)))
    for part in kept[::-1]:
        if any(intervals.of_sum(Sum.of(other) - Sum.of(part))[0] >= 0 for other in kept if other is not part):
            kept = [other for other in kept if other is not part]
    end = reduce(partial(apply, "maximum"), kept)
    return end if intervals(end)[1] <= LONGEST else apply("minimum", end, LONGEST)


def _operands_of_maximum(x: Expr) -> list[Expr]:
    return [part for arg in x.args for part in _operands_of_maximum(arg)] if x.op == "maximum" else [x]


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

"""Reads a stored tensor with expressions for indices, in a form that shows which keys it hides."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnrewrite.expr.expressions import Expr, number, where
from attnrewrite.expr.pointwise import Translator
from attnrewrite.patterns.mask_terms import HIDDEN


def read_stored(table: Tensor, index: Sequence[Expr]) -> Expr:
    """`table[*index]`. An index out of range gives some value, since it stands for no real element."""
    pairs = zip(index, table.shape, strict=True)
    table = table[tuple(min(max(x.value, 0), size - 1) if x.op == "number" else slice(None) for x, size in pairs)]
    index = [place for place in index if place.op != "number"]
    if not index:
        return number(table.item())
    moving = [axis for axis, place in enumerate(index) if place.variables != {"h"}]
    if len(moving) == 2:
        table, index = _by_diagonal(table, index, *moving)
    if not moving or table.is_complex():
        return _look_up(table, index)
    hides = table.is_floating_point() and bool((table < HIDDEN).any())
    if table.dim() == 1 and (hides or _has_two_values(table)):
        return _between_runs(table, index[0])
    return _in_cases(table, index)


def _by_diagonal(table: Tensor, index: list[Expr], first: int, second: int) -> tuple[Tensor, list[Expr]]:
    """The same with one axis in place of these two, if each of their diagonals holds one value."""
    matrix = table.movedim((first, second), (-2, -1))
    if not torch.equal(matrix[..., 1:, 1:], matrix[..., :-1, :-1]):
        return table, index
    others = [place for axis, place in enumerate(index) if axis not in (first, second)]
    diagonals = torch.cat([matrix[..., 1:, 0].flip(-1), matrix[..., 0, :]], -1)
    return diagonals, [*others, index[second] - index[first] + (table.shape[first] - 1)]


def _between_runs(table: Tensor, place: Expr) -> Expr:
    """The first and the last run of equal values become comparisons, so that a stored window has a reach."""
    changes = ((table[1:] != table[:-1]).nonzero().flatten() + 1).tolist()
    if not changes:
        return number(table[0].item())
    first, last = changes[0], changes[-1]
    rest = number(table[-1].item())
    if first < last:
        rest = where(place < last, _in_cases(table[first:last], [place - first]), rest)
    return where(place < first, table[0].item(), rest)


def _in_cases(table: Tensor, index: Sequence[Expr]) -> Expr:
    """A choice by a table of truth values, where the table has two values or some that hide a key."""
    if table.dtype == torch.bool:
        return _look_up(table, index)
    if _has_two_values(table):
        return where(_look_up(table == table.max(), index), table.max().item(), table.min().item())
    if not table.is_floating_point() or not (low := table < HIDDEN).any():
        return _look_up(table, index)
    hiding = table.where(low, table[low].max())
    return where(_look_up(low, index), _look_up(hiding, index), _look_up(table.masked_fill(low, 0), index))


def _has_two_values(table: Tensor) -> bool:
    return bool(((table == table.max()) | (table == table.min())).all())


def _look_up(table: Tensor, index: Sequence[Expr]) -> Expr:
    return Translator().look_up(table, index).expr

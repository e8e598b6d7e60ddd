"""The tables in lifted expressions: a model's stored tensors, and decisions that are safer looked up than computed."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.expr.expressions import FULL, Expr, K, Q, apply, lookup, number, steps, substitute, where
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import Intervals
from attnrewrite.expr.pointwise import MOST_TABLE_ENTRIES, Translator
from attnrewrite.expr.variants import HIDDEN, follows_distance
from attnrewrite.ir.evaluate import HOST, Evaluator
from attnrewrite.ir.nodes import is_tensor, shape_at, shape_of
from attnrewrite.ir.program import LONGEST_TRIAL, TRIAL_LENGTH, Program

MASK_MAY_CHANGE = "past it, the model's mask may change with the length"
_LONGEST_COMPUTED = 512
_INEXACT = {"div", "exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh", "sigmoid", "sin", "cos"}


def read_stored(table: Tensor, index: Sequence[Expr]) -> Expr:
    """`table[*index]`, in a form that shows which keys it hides.

    An index out of range gives some value, since it stands for no real element.
    """
    pairs = zip(index, table.shape, strict=True)
    table = table[tuple(min(max(x.value, 0), size - 1) if x.op == "number" else slice(None) for x, size in pairs)]
    index = [place for place in index if place.op != "number"]
    if not index:
        return number(table.item())
    moving = [axis for axis, place in enumerate(index) if place.variables != {"h"}]
    if len(moving) == 2:
        table, index = _by_diagonal(table, index, *moving)
        moving = [axis for axis, place in enumerate(index) if place.variables != {"h"}]
    if not moving or table.is_complex() or (moving == [len(index) - 1] and _is_steep_line(table)):
        return _look_up(table, index)
    is_matrix = moving == [len(index) - 2, len(index) - 1]
    if is_matrix and (simpler := _by_column(table, index)) is not None:
        return simpler
    if is_matrix and table.numel() > MOST_TABLE_ENTRIES and (simpler := _by_row(table, index)) is not None:
        return simpler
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


def _is_steep_line(table: Tensor) -> bool:
    """Steep ALiBi gets as low as a fill, but is no mask."""
    if not table.is_floating_point() or table.shape[-1] < 3 or not -math.inf < table.min() < HIDDEN:
        return False
    return bool(table.diff(n=2).abs().max() <= 4 * torch.finfo(table.dtype).eps * table.abs().max())


def _by_column(table: Tensor, index: list[Expr]) -> Expr | None:
    """For matrices that hold a mask and a bias for each key, as a buffer of ALiBi does."""
    own, matrices = table.diagonal(0, -2, -1), table.reshape(-1, *table.shape[-2:])
    if not table.is_floating_point() or table.shape[-1] != table.shape[-2] or own.min() == own.max():
        return None
    fill = matrices[0].min()
    hidden = matrices[0] == fill
    if fill >= HIDDEN or not all(torch.equal(x, torch.where(hidden, fill, x.diagonal())) for x in matrices):
        return None
    return where(read_stored(hidden, index[-2:]), fill.item(), read_stored(own, [*index[:-2], index[-1]]))


def _by_row(table: Tensor, index: list[Expr]) -> Expr | None:
    """For a mask in which each query sees one run of keys, as in blocks."""
    if table.dim() != 2 or not _has_two_values(table):
        return None
    seen, columns = table == table[0, 0], torch.arange(table.shape[1], device=HOST)
    first = seen.byte().argmax(1, keepdim=True)
    stop = first + seen.sum(1, keepdim=True)
    if not torch.equal(seen, (first <= columns) & (columns < stop)):
        return None
    row, column = index
    inside = (_look_up(first[:, 0], [row]) <= column) & (column < _look_up(stop[:, 0], [row]))
    return where(inside, table[0, 0].item(), table[~seen][0].item())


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


def computed_at_each_length(program: Program, node: Node) -> Tensor | None:
    """A tensor of positions at a short length, which becomes the limit. None unless shorter ones are its corners."""
    length = min(program.traced_length if program.fixed else _LONGEST_COMPUTED, program.limit.tokens, TRIAL_LENGTH)
    if not is_tensor(node) or math.prod(shape_at(shape_of(node), length)) > TRIAL_LENGTH**2:
        return None
    try:
        table: Tensor = Evaluator(program, length)(node)
    except (IndexError, RuntimeError):  # The model reads a table of its own that is shorter.
        return None
    # Under a fixed plan, the model's mask for the traced length is the one that counts.
    for shorter in () if program.fixed else range(program.start.tokens, length):
        if not torch.equal(own := Evaluator(program, shorter)(node), table[tuple(map(slice, own.shape))]):
            return None
    program.limit_to(length, MASK_MAY_CHANGE, movable=True)
    return table


def tabulated(program: Program, root: Expr) -> Expr:
    """`root` with tables by distance for the decisions that rest on the last bit of a function such as `log`.

    A bucket such as `int(log(distance / 8) / log(2))` has borders at which the result is a whole number, and a kernel
    whose `log` differs from torch's would choose another bucket there. A table that never settles on a last value ends
    at the trial length, as the context does.
    """
    reached = {root}
    tables = {}
    for x in reversed(steps(root)):
        if x in reached and _is_delicate(x):
            tables[x] = _table(program, x)
        elif x in reached:
            reached.update(x.args)
    return substitute(root, tables)


def _is_delicate(x: Expr) -> bool:
    decides = x.kind != "float" or x.op == "floor"
    return decides and x.variables == {"q", "k"} and follows_distance(x) and any(y.op in _INEXACT for y in steps(x))


def _table(program: Program, x: Expr) -> Expr:
    def is_settled(distance: int) -> bool:
        least, most = Intervals(1, FULL)(substitute(x, {Q: Q + distance}))
        return least == most

    last = next(filter(is_settled, (2**bits for bits in range(LONGEST_TRIAL.bit_length()))), None)
    if last is None:
        program.limit_to_trial(program.trial_length, "the model's mask or bias")
        last = program.limit.tokens - 1
    distances = torch.arange(last + 1, device=HOST)
    values = Formula(x, HOST)(None, distances, torch.zeros_like(distances))
    if x.kind == "bool":
        return read_stored(values, [Q - K])
    return lookup(values.numpy(), apply("minimum", apply("maximum", Q - K, 0), last))

"""Proves that a model's mask and bias are what was fitted to them, for every query, key and length at once."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from attnrewrite.expr.bounds import FALSE, TRUE, Bounds, choose, exactly, less, unequal
from attnrewrite.expr.variants import Familiar
from attnrewrite.ir.elements import Elements
from attnrewrite.ir.evaluate import Evaluator, last_holding
from attnrewrite.ir.nodes import shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.walk import UnknownOp
from attnrewrite.patterns.mask_terms import HIDDEN, Term


@dataclass(frozen=True)
class _Region:
    """The corners of a set of (query, key, length), all visible or all hidden."""

    visible: bool
    query: Bounds
    key: Bounds
    length: Bounds
    blocks: tuple[Bounds, ...]

    @staticmethod
    def of(visible: bool, corners: Sequence[tuple[int, int]], longest: int, block: int = 0) -> "_Region":
        query, key = np.array([*corners, *corners]).T
        length = np.concatenate([np.max(corners, 1) + 1, [longest] * len(corners)])
        blocks = (exactly(query // block), exactly(key // block)) if block else ()
        return _Region(visible, exactly(query), exactly(key), exactly(length), blocks)


def _square(last: int) -> list[tuple[int, int]]:
    return [(0, 0), (0, last), (last, 0), (last, last)]


def _after(last: int) -> list[tuple[int, int]]:
    """The corners of all pairs up to `last` in which the second comes after the first."""
    return [(0, 1), (0, last), (last - 1, last)] if last else []


def _regions(mask: Familiar, longest: int) -> Iterator[_Region]:
    last = longest - 1
    if mask.block < longest:
        size, final = mask.block, last // mask.block
        same, anywhere = [(0, 0), (final, final)], _square(size - 1)
        for visible, blocks, places in (
            (True, same, [(0, 0), (size - 1, 0), (size - 1, size - 1)]),
            (False, same, _after(size - 1)),
            (False, _after(final), anywhere),
            (False, [pair[::-1] for pair in _after(final)], anywhere),
        ):
            if corners := [(a * size + query, b * size + key) for a, b in blocks for query, key in places]:
                yield _Region.of(visible, corners, (final + 1) * size, size)
        return
    yield _Region.of(False, _after(last), longest)
    reach = min(mask.window - 1, last)
    yield _Region.of(True, [(0, 0), (reach, 0), (last, last - reach), (last, last)], longest)
    if mask.window < longest:
        yield _Region.of(False, [(mask.window, 0), (last, 0), (last, last - mask.window)], longest)


class MaskProof:
    def __init__(self, program: Program, terms: Sequence[Term], dtype: torch.dtype, shifts_matter: bool) -> None:
        self.terms, self.dtype, self.shifts_matter = terms, dtype, shifts_matter
        self.constants = Evaluator(program, program.traced_length)
        by_head = (term for term in terms if term.table and math.prod(shape_of(term.table)[:-2]) > 1)
        self.heads = max((math.prod(term.outer) for term in by_head), default=1)

    def longest(self, mask: Familiar, wanted: int) -> int:
        """The greatest length, up to `wanted`, for which the proof goes through."""

        def holds(length: int) -> bool:
            with suppress(UnknownOp):
                cases = itertools.product(range(self.heads), _regions(mask, length))
                return all(self._holds(mask, head, region) for head, region in cases)
            return False

        last = last_holding(holds, [2, wanted])
        return wanted if last is None else last

    def ignores_the_length(self, longest: int) -> bool:
        """Whether the mask for fewer tokens is sure to be a corner of the mask for more."""
        square = _Region.of(True, _square(longest - 1), longest)
        elements = Elements(self.constants, exactly([1, longest] * 4))
        with suppress(UnknownOp):
            for head in range(self.heads):
                self._bias(elements, head, square.query, square.key)
            return not elements.read_length
        return False

    def _holds(self, mask: Familiar, head: int, region: _Region) -> bool:
        elements = Elements(self.constants, region.length, region.blocks)
        bias, gain = self._bias(elements, head, region.query, region.key)
        own = FALSE if self.shifts_matter else self._bias(elements, head, region.query, region.query)[0]
        if not region.visible:
            return (bias - own).most < HIDDEN
        slope = mask.slopes[head % len(mask.slopes)] * (mask.rounded_slopes_gain or 1) if mask.slopes else 0
        is_absolute = self.shifts_matter and mask.rounded_slopes_gain is not None
        rest = bias - own - (region.key if is_absolute else region.key - region.query) * slope
        rounding = 4 * torch.finfo(torch.bfloat16 if mask.rounded_slopes_gain else self.dtype).eps
        tolerance = rounding * sum(np.minimum(abs(x.low), abs(x.high)) for x in (bias, own))
        is_close = np.isfinite(tolerance) & (np.maximum(abs(rest.low), abs(rest.high)) <= tolerance)
        return gain.constant == 1 and bool(is_close.all()) and (bool(mask.slopes) or own.least > HIDDEN)

    def _bias(self, elements: Elements, head: int, query: Bounds, key: Bounds) -> tuple[Bounds, Bounds]:
        """What is added to the score, and what the score is multiplied by."""
        bias, gain = FALSE, TRUE
        for term in self.terms:
            if term.kind == "causal":
                bias = choose(less(query, key), exactly(-math.inf), bias)
            elif term.table is None:
                bias *= term.number
            else:
                outer = np.unravel_index(head % math.prod(term.outer), term.outer) if term.outer else ()
                table = elements.broadcast(term.table, (*map(exactly, outer), query, key))
                if term.kind in ("add", "subtract"):
                    bias += table if term.kind == "add" else -table
                elif term.kind == "multiply":
                    bias, gain = bias * table, gain * table
                else:
                    hidden = unequal(table) if term.kind == "fill" else TRUE - unequal(table)
                    bias, gain = choose(hidden, exactly(term.number), bias), choose(hidden, FALSE, gain)
        return bias, gain

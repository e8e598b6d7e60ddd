"""Explains whatever a model adds to its scores as a causal mask, a window or chunk, and ALiBi, or refuses it.

A guess is fitted from a few rows, then compared with the model's own subgraph at lengths past every constant in it.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.capture.branches import LONGEST_PROOF
from attnrewrite.ir.evaluate import Evaluator, last_holding, thresholds
from attnrewrite.ir.nodes import ancestors, shape_of
from attnrewrite.ir.program import Limit, Program
from attnrewrite.ir.specs import FULL, AttentionSpec
from attnrewrite.patterns.rows import NeedsWholeMask, RowEvaluator
from attnrewrite.patterns.rules import Mismatch

HIDDEN = -5e3
"""A bias below this hides a key. Old models use -1e4 in place of minus infinity."""

_USUAL_PROOF = 2**15
_LONGEST_WHOLE_MASK = 2**12
_ELEMENTS_AT_ONCE = 2**18
_SAMPLED_ROWS = 32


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


def explain_mask(
    program: Program, terms: Sequence[Term], scale: float, dtype: torch.dtype, shifts_matter: bool
) -> Mask:
    """`shifts_matter` where sink logits make a bias count even if it is the same for a whole row."""
    tables = [term.table for term in terms if term.table]
    marks = thresholds(tables)
    wanted = max(_USUAL_PROOF, 2 * max(marks, default=0) + 2)
    try:
        length = min(wanted, LONGEST_PROOF, program.limit.tokens)
        mask = _Proof(program, terms, marks, dtype, shifts_matter, by_rows=True).run(length, scale)
    except NeedsWholeMask:
        length = min(_LONGEST_WHOLE_MASK, program.limit.tokens)
        mask = _Proof(program, terms, marks, dtype, shifts_matter, by_rows=False).run(length, scale)
    if length <= max(marks, default=0):
        program.limit = min(program.limit, Limit(length, "the model's mask could not be checked further"))
    return mask


@dataclass
class _Proof:
    program: Program
    terms: Sequence[Term]
    marks: set[int]
    dtype: torch.dtype
    shifts_matter: bool
    by_rows: bool

    def run(self, length: int, scale: float) -> Mask:
        whole = Evaluator(self.program, length)
        mask = self._fit_slopes()
        mask = self._fit_reach(whole, mask)
        candidates = [mask]
        if mask.slopes:
            for gain in (scale, 1.0):
                slopes = (torch.tensor(mask.slopes) / gain).bfloat16().tolist()
                candidates.append(replace(mask, slopes=tuple(slopes), rounded_slopes_gain=gain))
        short = [Evaluator(self.program, tokens) for tokens in (2, 5, 20, 67) if tokens < length]
        problems = []
        for candidate in candidates:
            found = (self._difference(candidate, at, rows) for at in (*short, whole) for rows in self._rows(at.length))
            if (problem := next(filter(None, found), None)) is None:
                return candidate
            problems.append(problem)
        raise Mismatch(f"the mask or bias is not causal with a window, chunks or ALiBi: {problems[0]}")

    def _bias(self, whole: Evaluator, rows: Tensor) -> tuple[Tensor, Tensor]:
        """What is added to the scores and what they are multiplied by, as [heads or 1, rows, keys]."""
        evaluator = RowEvaluator(whole, rows)
        bias, gain = torch.zeros(1, len(rows), whole.length), torch.ones(1, 1, 1)
        for term in self.terms:
            if term.kind == "causal":
                bias = bias.masked_fill(torch.arange(whole.length) > rows[:, None], -math.inf)
            elif term.table is None:
                bias = bias * term.number
            else:
                if self.by_rows:
                    table = torch.atleast_2d(evaluator.broadcastable(term.table, -2))
                else:
                    table = torch.atleast_2d(whole(term.table))
                    table = table if table.shape[-2] == 1 else table[..., rows, :]
                outer = term.outer if math.prod(table.shape[:-2]) > 1 else ()
                table = table.expand(*outer, -1, -1) if outer else table
                bias, gain = _apply(term, table.reshape(-1, *table.shape[-2:]), bias, gain)
        return bias, gain

    def _fit_slopes(self) -> Mask:
        bias, _ = self._bias(Evaluator(self.program, 2), torch.tensor([1]))
        slopes = bias[:, 0, 1] - bias[:, 0, 0]
        return Mask(slopes=tuple(slopes.tolist())) if slopes.any() and bool((slopes.abs() < -HIDDEN).all()) else Mask()

    def _fit_reach(self, whole: Evaluator, mask: Mask) -> Mask:
        def seen(row: int) -> Tensor:
            bias = self._bias(whole, torch.tensor([row]))[0][-1, 0, : row + 1]
            return bias - bias[row] - (mask.slopes or (0,))[-1] * torch.arange(-row, 1) > HIDDEN

        last = last_holding(lambda row: bool(seen(row)[0]), [1, whole.length - 1])
        if last is None:
            return mask
        # The first query that loses key 0 has either slid by one key or started a new chunk.
        return replace(mask, window=last + 1) if seen(last + 1)[1] else replace(mask, chunk=last + 1)

    def _rows(self, length: int) -> Iterator[Tensor]:
        tables = [term.table for term in self.terms if term.table]
        stored = any(node.op == "get_attr" and len(shape_of(node)) > 1 for node in ancestors(tables))
        if length <= 128 or (length <= _LONGEST_WHOLE_MASK and (stored or not self.by_rows)):
            rows = torch.arange(length)  # Any one entry of a stored mask could be the odd one.
        else:
            near = [
                mark * times + step for mark in self.marks | {length - 1} for times in (1, 2) for step in (-1, 0, 1)
            ]
            sampled = torch.randint(length, (_SAMPLED_ROWS,), generator=torch.Generator().manual_seed(0))
            rows = torch.cat([torch.tensor(near), sampled]).unique()
            rows = rows[rows < length]
        yield from rows.split(max(1, _ELEMENTS_AT_ONCE // length))

    def _difference(self, mask: Mask, whole: Evaluator, rows: Tensor) -> str | None:
        spec, keys = mask.as_spec(), torch.arange(whole.length)
        bias, gain = self._bias(whole, rows)
        expected = spec.bias(rows, keys) if mask.slopes else torch.zeros(1, len(rows), whole.length)
        own, expected_own = (x.gather(2, rows[:, None].expand(len(x), -1, 1)) for x in (bias, expected))
        tolerance = 4 * torch.finfo(self.dtype).eps * (bias.abs() + own.abs())
        if not self.shifts_matter:
            bias, expected = bias - own, expected - expected_own
        visible = spec.visible(rows, keys)
        agrees = ((bias - expected).abs() <= tolerance) & (gain == 1) & (own > -math.inf) & (tolerance < -HIDDEN)
        # Steep ALiBi hides far keys by itself, and half precision may have overflowed there.
        right = torch.where(visible, agrees | ((expected < HIDDEN) & (bias < HIDDEN)), bias < HIDDEN)
        if right.all():
            return None
        head, row, key = (~right).nonzero()[0].tolist()
        found = float(bias.expand_as(right)[head, row, key])
        what = (
            "sees"
            if not visible[0, row, key]
            else "does not see"
            if found < HIDDEN
            else f"has a bias of {found:.3g} for"
        )
        return f"among {whole.length:,} tokens, query {int(rows[row]):,} {what} key {key:,}"


def _apply(term: Term, table: Tensor, bias: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    if term.kind in ("add", "subtract"):
        return (bias + table if term.kind == "add" else bias - table), gain
    if term.kind == "multiply":
        return bias * table, gain * table
    hidden = table.bool() if term.kind == "fill" else ~table.bool()
    return torch.where(hidden, term.number, bias), torch.where(hidden, 0.0, gain)

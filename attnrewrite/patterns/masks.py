"""Explains whatever a model adds to its scores as a causal mask, a window or blocks, and ALiBi, or declines.

A guess is fitted from a few queries, then proved. Where the proof fails, every entry is computed as far as is
practical, and the context is limited to that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnrewrite.expr.expressions import K, Q
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.variants import Familiar
from attnrewrite.ir.evaluate import Evaluator, last_holding, thresholds
from attnrewrite.ir.program import Limit, Program
from attnrewrite.patterns.mask_proof import MaskProof
from attnrewrite.patterns.mask_terms import HIDDEN, Term
from attnrewrite.patterns.queries import NeedsWholeMask, QueryEvaluator
from attnrewrite.patterns.rules import Mismatch

_USUAL_FIT, _LONGEST_FIT = 2**15, 2**21
_SHORT_FIT = 2**7
_LONGEST_WHOLE_MASK = 2**12
_LONGEST_OF_ALL_LENGTHS = 512
"""A mask that cannot be proved, and may follow the length, is computed at every length up to this one."""
_ELEMENTS_AT_ONCE = 2**18


def explain_mask(
    program: Program, terms: Sequence[Term], scale: float, dtype: torch.dtype, shifts_matter: bool
) -> Familiar:
    """`shifts_matter` where sink logits make a bias count even if it is the same for all of a query's keys."""
    tables = [term.table for term in terms if term.table]
    program.consult(tables)
    trial = _Trial(program, terms, thresholds(tables), dtype, shifts_matter)
    try:
        mask = trial.fit(min(max(_USUAL_FIT, 2 * max(trial.marks, default=0) + 2), _LONGEST_FIT), scale)
    except NeedsWholeMask:
        trial.by_queries = False
        # A whole mask is large, and most unfamiliar ones show it in a short one.
        trial.fit(max(_SHORT_FIT, program.start.tokens), scale)
        mask = trial.fit(_LONGEST_WHOLE_MASK, scale)

    proof = MaskProof(program, terms, dtype, shifts_matter)
    if (proved := proof.longest(mask, program.limit.tokens)) < program.limit.tokens:
        _check_past_the_proof(program, mask, proved, trial, proof)
    return mask


def _check_past_the_proof(program: Program, mask: Familiar, proved: int, trial: "_Trial", proof: MaskProof) -> None:
    wanted = program.limit.tokens
    longest = min(wanted, program.trial_length if trial.by_queries else _LONGEST_WHOLE_MASK)
    # Under a fixed plan, the model's mask for the traced length is the one that counts.
    if program.fixed or proof.ignores_the_length(longest):
        length = min(longest, program.traced_length) if program.fixed else longest
        if length > proved:
            trial.check_every_query(mask, length)
        if max(length, proved) < wanted:
            program.limit_to_trial(max(length, proved), "the model's mask")
        return
    lengths = range(max(proved + 1, program.start.tokens), min(wanted, _LONGEST_OF_ALL_LENGTHS) + 1)
    for length in lengths:
        trial.check_every_query(mask, length)
    if (checked := max([proved, *lengths])) < wanted:
        program.limit = Limit(checked, "past it, the model's mask may change with the length", movable=True)


def _not_explained(problem: str) -> Mismatch:
    return Mismatch(f"the mask or bias is not causal with a window, blocks or ALiBi: {problem}")


@dataclass
class _Trial:
    """Computes the model's mask for chosen queries."""

    program: Program
    terms: Sequence[Term]
    marks: set[int]
    dtype: torch.dtype
    shifts_matter: bool
    by_queries: bool = True

    def fit(self, length: int, scale: float) -> Familiar:
        whole = Evaluator(self.program, min(length, self.program.limit.tokens))
        mask = self._fit_reach(whole, self._fit_slopes())
        candidates = [mask]
        if mask.slopes:
            for gain in (scale, 1.0):
                slopes = (torch.tensor(mask.slopes, dtype=torch.float32) / gain).bfloat16().tolist()
                candidates.append(replace(mask, slopes=tuple(slopes), rounded_slopes_gain=gain))
        lengths = range(self.program.start.tokens, whole.length)
        short = [Evaluator(self.program, tokens) for tokens in (2, 5, 20, 67) if tokens in lengths]
        problems = []
        for candidate in candidates:
            found = (self._difference(candidate, at, self._likely_queries(at.length)) for at in (*short, whole))
            if (problem := next(filter(None, found), None)) is None:
                return candidate
            problems.append(problem)
        raise _not_explained(problems[0])

    def check_every_query(self, mask: Familiar, length: int) -> None:
        if problem := self._difference(mask, Evaluator(self.program, length), torch.arange(length)):
            raise _not_explained(problem)

    def _bias(self, whole: Evaluator, queries: Tensor) -> tuple[Tensor, Tensor]:
        """What is added to the scores and what they are multiplied by, as [heads or 1, queries, keys]."""
        evaluator = QueryEvaluator(whole, queries)
        bias = torch.zeros(1, len(queries), whole.length, dtype=torch.float32)
        gain = bias.new_ones(1, 1, 1)
        for term in self.terms:
            if term.kind == "causal":
                bias = bias.masked_fill(torch.arange(whole.length) > queries[:, None], -math.inf)
            elif term.table is None:
                bias = bias * term.number
            else:
                if self.by_queries:
                    table = torch.atleast_2d(evaluator.broadcastable(term.table, -2))
                else:
                    table = torch.atleast_2d(whole(term.table))
                    table = table if table.shape[-2] == 1 else table[..., queries, :]
                outer = term.outer if math.prod(table.shape[:-2]) > 1 else ()
                table = table.expand(*outer, -1, -1) if outer else table
                bias, gain = _apply(term, table.reshape(-1, *table.shape[-2:]), bias, gain)
        return bias, gain

    def _fit_slopes(self) -> Familiar:
        bias, _ = self._bias(Evaluator(self.program, self.program.start.tokens), torch.tensor([1]))
        slopes = bias[:, 0, 1] - bias[:, 0, 0]
        return (
            Familiar(slopes=tuple(slopes.tolist()))
            if slopes.any() and bool((slopes.abs() < -HIDDEN).all())
            else Familiar()
        )

    def _fit_reach(self, whole: Evaluator, mask: Familiar) -> Familiar:
        def seen(query: int) -> Tensor:
            bias = self._bias(whole, torch.tensor([query]))[0][-1, 0, : query + 1]
            return bias - bias[query] - (mask.slopes or (0,))[-1] * torch.arange(-query, 1).float() > HIDDEN

        last = last_holding(lambda query: bool(seen(query)[0]), [1, whole.length - 1])
        if last is None:
            return mask
        # The first query that loses key 0 has either slid by one key or started a new block.
        return replace(mask, window=last + 1) if seen(last + 1)[1] else replace(mask, block=last + 1)

    def _likely_queries(self, length: int) -> Tensor:
        """Where a wrong fit most likely shows, so that the refusal can give an example."""
        if length <= 128:
            return torch.arange(length)
        near = [mark * times + step for mark in self.marks | {length - 1} for times in (1, 2) for step in (-1, 0, 1)]
        return torch.tensor(sorted({query for query in near if query < length}))

    def _difference(self, mask: Familiar, whole: Evaluator, queries: Tensor) -> str | None:
        parts = queries.split(max(1, _ELEMENTS_AT_ONCE // whole.length))
        return next(filter(None, (self._difference_in(mask, whole, part) for part in parts)), None)

    def _difference_in(self, mask: Familiar, whole: Evaluator, queries: Tensor) -> str | None:
        cpu, keys = torch.device("cpu"), torch.arange(whole.length)
        places = torch.arange(len(mask.slopes) or 1)[:, None, None], queries[:, None], keys
        bias, gain = self._bias(whole, queries)
        expected = Formula(mask.score, cpu)(*places, bias.new_zeros(1, len(queries), whole.length))
        own, expected_own = (x.gather(2, queries[:, None].expand(len(x), -1, 1)) for x in (bias, expected))
        tolerance = 4 * torch.finfo(self.dtype).eps * (bias.abs() + own.abs())
        if not self.shifts_matter:
            bias, expected = bias - own, expected - expected_own
        visible = Formula((K <= Q) & mask.mask, cpu)(*places)[None]
        agrees = ((bias - expected).abs() <= tolerance) & (gain == 1) & (own > -math.inf) & (tolerance < -HIDDEN)
        # Steep ALiBi hides far keys by itself, and half precision may have overflowed there.
        right = torch.where(visible, agrees | ((expected < HIDDEN) & (bias < HIDDEN)), bias < HIDDEN)
        if right.all():
            return None
        head, place, key = (~right).nonzero()[0].tolist()
        found = float(bias.expand_as(right)[head, place, key])
        what = (
            "sees"
            if not visible[0, place, key]
            else "does not see"
            if found < HIDDEN
            else f"has a bias of {found:.3g} for"
        )
        return f"among {whole.length:,} tokens, query {int(queries[place]):,} {what} key {key:,}"


def _apply(term: Term, table: Tensor, bias: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    if term.kind in ("add", "subtract"):
        return (bias + table if term.kind == "add" else bias - table), gain
    if term.kind == "multiply":
        return bias * table, gain * table
    hidden = table.bool() if term.kind == "fill" else ~table.bool()
    return torch.where(hidden, term.number, bias), torch.where(hidden, 0.0, gain)

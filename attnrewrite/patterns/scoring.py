"""Lifts what a model does to its scores into a mask and a score expression, and proves that a cache can hold it."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from attnrewrite.expr.expressions import FULL, SCORE, TRUE, ZERO, Expr, H, K, Q, number, steps, substitute
from attnrewrite.expr.intervals import Intervals, for_heads
from attnrewrite.expr.key_ranges import reach_of
from attnrewrite.expr.pointwise import Condition
from attnrewrite.expr.variants import HIDDEN, Standard
from attnrewrite.ir.domain import domain_of, first_query
from attnrewrite.ir.evaluate import last_holding
from attnrewrite.ir.program import Program
from attnrewrite.ir.walk import UnknownOp
from attnrewrite.patterns.hiding import MaskedScore, score_range, take_apart
from attnrewrite.patterns.lifting import COUNTS_IN_HALF, FOLLOWING, Lifter
from attnrewrite.patterns.normal_form import Normalizer
from attnrewrite.patterns.rules import Match, Mismatch
from attnrewrite.patterns.tables import tabulated

_NO_EXPRESSION = "the mask or bias cannot be written as an expression because of"
_WHAT = "the model's mask or bias"


class Scoring(NamedTuple):
    """All the steps on the scores together, as the fields of attention's spec."""

    scale: float
    mask: Expr
    score: Expr


class _Half(NamedTuple):
    """What enters the softmax for the keys up to the query, or for the later ones. See Lifter."""

    logit: Expr
    conditions: tuple[Condition, ...]
    unlifted: str


def lift_scoring(
    match: Match, heads: int, dtype: torch.dtype, logit: Callable[[Lifter], Expr], shifts_matter: bool
) -> Scoring:
    """`logit` lifts what enters the softmax, in which SCORE stands for the product of q and k."""
    memo = match.memo
    # Layers share their masks, so they share the lifters, which remember what they have lifted.
    if (heads, dtype) not in memo:
        memo[heads, dtype] = [Lifter(match.program, heads, dtype, later) for later in (False, True)]
    halves = [_lifted(lifter, logit) for lifter in memo[heads, dtype]]
    if (key := (heads, dtype, shifts_matter, *halves)) not in memo:
        normalizer = Normalizer(match.program, heads, dtype, shifts_matter)
        try:
            memo[key] = _Proof(match.program, heads).scoring(normalizer, *halves)
        except Mismatch as refusal:
            memo[key] = refusal
    found: Scoring | Mismatch = memo[key]
    if isinstance(found, Mismatch):
        raise found
    return found


def _lifted(lifter: Lifter, logit: Callable[[Lifter], Expr]) -> _Half:
    try:
        lifted = lifter.decided(logit(lifter))
    except UnknownOp as error:
        raise Mismatch(f"{_NO_EXPRESSION} {error}") from None
    conditions = (Condition(lifter.decided(holds), problem) for holds, problem in lifter.translator.conditions)
    return _Half(lifted, tuple(dict.fromkeys(x for x in conditions if x.holds is not TRUE)), lifter.unlifted)


class _Proof:
    """Each check narrows the program's limit to the lengths for which it holds, or refuses."""

    def __init__(self, program: Program, heads: int) -> None:
        self.program = program
        self.heads = heads

    def scoring(self, normalizer: Normalizer, earlier: _Half, later: _Half) -> Scoring:
        scale, logits = _without_scale(earlier.logit, later.logit)
        past, future = (take_apart(logit, self.heads) for logit in logits)
        conditions = [(x, ahead) for ahead, half in enumerate((earlier, later)) for x in half.conditions]
        if normal := normalizer.normal_form(past, future.fills):
            # How the model rounds its positions is no part of the normal form of ALiBi, though it is of a mask.
            if not any(x.op.startswith("round") for x in steps(past.mask, future.mask)):
                conditions = [(x, ahead) for x, ahead in conditions if x.problem != COUNTS_IN_HALF]
            self._is_causal(future.mask, conditions)
            last_scale, standard = normal
            return Scoring(scale * last_scale, standard.mask, standard.score)

        if unlifted := earlier.unlifted or later.unlifted:  # A short table is worth having only as a standard mask.
            raise Mismatch(f"{_NO_EXPRESSION} {unlifted}")
        _refuse_the_length(past.mask, past.score)
        past = MaskedScore(tabulated(self.program, past.mask), tabulated(self.program, past.score), past.fills)
        self._is_causal(future.mask, conditions)
        fills = self._by_head((*past.fills, *future.fills))
        highest_fill = cache(lambda length: max((score_range(x, 1, length)[1] for x in fills), default=-math.inf))
        hidden = self._longest(lambda length: highest_fill(length) < HIDDEN)
        self._limit(hidden, "a bias may undo the fill that hides a key")
        self._each_query_sees_a_key(past, highest_fill)
        last_scale, (score,) = _without_scale(past.score)
        mask = self._as_a_window(for_heads(past.mask, self.heads))
        return Scoring(scale * last_scale, mask, for_heads(score, self.heads))

    @property
    def _wanted(self) -> int:
        return self.program.limit.tokens

    def _by_head(self, roots: Iterable[Expr]) -> list[Expr]:
        """Intervals are tighter for one head at a time."""
        return list(dict.fromkeys(_for_head(root, head) for root in roots for head in range(self.heads)))

    def _longest(self, holds: Callable[[int], bool]) -> int:
        return last_holding(holds, 1, self._wanted)

    def _limit(self, tokens: int, problem: str) -> None:
        if tokens < min(self.program.traced_length, self._wanted):
            raise Mismatch(f"at a length of {tokens + 1:,}, {problem}")
        self.program.limit_to(tokens, f"past it, {problem}")

    def _is_causal(self, seen_later: Expr, conditions: Sequence[tuple[Condition, int]]) -> None:
        """No query sees a later key, and the conditions hold on which the expressions rest."""
        _refuse_the_length(seen_later, *(condition.holds for condition, _ in conditions))
        for hidden in self._by_head([~seen_later]):
            domain = domain_of(hidden, TRUE, 1, self._wanted - 1, self.program.trial_length - 1)
            if domain.fails:
                raise Mismatch(f"after the last step on the scores, an earlier query sees key {domain.tokens + 1:,}")
            self.program.limit_to_trial(domain.tokens + 1, _WHAT)
        for condition, ahead in conditions:
            self._holds(condition, ahead)

    def _holds(self, condition: Condition, ahead: int) -> None:
        """`ahead` is 1 for later keys, whose expressions reach one token past `q`."""
        holds = tabulated(self.program, condition.holds)
        domain = domain_of(holds, TRUE, self.heads, self._wanted - ahead, self.program.trial_length - ahead)
        if domain.fails or "score" in holds.variables:
            self._limit(domain.tokens + ahead, f"{_WHAT} {condition.problem}")
        else:
            self.program.limit_to_trial(domain.tokens + ahead, _WHAT)

    def _each_query_sees_a_key(self, past: MaskedScore, highest_fill: Callable[[int], float]) -> None:
        """One that sees none would average over all keys, later ones too. So would one whose scores near the fill."""

        def stands_out(score: Expr, length: int) -> bool:
            return score_range(score, 1, length)[0] > highest_fill(length) / 2

        def served_by(key: Expr, mask: Expr, score: Expr) -> int:
            is_seen, its_score = (substitute(x, {K: key}) for x in (mask, score))
            return self._longest(lambda length: Intervals(1, length)(is_seen)[0] == 1 and stands_out(its_score, length))

        by_head = ((_for_head(past.mask, head), _for_head(past.score, head)) for head in range(self.heads))
        first_blind_query = cache(partial(first_query, heads=1, start=0, has_a_key=False))
        for mask, score in dict.fromkeys(by_head):
            if (proved := served_by(Q, mask, score)) < self._wanted:
                proved = max(proved, served_by(ZERO, mask, score))
            if proved == self._wanted:
                continue
            tried = min(self._wanted, self.program.trial_length)
            if proved < tried and (query := first_blind_query(mask, stop=tried)) is not None:
                raise Mismatch(f"query {query:,} sees no key")
            checked = min(tried, self._longest(partial(stands_out, score)))
            if proved <= checked == tried:
                self.program.limit_to_trial(tried, _WHAT)
            else:
                self._limit(max(proved, checked), "a query may see no key whose score is far above the hidden ones")

    def _as_a_window(self, mask: Expr) -> Expr:
        """The standard spelling, if the mask is a window."""
        reach = reach_of(mask, self.heads)
        return Standard(window=reach).mask if Intervals(self.heads, FULL, reach)(mask)[0] == 1 else mask


def _refuse_the_length(*roots: Expr) -> None:
    if FOLLOWING in steps(*roots):
        raise Mismatch("the mask or bias depends on the length, so it changes for tokens that a cache holds")


def _for_head(root: Expr, head: int) -> Expr:
    return substitute(root, {H: number(head)}) if "h" in root.variables else root


def _without_scale(*roots: Expr) -> tuple[float, tuple[Expr, ...]]:
    """The positive factor with which every use of the score starts, and the roots without it."""
    users = [x for x in steps(*roots) if SCORE in x.args]
    if len(users) != 1 or SCORE in roots or users[0].op not in ("mul", "div"):
        return 1.0, roots
    first, second = users[0].args
    factor = first if second is SCORE and users[0].op == "mul" else second
    if factor.op != "number" or not 0 < factor.value < math.inf:
        return 1.0, roots
    rest, roots = _without_scale(*(substitute(root, {users[0]: SCORE}) for root in roots))
    return rest * (factor.value if users[0].op == "mul" else 1 / factor.value), roots

"""Restates a lifted mask and score as a window or blocks, a cap and ALiBi, however the model spells them.

Kernels, reports and saved caches know these forms. Their ALiBi differs from the model's only by the rounding of the
model's dtype, and by the bias of the query's own key, which the softmax ignores.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from attnrewrite.expr import bounds
from attnrewrite.expr.bounds import ANYTHING, FUNCTIONS, Bounds, exactly
from attnrewrite.expr.expressions import FULL, ON_TRUTH, SCORE, TRUE, Expr, H, K, Q, number, steps, substitute
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import for_heads
from attnrewrite.expr.variants import HIDDEN, Standard
from attnrewrite.ir.domain import domain_of
from attnrewrite.ir.evaluate import HOST, last_holding
from attnrewrite.ir.program import Program
from attnrewrite.patterns.hiding import MaskedScore
from attnrewrite.patterns.lifting import FOLLOWING
from attnrewrite.patterns.tables import MASK_MAY_CHANGE

_FLOAT32 = torch.finfo(torch.float32).eps
_STEPS = {"round_bfloat16": torch.finfo(torch.bfloat16).eps, "round_float16": torch.finfo(torch.float16).eps}
_ROUNDED_CORRECTLY = ("add", "sub", "mul", "div", "abs", "minimum", "maximum", "where", "floor")
_LEAST_CONTEXT = 512
"""A mask that changes with the length is of no use unless it stays as it is for this long."""


@dataclass(frozen=True)
class _Pairs:
    """A convex set of pairs of positions, and of numbers of tokens that follow them, given by its corners."""

    q: Bounds
    k: Bounds
    following: Bounds
    blocks: tuple[Bounds, ...] = ()

    @staticmethod
    def of(corners: Sequence[tuple[int, int]], length: int, block: int = FULL) -> "_Pairs":
        """Each pair in the shortest context that holds it, and in one of `length` tokens."""
        q, k = np.array([*corners, *corners]).T
        following = (length - 1 - q) * np.repeat([0, 1], len(corners))
        return _Pairs(exactly(q), exactly(k), exactly(following), (exactly(q // block), exactly(k // block)))


def _triangle(last: int) -> list[tuple[int, int]]:
    return [(0, 0), (last, 0), (last, last)]


def _seen_and_hidden(mask: Standard, length: int) -> Iterator[tuple[bool, _Pairs]]:
    """Sets that together hold every key up to its query, and whether `mask` shows each. It has a window or blocks."""
    last, size = length - 1, min(mask.window, mask.block, length)
    if mask.block < length:
        final, end = last // size, size - 1
        same = [(block * size + q, block * size + k) for block in (0, final) for q, k in _triangle(end)]
        starts = [((a + 1) * size, b * size) for a, b in _triangle(final - 1)]
        earlier = [(a + q, b + k) for a, b in starts for q in (0, end) for k in (0, end)]
        yield True, _Pairs.of(same, (final + 1) * size, size)
        yield False, _Pairs.of(earlier, (final + 1) * size, size)
        return
    yield True, _Pairs.of([(0, 0), (size - 1, 0), (last, length - size), (last, last)], length)
    if size < length:
        yield False, _Pairs.of([(q + size, k) for q, k in _triangle(last - size)], length)


class Normalizer:
    """`shifts_matter` where sink logits make a bias count even if it is the same for all of a query's keys."""

    def __init__(self, program: Program, heads: int, dtype: torch.dtype, shifts_matter: bool) -> None:
        self.program = program
        self.wanted = program.limit.tokens
        self.heads = heads
        self.dtype = dtype
        self.shifts_matter = shifts_matter

    def normal_form(self, past: MaskedScore, later_fills: Sequence[Expr]) -> tuple[float, Standard] | None:
        """The scale and the rest, to whose lengths the program is then limited. None unless all of it is standard."""
        score, fills = past.score, past.fills
        # A floor under the scores changes only those that it leaves hidden, if it is as low as a fill.
        if score.op == "maximum" and score.args[1].op == "number":
            score, fills = score.args[0], (*fills, score.args[1])
        terms = _terms(score)
        if (capped := _scale_and_cap({x: times for x, times in terms.items() if "score" in x.variables})) is None:
            return None
        scale, softcap = capped
        # Kernels scale after they mask, so a scale that is not positive has to stay in the score's expression.
        if not 0 < scale < math.inf or any(map(_weighs_the_score, steps(*fills, *later_fills))):
            return None
        biases = {x: times for x, times in terms.items() if "score" not in x.variables}
        bias = sum((x * times for x, times in biases.items()), number(0.0))
        if (mask := self._mask(past.mask)) is None or (alibi := self._alibi(bias, biases)) is None:
            return None
        hidden = last_holding(lambda length: self._fills_hide(fills, later_fills, bias, length), 2, self.wanted)
        if hidden < min(self.wanted, self.program.trial_length):
            return None
        seen, steady = mask
        self.program.limit_to(steady, MASK_MAY_CHANGE)
        self.program.limit_to(hidden, "past it, a bias may undo the fill that hides a key")
        return scale, replace(alibi, window=seen.window, block=seen.block, softcap=softcap)

    def _mask(self, mask: Expr) -> tuple[Standard, int] | None:
        """And the length up to which it holds. The first query that loses key 0 gives the window or the block."""
        wanted, follows_length = self.wanted, FOLLOWING in steps(mask)
        shown, zero = _for_the_last_query(mask), torch.tensor(0, device=HOST)
        size = last_holding(lambda length: bool(shown(zero, zero + (length - 1), zero)), 2, wanted)
        for form in [Standard()] if size == wanted else [Standard(window=size), Standard(block=size)]:

            def agrees(length: int, form: Standard = form) -> bool:
                sets = _seen_and_hidden(form, length)
                return all(x.constant == is_seen for is_seen, pairs in sets for x in self._by_head(mask, pairs))

            if agrees(wanted):
                return form, wanted
            if follows_length and (longest := last_holding(agrees, 2, wanted)) >= _LEAST_CONTEXT:
                return form, longest
            # Bounds cannot follow a stored mask, but that is short enough to compute.
            is_short = wanted <= self.program.trial_length and not follows_length
            if is_short and domain_of(mask.equals(form.mask), TRUE, self.heads, wanted, wanted).tokens == wanted:
                return form, wanted
        return None

    def _alibi(self, bias: Expr, terms: dict[Expr, float]) -> Standard | None:
        slopes = self._slopes(bias)
        pairs = _Pairs.of(_triangle(self.wanted - 1), self.wanted)
        by_head = zip(slopes, self._by_head(bias, pairs), self._shifts(bias, replace(pairs, k=pairs.q)), strict=True)
        rounding = min(map(self._rounding_of, terms), default=_FLOAT32)
        if all(_is_close(x, shift, (pairs.k - pairs.q) * slope, rounding) for slope, x, shift in by_head):
            return Standard(slopes=slopes if any(slopes) else ())
        if len(terms) != 1:
            return None
        ((product, gain),) = terms.items()
        while product.op == "round_float16" and self.dtype == torch.float16 and len(_terms(product.args[0])) == 1:
            ((product, times),) = _terms(product.args[0]).items()
            gain *= times
        rounded = Standard(slopes=self._slopes(product), rounded_slopes_gain=1.0)
        is_the_same = rounded.score is SCORE + for_heads(product, self.heads)
        return replace(rounded, rounded_slopes_gain=gain) if is_the_same else None

    def _slopes(self, bias: Expr) -> tuple[float, ...]:
        """What the bias gains from the first key to the second, in a context of those two."""
        heads, keys = torch.arange(self.heads, device=HOST)[:, None], torch.arange(2, device=HOST)
        found = _for_the_last_query(bias)(heads, keys[1], keys).expand(self.heads, 2)
        return tuple((found[:, 1] - found[:, 0]).tolist())

    def _rounding_of(self, x: Expr) -> float:
        """That of the model's dtype, only if `x` has been through it. A float32 bias keeps all its detail."""
        values = torch.tensor(x.value.values) if x.op == "lookup" else None
        is_rounded = x.op in _STEPS or (values is not None and torch.equal(values, values.to(self.dtype).to(values)))
        return max(torch.finfo(self.dtype).eps * is_rounded, _FLOAT32)

    def _fills_hide(self, fills: Sequence[Expr], later_fills: Sequence[Expr], bias: Expr, length: int) -> bool:
        """Whether every fill lies far below the score of the query's own key."""
        earlier, later = (_Pairs.of(_triangle(end - 1), end) for end in (length, length - 1))
        own_of_later = _Pairs(later.k, later.k, later.following + later.q + 1 - later.k)
        sides = (fills, earlier, replace(earlier, k=earlier.q)), (later_fills, later, own_of_later)
        return all(
            (x - shift).most < HIDDEN
            for some, pairs, own in sides
            for fill in some
            for x, shift in zip(self._by_head(fill, pairs), self._shifts(bias, own), strict=True)
        )

    def _shifts(self, bias: Expr, own: _Pairs) -> list[Bounds]:
        return self._by_head(number(0.0) if self.shifts_matter else bias, own)

    def _by_head(self, root: Expr, pairs: _Pairs) -> list[Bounds]:
        """Bounds on `root` for each head, at a score of 0."""
        if "h" not in root.variables:
            return [self._bounds(root, pairs, 0)] * self.heads
        return [self._bounds(root, pairs, head) for head in range(self.heads)]

    def _bounds(self, root: Expr, pairs: _Pairs, head: int) -> Bounds:
        known = {SCORE: exactly(0), H: exactly(head), Q: pairs.q, K: pairs.k, FOLLOWING: pairs.following}
        for x in steps(root):
            if x not in known:
                known[x] = self._derived(x, [known[arg] for arg in x.args], pairs.blocks)
        return known[root]

    def _derived(self, x: Expr, args: list[Bounds], blocks: tuple[Bounds, ...]) -> Bounds:
        if x.op == "number":
            with np.errstate(over="ignore"):
                return exactly(np.float32(x.value) if x.kind == "float" else x.value)
        if x.op == "lookup":
            return bounds.entries(x.value.values, args[0], 1.5 * self._rounding_of(x) if x.kind == "float" else 0)
        if x.op == "to_float" and max(-args[0].least, args[0].most) <= 2 / _FLOAT32:
            return args[0]
        if x.op == "to_float" or x.op in _STEPS:
            return args[0].widened(_STEPS.get(x.op, _FLOAT32) / 2)
        if x.op in ("floor_divide", "remainder"):
            return FUNCTIONS[x.op](*args, blocks)
        function = FUNCTIONS.get(f"logical_{x.op}" if x.op in ON_TRUTH else x.op)
        found = function(*args) if function else ANYTHING
        share = _FLOAT32 / 2 if x.op in _ROUNDED_CORRECTLY else 4 * _FLOAT32
        return found.widened(share) if x.kind == "float" else found


def _for_the_last_query(root: Expr) -> Formula:
    return Formula(substitute(root, {FOLLOWING: number(0)}), HOST)


def _weighs_the_score(x: Expr) -> bool:
    """Fills are bounded at a score of 0, which would hide a factor that grows with the positions."""
    return x.op in ("mul", "div") and "score" in x.variables and all(arg.variables for arg in x.args)


def _is_close(bias: Bounds, shift: Bounds, alibi: Bounds, rounding: float) -> bool:
    rest = bias - shift - alibi
    tolerance = 4 * rounding * sum(np.minimum(abs(x.low), abs(x.high)) for x in (bias, shift))
    return bool((np.isfinite(tolerance) & (np.maximum(abs(rest.low), abs(rest.high)) <= tolerance)).all())


def _terms(x: Expr) -> dict[Expr, float]:
    """`x` as a sum of multiples of terms that are neither sums nor multiples."""
    if x.op in ("add", "sub"):
        a, b = map(_terms, x.args)
        sign = 1 if x.op == "add" else -1
        return {term: a.get(term, 0.0) + sign * b.get(term, 0.0) for term in a | b}
    if x.op in ("mul", "div"):
        term, factor = x.args[::-1] if x.op == "mul" and x.args[0].op == "number" else x.args
        if factor.op == "number" and factor.value:
            times = factor.value if x.op == "mul" else 1 / factor.value
            return {part: inner * times for part, inner in _terms(term).items()}
    return {x: 1.0}


def _scale_and_cap(terms: dict[Expr, float]) -> tuple[float, float | None] | None:
    """If the terms are a multiple of the score, or of the tanh of one."""
    if len(terms) != 1:
        return None
    ((term, times),) = terms.items()
    if term is SCORE:
        return times, None
    inner = _terms(term.args[0]) if term.op == "tanh" and times > 0 else {}
    return (inner[SCORE] * times, times) if inner.keys() == {SCORE} else None

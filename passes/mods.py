"""Masks and score functions that users write, with the signatures of FlexAttention (Dong et al., arXiv 2412.05496)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.fx import Node

from attnrewrite.analysis.layers import Layer
from attnrewrite.capture.functions import Traced, trace_mask, trace_score
from attnrewrite.errors import PlanError
from attnrewrite.expr.expressions import FALSE, SCORE, Expr, K, Q, digest, substitute
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.intervals import Intervals, for_heads
from attnrewrite.expr.learnt import LearntTable
from attnrewrite.expr.pointwise import Inexpressible
from attnrewrite.expr.variants import split_bias
from attnrewrite.ir import ops
from attnrewrite.ir.domain import domain_of
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.program import SHORTEST, Limit, Program
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.passes.base import Pass, Phase, Planning
from attnrewrite.passes.window import refuse_pooled
from attnrewrite.support.limits import check_count
from attnrewrite.support.torch_private import TRACING

_EXAMINED = 512


@dataclass(frozen=True, eq=False)
class _Mod(Pass):
    function: Callable[..., Any]
    layers: Sequence[int] | None = None
    _traced: Traced | None = field(default=None, repr=False, kw_only=True)
    _heads: dict[int, int] = field(default_factory=dict, repr=False, kw_only=True)
    """The number of query heads in each layer that it applies to."""

    def for_model(self, planning: Planning) -> Self:
        if self._traced:
            return self
        last = len(planning.layers) - 1
        chosen = range(last + 1) if self.layers is None else self.layers
        if not isinstance(chosen, list | tuple | range | set) or not chosen:
            raise PlanError(f"{self._title} has layers={chosen!r}. Give a list of layers from 0 to {last}, or None.")
        indices = sorted({check_count(f"a layer of {self._title}", x, last, 0, PlanError) for x in chosen})
        try:
            with TRACING:
                function = self._trace()
        except Inexpressible as error:
            raise PlanError(f"{self._title} uses {error}. docs/passes.md lists what a function may use.") from error
        except Exception as error:  # Its code can raise anything.
            raise PlanError(f"{self._title} raised {type(error).__name__}: {error}") from error
        heads = {index: planning.layers[index].spec.heads for index in indices}
        return replace(self, _traced=function, _heads=heads)

    def apply(self, program: Program) -> None:
        limit = cache(lambda seen, heads: self._limit_context(program, seen, heads))
        for node in program.attentions():
            spec = ops.spec_of(node)
            if heads := self._heads.get(spec.layer):
                refuse_pooled(spec, self._title)
                limit(_seen(spec), heads)
                ops.update_spec(node, **self._changes(spec, for_heads(self._found.result, heads)))

    def _limit_context(self, program: Program, seen: Expr, heads: int) -> None:
        """The context ends where torch would raise an error in the function, such as at the end of a table."""
        for holds, problem in dict.fromkeys(self._found.conditions):
            domain = domain_of(holds, seen, heads, program.limit.tokens, program.trial_length)
            if domain.tokens < SHORTEST.tokens:
                doubt = problem if domain.fails else f"cannot be shown to avoid this: it {problem}"
                raise PlanError(
                    f"{self._title} {doubt}, with {heads} query heads and {domain.tokens + 1} tokens. "
                    "Check its tensors' sizes, or clamp the value."
                )
            if domain.fails:
                program.limit = min(program.limit, Limit(domain.tokens, f"with more, {self._title} {problem}"))
            elif domain.tokens < program.limit.tokens:
                program.limit_to_trial(domain.tokens, f"whether {self._title} {problem}")

    def report(self, layer: Layer) -> str:
        if layer.spec.layer not in self._heads:
            return ""
        text = for_heads(self._found.result, layer.spec.heads).brief
        return f"{self.name} {text or self._function_name}".rstrip()

    def fingerprint(self) -> Any:
        return [digest(self._found.result), list(self._heads)]

    @property
    def watched_tensors(self) -> list[Tensor]:
        return list(self._found.tensors)

    @property
    def table_parameters(self) -> list[nn.Parameter]:
        return list(self._found.parameters)

    def learnt_tables(self) -> dict[LearntTable, Tensor]:
        return self._found.recipes.computed()

    @property
    def _found(self) -> Traced:
        assert self._traced is not None, "for_model comes first"
        return self._traced

    @property
    def _function_name(self) -> str:
        name = str(getattr(self.function, "__name__", ""))
        return name if name.isidentifier() else ""

    @property
    def _title(self) -> str:
        return f"the {type(self).__name__} {self._function_name}".rstrip()

    def _trace(self) -> Traced:
        raise NotImplementedError

    def _changes(self, spec: AttentionSpec, own: Expr) -> dict[str, Expr]:
        raise NotImplementedError


class MaskMod(_Mod, name="mask", phase=Phase.MASK):
    """Hides each key for which `function(b, h, q, k)` is false, in `layers` or else in all of them.

    It applies on top of causality, the model's mask and the plan's window. A query that sees no key gives zeros.
    """

    def for_model(self, planning: Planning) -> Self:
        traced = super().for_model(planning)
        mask, heads = traced._found.result, max(traced._heads.values())
        if _shows_some_later_keys(mask, heads):
            cause = f"{self._title} shows a query some later keys, and attention stays causal"
            if Intervals(heads)(mask)[0] == 1:
                raise PlanError(f"{cause}. It hides no earlier key, so it would change nothing. Remove it.")
            planning.notes.append(f"T{cause[1:]}.")
        return traced

    def _trace(self) -> Traced:
        return trace_mask(self.function)

    def _changes(self, spec: AttentionSpec, own: Expr) -> dict[str, Expr]:
        return {"mask": spec.mask & own}


class ScoreMod(_Mod, name="score", phase=Phase.SCORE):
    """Puts `function(score, b, h, q, k)` in the place of each score, in `layers` or else in all of them.

    The function gets the scaled, capped and biased score. What it returns for a hidden key is ignored.
    """

    def _trace(self) -> Traced:
        return trace_score(self.function)

    def _changes(self, spec: AttentionSpec, own: Expr) -> dict[str, Expr]:
        if spec.distances and split_bias(own)[0] is not SCORE:
            raise PlanError(
                f"{self._title} does more than add to a score, and in layer {spec.layer} each query adds a bias of its "
                "own afterwards. Return the score plus a bias, or leave that layer out."
            )
        return {"score": substitute(own, {SCORE: spec.score})}


def masked_copy(program: Program, attention: Node, function: Callable[..., Any]) -> Node:
    """For a graph pass: a second attention on the same operands, which hides the keys that a MaskMod would."""
    spec, editor = ops.spec_of(attention), Editor(program, attention)
    mod = MaskMod(function, _traced=trace_mask(function))
    if mod.watched_tensors:
        raise PlanError("the function of masked_copy reads a tensor. It may use its arguments and numbers alone.")
    refuse_pooled(spec, mod._title)
    mod._limit_context(program, _seen(spec), spec.heads)
    copy = editor.emit(ops.attention, *attention.args, **attention.kwargs)
    ops.update_spec(copy, **mod._changes(spec, for_heads(mod._found.result, spec.heads)))
    return copy


def _shows_some_later_keys(mask: Expr, heads: int) -> bool:
    """As a prefix LM's does. A mask that shows all of them only leaves causality to us."""
    places = torch.arange(_EXAMINED, device="cpu")
    seen = Formula(mask, places.device)(torch.arange(heads, device="cpu")[:, None, None], places[:, None], places)
    later = places > places[:, None]
    return bool((seen & later).any() and (~seen & later).any())


def _seen(spec: AttentionSpec) -> Expr:
    """A mask of positions that shows at least the keys that the op's queries see."""
    if not spec.spans:
        return spec.mask
    return spec.mask & ((max(spec.spans) > Q - K) | (spec.sinks > K if spec.sinks else FALSE))

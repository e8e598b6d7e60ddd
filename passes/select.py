"""Each query reads only the pages of keys that a function ranks highest. Nothing is forgotten."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.analysis.layers import Layer
from attnrewrite.capture.policies import Argument, TracedPolicy, check_parts, trace_policy
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, dtype_of, shape_of, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import ChoiceSpec
from attnrewrite.passes.base import Pass, Phase, Planning, Section
from attnrewrite.passes.choosing import Choosing, layer_numbers, named
from attnrewrite.passes.fingerprints import plain_value
from attnrewrite.plan import keys

_LARGEST_PAGE = 4096


def dot(queries: Tensor, summaries: Tensor) -> Tensor:
    """With pages of one token, this is top-k attention (Gupta et al., arXiv 2106.06899)."""
    return queries @ summaries.mT


def mean(keys: Tensor) -> Tensor:
    return keys.mean(-2)


def quest_summary(keys: Tensor) -> Tensor:
    """Quest (Tang et al., arXiv 2406.10774) keeps each channel's least and greatest value in a page."""
    return torch.cat([keys.amin(-2), keys.amax(-2)], -1)


def quest_rank(queries: Tensor, summaries: Tensor) -> Tensor:
    """They bound the score of any key there. Unlike the paper, we choose in a prompt and in the first layers too."""
    low, high = summaries.chunk(2, -1)
    return queries.clamp(max=0) @ low.mT + queries.clamp(min=0) @ high.mT


@dataclass(frozen=True)
class SelectSection(Section, section="select", phase=Phase.CHOICE):
    policy: str
    keep: int
    page: int | None = None
    first: int | None = None
    last: int | None = None
    layers: tuple[int, ...] | None = None

    needs_attention = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", keys.choice("select.policy", self.policy, ("quest", "top")))
        object.__setattr__(self, "keep", keys.tokens("select.keep", self.keep))
        self._check("page", keys.tokens)
        self._check("first", keys.tokens, 0)
        self._check("last", keys.tokens, 0)
        self._check("layers", layer_numbers)
        self._as_pass()

    def choose_passes(self, planning: Planning) -> list[Pass]:
        return [self._as_pass().for_model(planning)]

    def _as_pass(self) -> "Select":
        is_quest = self.policy == "quest"
        page = self.page or (16 if is_quest else 1)
        pages = self.keep // page if is_quest else 0
        first = min(pages // 2, 1) * page if self.first is None else self.first
        last = min(pages // 4, 4) * page if self.last is None else self.last
        rank, summary = (quest_rank, quest_summary) if is_quest else (dot, None)
        return Select(rank, self.keep, page, summary, first, last, self.layers, _policy=self.policy)


@dataclass(frozen=True, eq=False)
class Select(Choosing, name="select"):
    """Each query sees its own page up to itself, and `keep` tokens' worth of earlier pages.

    Those are the `first` first tokens, the `last` ones before its own page, and then the highest by `rank`.

    Args:
        rank: From queries [heads, n, size] and summaries [heads, pages, width] to ranks [heads or 1, n, pages].
        summary: From the keys of whole pages [..., page, size] to [..., width]. The default is their mean.
    """

    rank: Callable[[Tensor, Tensor], Tensor]
    keep: int
    page: int = 1
    summary: Callable[[Tensor], Tensor] | None = None
    first: int = 0
    last: int = 0
    layers: Sequence[int] | None = None
    _policy: str = field(default="", repr=False, kw_only=True)
    _traced: list[TracedPolicy] = field(default_factory=list, init=False, repr=False)

    makes = (ops.groups, ops.summarize, ops.choose)

    def __post_init__(self) -> None:
        self._check_callable("rank", self.rank)
        self._check_callable("summary", self.summary or mean)
        self._check_counts(keep=1, page=1, first=0, last=0)
        if self.page > _LARGEST_PAGE:
            raise PlanError(f"{self._key('page')} is {self.page:,}, and a page has at most {_LARGEST_PAGE:,} tokens")
        for name in ("keep", "first", "last"):
            if (value := getattr(self, name)) % self.page:
                raise PlanError(f"{self._key(name)} is {value}, which is no multiple of the page of {self.page} tokens")
        self._check_pinned(self.keep)

    def for_model(self, planning: Planning) -> "Select":
        return replace(self, layers=self._checked_layers(planning))

    @property
    def exact_tokens(self) -> int:
        return self.keep + self.page

    def report(self, layer: Layer) -> str:
        pages = f" in pages of {self.page}" if self.page > 1 else ""
        return f"select {self.keep}{pages} by {self._policy or named(self.rank)}" if self._applies(layer.spec) else ""

    def fingerprint(self) -> Any:
        traces = self._policy or sorted({repr([x.key, plain_value(x.constants)]) for x in self._traced})
        return [traces, self.keep, self.page, self.first, self.last, self.layers]

    @property
    def watched_tensors(self) -> list[Tensor]:
        return [tensor for traced in self._traced for tensor in traced.constants]

    def apply(self, program: Program) -> None:
        summary_for = cache(partial(self._traced_summary, device=program.device))
        rank_for = cache(partial(self._traced_rank, device=program.device))
        for node in self._attentions(program):
            editor, given, spec = Editor(program, node), Operands(node), ops.spec_of(node)
            summaries = given.k
            if self.page > 1 or self.summary:
                summaries = self._summaries(editor, given.k, summary_for(spec.kv_heads, spec.key_size))
            width, dtype = shape_of(summaries)[-1], dtype_of(summaries)
            of_pages = Argument(spec.heads, (width,), torch.float32 if dtype.is_floating_point else dtype)
            rank = rank_for(Argument(spec.heads, (spec.key_size,)), of_pages)
            keep, first, last = (count // self.page for count in (self.keep, self.first, self.last))
            choice = ChoiceSpec(self.page, keep, first, last, spec.heads, len(rank.result), width, rank.key, spec.layer)
            given.chosen = editor.emit(ops.choose, given.q, summaries, choice.dumps(), _constants(editor, rank))
            ops.update_spec(node, page=self.page)

    def _summaries(self, editor: Editor, k: Node, summary: TracedPolicy) -> Node:
        pages = editor.emit(operator.getitem, editor.emit(ops.groups, k, self.page, self.page), 0)
        value = value_of(k).new_empty(*shape_of(k)[:3], summary.result.shape[-1], dtype=summary.result.dtype)
        operands = editor.cast(pages, torch.float32), summary.key, _constants(editor, summary)
        summaries = editor.emit_known(value, ops.summarize, *operands)
        return editor.cast(summaries, dtype_of(k)) if value.is_floating_point() else summaries

    def _traced_summary(self, heads: int, size: int, device: torch.device) -> TracedPolicy:
        function, title = self.summary or mean, f"the summary {named(self.summary or mean)} of Select"
        traced = trace_policy(function, title, [Argument(heads, (self.page, size))], device)
        given, result = list(traced.examples[0].shape), list(traced.result.shape)
        if len(result) != 3 or result[:2] != given[:2] or not result[2]:
            raise PlanError(f"{title} maps keys {given} to {result}. It must map [..., page, size] to [..., width].")
        check_parts(function, traced, [slice(2, 3)], "A page's summary may depend on its own keys alone.")
        self._traced.append(traced)
        return traced

    def _traced_rank(self, queries: Argument, summaries: Argument, device: torch.device) -> TracedPolicy:
        traced = trace_policy(
            self.rank, title := f"the rank {named(self.rank)} of Select", [queries, summaries], device
        )
        expected = [queries.heads, *(x.shape[1] for x in traced.examples)]
        if (result := list(traced.result.shape)) not in (expected, [1, *expected[1:]]) or traced.result.is_complex():
            raise PlanError(
                f"{title} returned the shape {result}. It must return [heads, n, pages], here {expected}, "
                "or have 1 in place of the heads."
            )
        for cuts in ([slice(2, 3), slice(3)], [slice(1, 4), slice(1)]):
            check_parts(self.rank, traced, cuts, "A rank may depend on no other query, and on no later page.")
        self._traced.append(traced)
        return traced


def _constants(editor: Editor, traced: TracedPolicy) -> list[Node]:
    return [editor.constant("table", tensor.detach().clone()) for tensor in traced.constants]

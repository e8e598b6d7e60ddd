"""Attention with a gradient, a block of queries at a time.

A block reads only the keys that its queries see, and is computed again in the backward pass. So nothing that is kept
has two token axes.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import scaled_dot_product_attention

from attnrewrite.expr.expressions import ON_FLOATS, SCORE, TRUE, steps
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.learnt import LearntTable
from attnrewrite.ir import latent
from attnrewrite.ir.choosing import is_among
from attnrewrite.ir.eviction import forgotten_at
from attnrewrite.ir.reference import at_least_float, bias_at, through_fp8, weights_through_fp8
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.training.call import UncachedCall, straight_through
from attnrewrite.training.flex import can_flex, flex_attend

_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 512
_NO_SINK = -1e30
"""A sink logit that takes weight only where a query sees no key, which then gives zeros."""


class Vectors(NamedTuple):
    """[heads, tokens, size], for all documents. The exact copies of the keys follow them, and then the pooled keys."""

    q: Tensor
    sink_query: Tensor | None
    k: Tensor
    v: Tensor
    v_scale: Tensor | None
    distance_bias: Tensor | None
    sink_logits: Tensor | None


class QueryBlock(NamedTuple):
    queries: slice
    keys: Tensor
    seen: Tensor
    """[heads or 1, queries, keys]"""
    seed: int

    def indices(self, count: int) -> list[Any]:
        """What it takes of each of the `Vectors`. Of all that follows those, it takes the whole."""
        tokens = [self.queries] * 2 + [self.keys] * 3 + [self.queries]
        return [*((slice(None), at) for at in tokens), *[...] * (count - len(tokens))]

    def cut(self, tensors: Sequence[Tensor | None]) -> list[Any]:
        pairs = zip(tensors, self.indices(len(tensors)), strict=True)
        return [x if x is None else at_least_float(x[at]) for x, at in pairs]


class _Recomputed(torch.autograd.Function):
    """`checkpoint` for each block would make a gradient of all the keys for each."""

    @staticmethod
    def forward(ctx: Any, blocks: Callable[[], Iterator[QueryBlock]], attend: Any, *tensors: Any) -> Tensor:
        ctx.blocks, ctx.attend = blocks, attend
        ctx.save_for_backward(*tensors)
        q, _, _, v, *_ = tensors
        out: Tensor = q.new_zeros(q.shape[1], len(q), v.shape[2]).transpose(0, 1)  # As the next projection reads it.
        for block in blocks():
            out[:, block.queries] = attend(block, *block.cut(tensors))
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, given: Tensor) -> Any:
        tensors = ctx.saved_tensors
        sums = {at: at_least_float(torch.zeros_like(x)) for at, x in enumerate(tensors) if ctx.needs_input_grad[at + 2]}
        for block in ctx.blocks():
            parts = block.cut(tensors)
            for at in sums:
                parts[at] = parts[at].detach().requires_grad_()
            with torch.enable_grad(), torch.autocast(given.device.type, enabled=False):
                out = ctx.attend(block, *parts)
            if out.requires_grad:
                own = given[:, block.queries].to(out.dtype)
                found = torch.autograd.grad(out, [parts[at] for at in sums], own, allow_unused=True)
                indices = block.indices(len(parts))
                for (at, total), part in zip(sums.items(), found, strict=True):
                    if part is not None:
                        total[indices[at]] += part
        return None, None, *(sums[at].to(x.dtype) if at in sums else None for at, x in enumerate(tensors))


class TrainingAttention:
    def __init__(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> None:
        self.spec = spec
        self.heads = torch.arange(spec.heads, device=device)[:, None, None]
        self.mask, self.first_seen = Formula(spec.for_all.mask, device), Formula(spec.recent_keys.first_seen, device)
        self.reads_exact = Formula(spec.reads_exact, device)
        self.score = Formula(spec.for_all.score, device, torch.promote_types(dtype, torch.float32))
        self.tables = list(dict.fromkeys(x for x in self.score.tables if isinstance(x, LearntTable)))

        self.may_be_singular = any(x.op in ON_FLOATS for x in steps(spec.score))
        """At a hidden key the function may then have no finite slope, and a gradient of zero times that is NaN."""

    def __call__(self, call: UncachedCall, q: Tensor, k: Tensor, v: Tensor, **extras: Tensor) -> Tensor:
        spec = self.spec
        if spec.latent_size:
            k, v = latent.expand(k, extras["key_weight"], extras["value_weight"], spec)
        blocks = _BlockedCall(self, call, extras.get("chosen"), self._ends(call, q, k, v, extras.get("sink_logits")))
        vectors, tables = self._vectors(q, k, v, extras), [call.tables[table] for table in self.tables]
        if spec.layer in call.weights:
            blocks.add_weights(call.weights[spec.layer], vectors, tables)
        if call.uses_flex and can_flex(spec, call):
            out = flex_attend(spec, call, *vectors[:4], vectors.sink_logits)
        elif q.is_cpu and self._is_plain(call, vectors):
            parts = (x[None].contiguous().split(call.documents.lengths, 2) for x in (vectors.q, vectors.k, vectors.v))
            options: dict[str, Any] = {"is_causal": True, "scale": spec.scale, "enable_gqa": spec.group > 1}
            outs = [scaled_dot_product_attention(*x, **options)[0] for x in zip(*parts, strict=True)]
            out = torch.cat(outs, 1) if len(outs) > 1 else outs[0]
        else:
            out = _Recomputed.apply(blocks.each, blocks.attend, *vectors, *tables)
        return out[None].to(q.dtype)

    def _is_plain(self, call: UncachedCall, vectors: Vectors) -> bool:
        """Then torch has a kernel that holds no scores."""
        spec = self.spec
        is_causal = spec.mask is TRUE and spec.score is SCORE and not (spec.spans or spec.chooses or spec.exact)
        changes_weights = (call.drops and spec.dropout) or spec.fp8_values or vectors.sink_logits is not None
        return is_causal and not (changes_weights or spec.distances) and spec.key_size == spec.value_size

    def _vectors(self, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Tensor]) -> Vectors:
        def query(x: Tensor) -> Tensor:
            rounds = self.spec.fp8_scores
            return (straight_through(x, through_fp8(x.detach(), extras.get("q_scale"))) if rounds else x)[0]

        def joined(side: str, x: Tensor) -> Tensor:
            more = [extras[name] for name in (f"{side}_exact", f"{side}_pooled") if name in extras]
            return (torch.cat([x, *more], 2) if more else x)[0].to(queries.dtype)

        queries, sink_query = query(q), query(extras["sink_query"]) if "sink_query" in extras else None
        keys, values = joined("k", k), joined("v", v)
        keys = torch.cat([values, keys], -1) if self.spec.values_in_keys else keys
        scales = extras["v_scale"].expand(*v.shape[:3], 1)[0] if self.spec.fp8_values else None
        bias = extras["distance_bias"][0] if self.spec.distances else None
        return Vectors(queries, sink_query, keys, values, scales, bias, extras.get("sink_logits"))

    def _ends(self, call: UncachedCall, q: Tensor, k: Tensor, v: Tensor, sink_logits: Tensor | None) -> Tensor | None:
        """For each head and key, the first position that no longer sees it."""
        if not self.spec.eviction:
            return None
        parts = zip(*(x[0].detach().split(call.documents.lengths, 1) for x in (q, k, v)), strict=True)
        ends = [forgotten_at(q, k, v, self.spec, sink_logits) for q, k, v in parts]
        return torch.cat(ends, 1).repeat_interleave(self.spec.group, 0)


@dataclass
class _BlockedCall:
    """One call of an attention. A graph that chooses or pools keys is given one document at a time."""

    attention: TrainingAttention
    call: UncachedCall
    chosen: Tensor | None
    ends: Tensor | None

    @cached_property
    def _seed(self) -> int:
        return int(torch.randint(2**48, (), device="cpu")) if self._dropout else 0

    @property
    def _dropout(self) -> float:
        return self.attention.spec.dropout * self.call.drops

    def each(self) -> Iterator[QueryBlock]:
        attention, documents = self.attention, self.call.documents
        spec, positions, starts = attention.spec, documents.positions, documents.starts
        tokens = torch.arange(len(positions), device=positions.device)
        earliest = attention.first_seen(attention.heads[..., 0], positions).expand(spec.heads, len(tokens)).amin(0)
        earliest = starts + earliest.clamp(min=0).minimum(positions)
        size = _CPU_BLOCK if tokens.is_cpu else _ACCELERATOR_BLOCK
        for queries in (slice(at, at + size) for at in range(0, len(tokens), size)):
            start, first = torch.stack([starts[queries.start], earliest[queries].min()]).tolist()

            keys = torch.cat([tokens[start : min(start + spec.sinks, first)], tokens[first : queries.stop]])
            keys, seen = self._seen(queries, keys)
            if not (is_read := seen.flatten(0, 1).any(0)).all():
                keys, seen = keys[is_read], seen[..., is_read]
            if len(keys):
                yield QueryBlock(queries, keys, seen, self._seed + queries.start)

    def _seen(self, queries: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
        attention, documents = self.attention, self.call.documents
        spec, count = attention.spec, len(documents.positions)
        q, k = documents.positions[queries, None], documents.positions[keys]
        seen = attention.mask(attention.heads, q, k) & (documents.starts[None, queries, None] == documents.starts[keys])
        if self.ends is not None:
            seen = seen & (q < self.ends[:, None, keys])
        if self.chosen is not None and not spec.pooled:
            seen = seen & self._is_chosen(queries, k // spec.page)
        parts = [(keys, seen)]
        if spec.exact:
            is_exact = attention.reads_exact(None, q, k)
            parts = [(keys, seen & ~is_exact), (keys + count, seen & is_exact)]
        if spec.pooled:
            groups = torch.arange(count // spec.pooled, device=keys.device)
            is_whole = (groups < (q + 1) // spec.pooled)[None]
            is_whole = is_whole if self.chosen is None else is_whole & self._is_chosen(queries, groups)
            parts.append((groups + count * len(parts), is_whole))
        heads = max(len(x) for _, x in parts)
        return torch.cat([x for x, _ in parts]), torch.cat([x.expand(heads, -1, -1) for _, x in parts], -1)

    def _is_chosen(self, queries: slice, pages: Tensor) -> Tensor:
        assert self.chosen is not None
        found = is_among(self.chosen[0][:, queries], pages)
        return found if len(found) == 1 else found.repeat_interleave(self.attention.spec.heads // len(found), 0)

    def attend(self, block: QueryBlock, *parts: Any) -> Tensor:
        weights, v = self._weights(block, *parts), Vectors(*parts[: len(Vectors._fields)]).v
        return torch.bmm(weights.reshape(len(v), -1, v.shape[1]), v).view(len(weights), -1, v.shape[2])

    def add_weights(self, into: Tensor, vectors: Vectors, tables: list[Tensor]) -> None:
        spec, documents = self.attention.spec, self.call.documents
        count, columns = len(documents.places), documents.columns
        heads = torch.tensor(spec.model_heads, device=into.device)[:, None, None]
        for block in self.each():
            is_token = block.keys < count * (2 if spec.exact else 1)
            weights = self._weights(block, *block.cut([*vectors, *tables]))[..., is_token]
            q, k = documents.places[block.queries, None], documents.places[block.keys[is_token] % count]
            # The keys of another row land in this one's columns, where they add zeros.
            into.index_put_((q // columns, heads, q % columns, k % columns), weights.to(into.dtype), accumulate=True)

    def _weights(self, block: QueryBlock, *parts: Any) -> Tensor:
        attention, positions = self.attention, self.call.documents.positions
        spec, (own, tables) = attention.spec, (Vectors(*parts[: len(Vectors._fields)]), parts[len(Vectors._fields) :])
        q, k = positions[block.queries, None], positions[block.keys % len(positions)]

        def products(queries: Tensor, keys: Tensor) -> Tensor:
            grouped = (queries * spec.scale).reshape(len(keys), -1, keys.shape[2])
            return torch.bmm(grouped, keys.mT).view(*queries.shape[:2], keys.shape[1])

        scores = products(own.q, own.k)
        if own.sink_query is not None:
            sinks = (k < spec.sinks).nonzero()[:, 0]
            scores = scores.index_copy(2, sinks, products(own.sink_query, own.k[:, sinks]))
        if spec.score is not SCORE:
            counts = block.seen if attention.may_be_singular else None
            formula = attention.score.reading(dict(zip(attention.tables, tables, strict=True)), counts)
            scores = scores if counts is None else torch.where(counts, scores, 0)
            scores = formula(attention.heads, q, k, scores).expand_as(scores)
        if own.distance_bias is not None:
            scores = scores + bias_at(own.distance_bias, q - k)
        scores = torch.where(block.seen, scores, -math.inf)
        if own.sink_logits is not None or not spec.is_standard:
            sinks = scores.new_full([1], _NO_SINK) if own.sink_logits is None else own.sink_logits
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:2], 1)], -1)
        weights = scores.softmax(-1)[..., : len(block.keys)]
        if own.v_scale is not None:
            scales, total = own.v_scale.repeat_interleave(spec.group, 0).mT, scores.detach().logsumexp(-1, True)
            weights = straight_through(weights, weights_through_fp8(weights.detach() * scales, total) / scales)
        if rate := self._dropout:
            draws = torch.rand(
                weights.shape, generator=torch.Generator(q.device).manual_seed(block.seed), device=q.device
            )
            weights = weights * ((draws >= rate) / (1 - rate) if rate < 1 else 0)
        return weights

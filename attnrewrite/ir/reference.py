"""Plain, slow definitions of our ops. Backends are tested against these.

Graphs run on packed tokens. Here a batch of B rows with T columns is one sequence of N = B * T tokens, and row b has
`count[b]` real tokens at the front of its T, which follow `start[b]` earlier ones. A backend may leave the padding
out, and lay the stores out in pages.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from attnrewrite.expr.formula import Formula
from attnrewrite.ir import latent
from attnrewrite.ir.choosing import is_among, refuse_stores
from attnrewrite.ir.codecs import absmax_scale, quantize
from attnrewrite.ir.eviction import forgotten_at
from attnrewrite.ir.specs import AttentionSpec, Retention
from attnrewrite.support import ranks

BY_QUERY = ("q", "sink_query", "distance_bias")
"""The operands of attention that are laid out as [1, heads, N, size]."""
_QUERIES_AT_ONCE = 256


def at_least_float(x: Tensor) -> Tensor:
    """float32, or float64 if `x` is that already."""
    return x if x.dtype == torch.float64 else x.float()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    spec: str,
    start: Tensor | None = None,
    count: Tensor | None = None,
    sink_query: Tensor | None = None,
    sink_logits: Tensor | None = None,
    q_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    clipped: Tensor | None = None,
    key_weight: Tensor | None = None,
    value_weight: Tensor | None = None,
    k_exact: Tensor | None = None,
    v_exact: Tensor | None = None,
    chosen: Tensor | None = None,
    key_positions: Tensor | None = None,
    k_pooled: Tensor | None = None,
    v_pooled: Tensor | None = None,
    distance_bias: Tensor | None = None,
) -> Tensor:
    """Packed queries [1, heads, N, size] over stores [B, kv_heads, slots, size] that already hold their keys.

    Without `start` and `count` there is one row, and `k` and `v` are simply its keys and values. `sink_query` scores
    the sink tokens in place of `q`. `sink_logits` [heads] join each softmax and take no value. With the two weights,
    `k` and `v` are one store of latents, which `ir/latent.py` describes. `k_exact` and `v_exact` are stores of the
    spec's `exact_store`. The scales serve FP8 matmuls alone: `q_scale` is static, and `v_scale` is the values' own.
    `distance_bias` [1, heads, N, distances] is what each query adds to its scores, as `bias_at` reads it.

    These are defined for one row with no cache. `chosen` comes from `choose`. `key_positions` is the store with the
    position of each token that an eviction has kept. The pooled keys and values are [1, kv_heads, groups, size].
    """
    layer = AttentionSpec.loads(spec)
    out = q.new_zeros(1, layer.heads, q.shape[2], layer.value_size)
    if layer.fp8_scores:
        q = through_fp8(q, q_scale, clipped)
        sink_query = None if sink_query is None else through_fp8(sink_query, q_scale)
    q = at_least_float(q)
    if key_weight is not None and value_weight is not None:
        k, v = latent.expand(k.to(q.dtype), key_weight.to(q.dtype), value_weight.to(q.dtype), layer)
    keys, values = _joined(k, k_exact, q.dtype), _joined(v, v_exact, q.dtype)
    keys = torch.cat([values, keys], -1) if layer.values_in_keys else keys
    refuse_stores(start if layer.chooses else None)
    is_kept = _kept(q, k, v, layer, sink_logits, None if layer.pooled else chosen)
    exact_slots = keys.shape[2] - k.shape[2]
    found = probabilities(q, keys, layer, start, count, sink_query, sink_logits, distance_bias, exact_slots, is_kept)
    for row, columns, slots, weights, total in found:
        if layer.fp8_values and v_scale is not None:
            # A value's scale differs by token, so it has to ride on the weights through the FP8 matmul.
            scales = v_scale.expand(*v.shape[:3], 1)[row, :, slots].repeat_interleave(layer.group, 0).mT
            weights = weights_through_fp8(weights * scales, total) / scales
        mixed = weights @ values[row, :, slots].repeat_interleave(layer.group, 0)
        if k_pooled is not None and v_pooled is not None:
            mixed = _with_pooled(mixed, total, q[0], k_pooled[0], v_pooled[0], layer, chosen)
        out[0, :, columns] = mixed.to(out.dtype)
    return out


def query_blocks(operands: Mapping[str, Tensor]) -> Iterator[dict[str, Any]]:
    """The operands of one row with no cache, for a block of its queries at a time, so that the scores stay small."""
    by_query = {name: operands[name] for name in BY_QUERY if name in operands}
    for first in range(0, operands["q"].shape[2], _QUERIES_AT_ONCE):
        block = {name: x[:, :, first : first + _QUERIES_AT_ONCE] for name, x in by_query.items()}
        start, count = torch.tensor([[first], [block["q"].shape[2]]], device=block["q"].device)
        yield {**operands, **block, "start": start, "count": count}


Kept = Callable[[Tensor, Tensor], Tensor]
"""From queries and tokens to whether a choice or an eviction leaves each pair, as [heads, queries, tokens]."""


def _kept(
    q: Tensor, k: Tensor, v: Tensor, layer: AttentionSpec, sink_logits: Tensor | None, chosen: Tensor | None
) -> Kept | None:
    if layer.eviction:
        ends = forgotten_at(q[0], k[0], v[0], layer, sink_logits).repeat_interleave(layer.group, 0)
        return lambda queries, tokens: queries[:, None] < ends[:, None, tokens]
    if chosen is not None:
        by_head = chosen[0].repeat_interleave(layer.heads // chosen.shape[1], 0)
        return lambda queries, tokens: is_among(by_head[:, queries], tokens // layer.page)
    return None


def _with_pooled(
    mixed: Tensor, total: Tensor, q: Tensor, k: Tensor, v: Tensor, layer: AttentionSpec, chosen: Tensor | None
) -> Tensor:
    """What the tokens gave joins the pooled values as one more, whose score is their log-sum-exp."""
    k, v = (x.to(q.dtype).repeat_interleave(layer.group, 0) for x in (k, v))
    groups = torch.arange(k.shape[1], device=q.device)
    seen = groups < torch.arange(1, q.shape[1] + 1, device=q.device)[:, None] // layer.pooled
    seen = seen if chosen is None else seen & is_among(chosen[0], groups)
    weights = torch.cat([total, (q @ k.mT * layer.scale).masked_fill(~seen, -math.inf)], -1).softmax(-1)
    return weights[..., :1] * mixed + weights[..., 1:] @ v


def _joined(x: Tensor, exact: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The slots of a store, followed by those of the exact store."""
    return x.to(dtype) if exact is None else torch.cat([x.to(dtype), exact.to(dtype)], 2)


def probabilities(
    q: Tensor,
    k: Tensor,
    layer: AttentionSpec,
    start: Tensor | None,
    count: Tensor | None,
    sink_query: Tensor | None = None,
    sink_logits: Tensor | None = None,
    distance_bias: Tensor | None = None,
    exact_slots: int = 0,
    is_kept: Kept | None = None,
) -> Iterator[tuple[int, slice, Tensor, Tensor, Tensor]]:
    """For each row: its columns, its keys' slots, the probabilities [heads, queries, keys] and their log-sum-exp."""
    q = at_least_float(q)
    width = q.shape[2] // len(k)
    starts, counts = ([0], [width]) if start is None or count is None else (start.tolist(), count.tolist())
    for row, (first, real) in enumerate(zip(starts, counts, strict=True)):
        if not real:
            continue
        columns = slice(row * width, row * width + real)
        queries = torch.arange(first, first + real, device=q.device)
        tokens = torch.arange(first + real, device=q.device)
        tokens = tokens[(tokens < layer.sinks) | (tokens > first - layer.reach)]
        slots = Retention(layer.sinks).slots(tokens, k.shape[2] - exact_slots)
        if exact_slots:  # Every token comes twice, and a query sees it in one of the two stores.
            slots = torch.cat([slots, k.shape[2] - exact_slots + layer.exact_store.slots(tokens, exact_slots)])
            tokens = tokens.repeat(2)
        keys = k[row, :, slots].to(q.dtype).repeat_interleave(layer.group, 0).mT * layer.scale
        scores = q[0, :, columns] @ keys
        if sink_query is not None:
            scores = torch.where(tokens < layer.sinks, sink_query[0, :, columns].to(q.dtype) @ keys, scores)
        places = torch.arange(layer.heads, device=q.device)[:, None, None], queries[:, None], tokens
        changed = Formula(layer.for_all.score, q.device, q.dtype)(*places, scores).expand_as(scores)
        if distance_bias is not None:
            changed = changed + bias_at(distance_bias[0, :, columns], queries[:, None] - tokens)
        seen = Formula(layer.for_all.mask, q.device)(*places)
        seen = seen & is_kept(queries, tokens) if is_kept else seen
        if exact_slots:
            seen = seen & (Formula(layer.reads_exact, q.device)(*places) == (slots >= k.shape[2] - exact_slots))
        scores = changed.masked_fill(~seen, -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if sink_logits is not None:
            total = torch.logaddexp(total, sink_logits.to(q.dtype)[:, None, None])
        total = total.masked_fill(total == -math.inf, 0)  # A query that sees no key gives zeros.
        yield row, columns, slots, (scores - total).exp(), total


def bias_at(bias: Tensor, distances: Tensor) -> Tensor:
    """From [..., queries, distances] to [..., queries, keys]. The last entry also serves all keys that are farther."""
    index = distances.clamp(0, bias.shape[-1] - 1)
    return bias.gather(-1, index.expand(*bias.shape[:-1], index.shape[-1]))


def observe(
    largest: Tensor,
    chunks: Sequence[Tensor],
    keys: Tensor,
    spec: str,
    start: Tensor,
    count: Tensor,
    sink_query: Tensor | None = None,
    sink_logits: Tensor | None = None,
) -> None:
    """Raise `largest` [4, heads] to the magnitudes, among real tokens, of the chunks q, k, v and the probabilities."""
    layer, q = AttentionSpec.loads(spec), chunks[0]
    real = (torch.arange(q.shape[2] // len(count), device=q.device) < count[:, None]).flatten()
    for seen, chunk in zip(largest, chunks, strict=False):
        magnitudes = torch.where(real, chunk[0].abs().amax(-1).float(), 0).amax(-1)
        seen.clamp_(min=magnitudes.repeat_interleave(layer.heads // len(magnitudes)))
    if (largest[3] < 1).any():  # Without sink logits the very first token reaches 1, and nothing can pass that.
        for *_, weights, _ in probabilities(q, keys, layer, start, count, sink_query, sink_logits):
            largest[3].clamp_(min=weights.amax((1, 2)))


def append(
    stores: Sequence[Tensor], chunks: Sequence[Tensor], start: Tensor, count: Tensor, spec: str, group: int = 1
) -> None:
    """Write the real tokens of packed chunks [1, heads, N, size] into stores [B, heads, slots, size].

    With a `group` of several tokens, a chunk has one entry for each that the op `groups` gives.
    """
    refuse_stores(start if group > 1 else None)
    for store, chunk in zip(stores, chunks, strict=True):
        rows = chunk[0].unflatten(1, (len(store), -1))
        for row, (first, real) in enumerate(zip(start.tolist(), count.tolist(), strict=True)):
            for token, slot, run in Retention.loads(spec).runs(first, first + real, store.shape[2]):
                store[row, :, slot : slot + run] = rows[:, row, token - first : token - first + run]


def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: str) -> Tensor:
    """Rotate pairs of channels. `sin` carries the sign, so the partner channel is only swapped in."""
    return x * cos + swap_pairs(x, pairing) * sin


def swap_pairs(x: Tensor, pairing: str) -> Tensor:
    if pairing == "half":
        return x.roll(x.shape[-1] // 2, -1)
    return torch.unflatten(x, -1, (-1, 2)).flip(-1).flatten(-2)


def angles(positions: Tensor, frequencies: Tensor) -> Tensor:
    """float32 [N, size] angles that stay precise at any position, from float64 frequencies."""
    exact = positions.to(frequencies.device)[:, None] * frequencies  # That is the host.
    return torch.remainder(exact, math.tau).float().to(positions.device)


def expand_heads(x: Tensor, group: int) -> Tensor:
    """Repeat each head of [1, heads, N, size] `group` times."""
    return x.repeat_interleave(group, 1)


def dropout(x: Tensor, rate: float, number: int) -> Tensor:
    """Its expected value, so that trials can run it. Only training draws the numbers."""
    return x.clone()


def tap(x: Tensor, name: str) -> None:
    """Marks a tensor that the model returns beside its logits, such as a layer's hidden states."""


def through_fp8(x: Tensor, scale: Tensor | None = None, clipped: Tensor | None = None) -> Tensor:
    """The float32 values that `x` stands for once it is quantized."""
    scale = absmax_scale(x) if scale is None else scale
    return quantize(x, scale, clipped).float() * scale


def weights_through_fp8(weights: Tensor, offset: Tensor) -> Tensor:
    """Round `weights`, which are exp(scores - offset), to FP8 as exp(scores) times a power of two would round.

    The offset depends on how the keys were tiled. This way the rounding does not.
    """
    factor = torch.exp2(torch.remainder(offset / math.log(2), 1))
    weights = weights * factor
    return through_fp8(weights, absmax_scale(weights).log2().ceil().exp2()) / factor


def all_reduce(x: Tensor) -> Tensor:
    """The sum over all ranks."""
    return ranks.summed(x)


def routed_linear(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """Row i of [rows, in] times expert `experts[i]` of [experts, out, in]. Expert -1 gives zeros."""
    out = x.new_zeros(x.shape[0], weight.shape[1])
    for expert in experts.unique().tolist():
        if expert >= 0:
            rows = (experts == expert).nonzero()[:, 0]
            out[rows] = torch.nn.functional.linear(x[rows], weight[expert])
    return out

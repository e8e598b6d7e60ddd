"""Attention tile by tile, merged through each tile's log-sum-exp. Slots that no query sees are never read."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.latent import Chosen, Given, RaggedLatent
from attnrewrite.backends.torch.rows import Rows, rows_of
from attnrewrite.backends.torch.tiles import Cover, Tile, Tiler
from attnrewrite.expr.expressions import SCORE, Expr, number
from attnrewrite.expr.formula import Formula
from attnrewrite.expr.variants import split_bias
from attnrewrite.ir import latent
from attnrewrite.ir.codecs import Codec, Integers
from attnrewrite.ir.reference import at_least_float, bias_at, through_fp8, weights_through_fp8
from attnrewrite.ir.specs import FULL, AttentionSpec, Retention
from attnrewrite.support.torch_private import cpu_flash_attention

_HIDDEN = -1e30
"""Finite, so that a query with no key in some tile gives that tile no weight instead of NaN."""
_LONGEST_COPIED_TILE = 1024
_MOST_SHARED_BYTES = 2**26
"""Of masks and biases, which the first of some equal layers computes in each step for the others."""
_QUERY_BLOCK = 512
_BANDED_QUERY_BLOCK = 256

_flash = cpu_flash_attention()
Stores = list[Tensor | None]
"""Keys, values and their scales."""


class Inputs(NamedTuple):
    queries: list[Tensor]
    """The query, and then the sink query if there is one."""
    stores: Stores
    sink_logits: Tensor | None
    weights: tuple[Tensor, ...]
    """Those that expand a latent."""
    exact: tuple[Tensor, ...]
    """Beside codes, the keys and the values of the exact store."""
    distance_bias: Tensor | None = None


class TiledAttention:
    def __init__(self, spec: AttentionSpec, store: Retention, device: torch.device, codec: Codec | None = None) -> None:
        self.spec = spec
        self.store = store
        self.codec = codec
        self.bits = codec.bits if isinstance(codec, Integers) else 0
        self.exact_store = spec.exact_store if spec.exact else None
        self.geometry = (
            spec.heads,
            spec.sinks,
            spec.reach,
            spec.last_position,
            spec.for_all,
            spec.exact,
            spec.distances,
        )
        """Equal for layers whose tiles and masks are equal."""
        self.tiler = Tiler(spec)
        self.heads = torch.arange(spec.heads, device=device)[:, None, None]
        self.mask = Formula(spec.for_all.mask, device)
        self.reads_exact = Formula(spec.reads_exact, device)
        changed, bias = split_bias(spec.for_all.score)
        self.changed = {} if changed is SCORE else _by_dtype(changed, device)
        self.bias = {} if bias is number(0.0) else _by_dtype(bias, device)
        self.is_biased = bool(self.bias or spec.distances)
        self.flash = device.type == "cpu" and spec.key_size == spec.value_size and not (self.changed or spec.fp8_values)
        self.is_custom = not spec.is_standard
        """Then a query may see no key, and a score need not be finite."""
        self.block = _QUERY_BLOCK if spec.reach > 4 * _QUERY_BLOCK else _BANDED_QUERY_BLOCK

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, step: Step, groups: Sequence[Rows] = (), **extras: Tensor
    ) -> Tensor:
        """With `groups`, the result is written for those rows only."""
        given, groups = self._inputs(q, k, v, extras), groups or rows_of(step, self.store, exact=self.exact_store)
        if groups[0].count == q.shape[2] <= self.block:
            return self._block(given, groups[0], groups[0].start, step).to(q.dtype)
        out = q.new_empty(1, q.shape[2], self.spec.heads, self.spec.value_size).transpose(1, 2)
        self._fill(out, given, groups, step)
        return out

    def _inputs(self, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Tensor]) -> Inputs:
        spec, get = self.spec, extras.get
        queries = [q, extras["sink_query"]] if "sink_query" in extras else [q]
        if spec.fp8_scores:
            queries = [through_fp8(x, get("q_scale"), get("clipped") if x is q else None) for x in queries]
        weights = (extras["key_weight"], extras["value_weight"]) if spec.latent_size else ()
        exact = (extras["k_exact"], extras["v_exact"]) if spec.exact else ()
        stores = [k, v, get("k_scale"), get("v_scale")]
        return Inputs(queries, stores, get("sink_logits"), weights, exact, get("distance_bias"))

    def _fill(self, out: Tensor, given: Inputs, groups: Sequence[Rows], step: Step) -> None:
        """Write what these rows attend to into their part of the packed output."""
        for rows in groups:
            into, *queries = map(rows.unpacked, [out, *given.queries])
            bias = None if given.distance_bias is None else rows.unpacked(given.distance_bias)
            for first in range(0, rows.count, self.block):
                columns = slice(first, first + self.block)
                block = given._replace(queries=[x[:, :, columns] for x in queries])
                block = block if bias is None else block._replace(distance_bias=bias[:, :, columns])
                into[:, :, columns] = self._block(block, rows, rows.start + first, step)

    def _block(self, given: Inputs, rows: Rows, first: int, step: Step) -> Tensor:
        """Queries [rows, heads, count, size] that start at token `first`."""
        queries, stores, weights = given.queries, given.stores, given.weights
        stop, holdings = first + queries[0].shape[2], rows.holdings
        copies = not self.flash or self.is_biased or bool(weights) or any(x is not None for x in stores[2:])
        key = (self.geometry, first, stop, holdings, copies, len(queries))
        if key not in step.memo:
            longest = _LONGEST_COPIED_TILE if copies else FULL
            step.memo[key] = self.tiler(first, stop, holdings, longest, len(queries) > 1)
        tiles = step.memo[key]
        if (blocks := step.blocks.get(rows.first)) and self.spec.layer not in step.causal_layers.get(rows.first, ()):
            tiles = tiles + self.tiler.ahead(blocks, first, stop, holdings)
        return self._over_tiles(given, rows, first, tiles, step)

    def _over_tiles(self, given: Inputs, rows: Rows, first: int, tiles: Sequence[Tile], step: Step) -> Tensor:
        queries, sink_logits = given.queries, given.sink_logits
        stop = first + queries[0].shape[2]
        wide = torch.promote_types(queries[0].dtype, torch.float32)
        out, total = None, None
        for tile in tiles:
            parts = self._read(given, rows, tile, step)
            bias = self._bias(first, stop, tile, step, wide)
            if bias is not None and given.distance_bias is not None:
                _, q, k = self._places(first, stop, tile)
                bias = bias + bias_at(given.distance_bias, q - k)
            part, weight = self._tile(queries[tile.sink], first, tile, bias, parts)
            if out is None or total is None:
                out, total = part, weight
            else:
                out = torch.lerp(out.to(wide), part.to(wide), torch.sigmoid(weight - total).unsqueeze(-1))
                total = torch.logaddexp(total, weight)
        if out is None or total is None:
            return queries[0].new_zeros(*queries[0].shape[:3], self.spec.value_size)
        if self.is_custom:
            out = out.masked_fill((total < _HIDDEN / 2).unsqueeze(-1), 0)
        return out if sink_logits is None else out * torch.sigmoid(total - sink_logits[:, None]).unsqueeze(-1)

    def _read(self, given: Inputs, rows: Rows, tile: Tile, step: Step) -> Stores:
        """A tile's keys and values, and the FP8 scales that have yet to be applied."""
        if tile.is_exact and rows.exact:
            k, v = (rows.exact.read(x, tile, step) for x in given.exact)
        elif self.codec and (self.bits or self.spec.values_in_keys):
            parts = [rows.read(x, tile, step) for x in given.stores if x is not None]
            k, v = self.codec.decode(*parts[::2]), self.codec.decode(*parts[1::2])
        elif self.spec.values_in_keys:
            k, v = (rows.read(x, tile, step) for x in given.stores if x is not None)
        else:
            return [x if x is None else rows.read(x, tile, step) for x in given.stores]
        return [torch.cat([v, k], -1) if self.spec.values_in_keys else k, v, None, None]

    def _bias(self, first: int, stop: int, tile: Tile, step: Step, dtype: torch.dtype) -> Tensor | None:
        """What to add to a tile's scores, as [1, heads or 1, queries, keys]."""
        if not self.is_biased and (tile.cover is Cover.OPEN or (tile.cover is Cover.CAUSAL and self.flash)):
            return None
        key = (self.geometry, first, stop, tile, dtype)
        if key in step.memo:
            return step.memo[key]  # type: ignore[no-any-return]
        places = self._places(first, stop, tile)
        bias = self.bias[dtype](*places).clamp(min=_HIDDEN) if self.bias else places[2].new_zeros((), dtype=dtype)
        if tile.cover is Cover.AHEAD:
            bias = torch.where((places[1] >= tile.since) & (places[2] > places[1]), bias, _HIDDEN)
        elif tile.cover is not Cover.OPEN:
            bias = torch.where(self.mask(*places), bias, _HIDDEN)
            if self.spec.exact:
                bias = torch.where(self.reads_exact(*places) == tile.is_exact, bias, _HIDDEN)
        masked = bias.expand(1, len(bias) if bias.dim() == 3 else 1, stop - first, tile.keys).contiguous()
        if (shared := step.memo.get("mask bytes", 0) + masked.nbytes) <= _MOST_SHARED_BYTES:
            step.memo["mask bytes"] = shared
            step.memo[key] = masked
        return masked

    def _places(self, first: int, stop: int, tile: Tile) -> tuple[Tensor, Tensor, Tensor]:
        """Heads, queries and keys, which broadcast to [heads, queries, keys]."""
        queries = torch.arange(first, stop, device=self.heads.device)[:, None]
        return self.heads, queries, torch.arange(tile.token, tile.token + tile.keys, device=self.heads.device)

    def _changed(self, scores: Tensor, first: int, tile: Tile) -> Tensor:
        """Scores [rows, heads, queries, keys] after the part of the score function that is no bias."""
        places = self._places(first, first + scores.shape[2], tile)
        changed = self.changed[scores.dtype](*places, scores)
        if self.is_custom and tile.cover is not Cover.OPEN:
            changed = torch.where(self.mask(*places), changed, 0)  # It may be NaN for a hidden key.
        return changed.contiguous() if changed.shape == scores.shape else scores.copy_(changed)

    def _tile(self, q: Tensor, first: int, tile: Tile, bias: Tensor | None, parts: Stores) -> tuple[Tensor, Tensor]:
        """The output [rows, heads, queries, size] and the log-sum-exp [rows, heads, queries] over one tile."""
        k, v, k_scale, v_scale = parts
        assert k is not None and v is not None
        spec = self.spec
        rows, heads, count, _ = q.shape
        # With a group's heads stacked as extra queries, each KV head is read once.
        stacked = (rows, spec.kv_heads, spec.group * count, -1)
        if self.flash:
            k, v = _widened(k, k_scale, q.dtype), _widened(v, v_scale, q.dtype)
            if bias is not None or tile.cover is Cover.CAUSAL:
                return _flash(q, k, v, 0.0, bias is None, attn_mask=bias, scale=spec.scale)  # type: ignore[no-any-return]
            out, total = _flash(q.reshape(stacked), k, v, scale=spec.scale)
            return out.reshape(rows, heads, count, -1), total.reshape(rows, heads, count)

        q = at_least_float(q)
        scores = (q.reshape(stacked) * spec.scale) @ _widened(k, k_scale, q.dtype).mT
        if self.changed:
            scores = self._changed(scores.view(rows, heads, count, -1), first, tile).reshape(scores.shape)
        if bias is not None:
            scores.view(rows, heads, count, -1).add_(bias)
        if self.is_custom:
            scores.clamp_(min=_HIDDEN)
        peak = scores.amax(-1, keepdim=True)
        weights = scores.sub_(peak).exp_()
        mass = weights.sum(-1, keepdim=True)
        if spec.fp8_values and v_scale is not None:
            out = weights_through_fp8(weights * v_scale.mT, peak) @ _widened(v, None, q.dtype)
        else:
            out = weights @ _widened(v, v_scale, q.dtype)
        return (out / mass).view(rows, heads, count, -1), (peak + mass.log()).view(rows, heads, count)


class TiledLatent(RaggedLatent):
    """Through the usual tiles and the C++ decode. Long rows expand the latent a tile at a time."""

    def __init__(self, kind: type[TiledAttention], spec: AttentionSpec, store: Retention, device: torch.device) -> None:
        self.spec = spec
        self.store = store
        # The whole of a latent serves as its value, since flash needs equal sizes. The surplus is dropped afterwards.
        self.absorbing = kind(replace(spec.absorbed, value_size=spec.absorbed.key_size), store, device)
        self.expanding = _Expanding(spec, store, device)

    def _absorbed(self, step: Step, given: Given, rows: Chosen | None) -> Tensor:
        return self.absorbing(step=step, groups=() if rows is None else self._groups(step, rows), **given)

    def _expanded(self, step: Step, given: Given, weights: tuple[Tensor, Tensor], rows: Chosen) -> Tensor:
        # Many processors multiply slowly in half precision.
        given = given | {"key_weight": at_least_float(weights[0]), "value_weight": at_least_float(weights[1])}
        return self.expanding(step=step, groups=self._groups(step, rows), **given)

    def _groups(self, step: Step, rows: Chosen) -> list[Rows]:
        return [group for group in rows_of(step, self.store) if rows[group.first]]


class _Expanding(TiledAttention):
    def _read(self, given: Inputs, rows: Rows, tile: Tile, step: Step) -> Stores:
        assert given.stores[0] is not None
        key_weight, value_weight = given.weights
        latents = rows.read(given.stores[0], tile, step).to(key_weight.dtype)
        return [*latent.expand(latents, key_weight, value_weight, self.spec), None, None]


def _by_dtype(expression: Expr, device: torch.device) -> dict[torch.dtype, Formula]:
    """For each dtype that scores can have on the device."""
    dtypes = (torch.float32, torch.float64) if device.type in ("cpu", "cuda") else (torch.float32,)
    return {dtype: Formula(expression, device, dtype) for dtype in dtypes}


def _widened(x: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if scale is not None:
        x = x.float() * scale
    return x if x.dtype == dtype else x.to(dtype)

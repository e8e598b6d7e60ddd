"""Decoding on a pool's pages, as vllm-gaudi composes it. Each page is scored by itself, and a row's are then merged.

All rows' pages form one list, so a long row costs the short ones nothing.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.fp8 import Scale
from attnrewrite.backends.hpu.slots import Blocks, Frame
from attnrewrite.backends.pages import PAGE, Table, spread
from attnrewrite.ir import ops
from attnrewrite.support.devices import to_device


def can_page(attention: Node) -> bool:
    spec = ops.spec_of(attention)
    return not (spec.latent_size or spec.fp8_scores or spec.fp8_values)


def blocks_of(table: Table) -> Blocks:
    """For a step whose first rows have one token each. The list is filled up to a power of two."""
    counts = np.array(table.counts)
    used = np.where(counts, np.add(table.starts, counts).clip(max=table.capacity), 0)
    rows, numbers = spread(np.zeros_like(used), -(-used // PAGE))
    pages = np.tile([[table.firsts[0, 0] // PAGE], [-1], [0]], max(1 << (len(rows) - 1).bit_length(), len(counts)))
    pages[:, : len(rows)] = table.firsts[rows, numbers] // PAGE, rows, numbers * PAGE
    sources = np.arange(len(counts)) * counts
    slots = table.locate(sources, np.array(table.starts)[sources])
    return Blocks(to_device(pages, table.device), to_device(np.stack([sources, slots]), table.device), table.capacity)


class PagedOrNot:
    """Takes a pool's decode step itself, and leaves any other to `usual`."""

    def __init__(self, usual: Any, kind: int) -> None:
        self.usual = usual
        self.spec = usual.spec
        self.mask = usual.mask
        self.kind = kind

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, frame: Frame, **extras: Any) -> Any:
        return self._paged(q, k, v, frame, **extras) if frame.blocks else self.usual(q, k, v, frame, **extras)

    def _paged(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        frame: Frame,
        sink_query: Tensor | None = None,
        sink_logits: Tensor | None = None,
        k_scale: Scale = None,
        v_scale: Scale = None,
    ) -> Tensor:
        spec, blocks, batch = self.spec, frame.blocks[self.kind], q.shape[2]
        pages, owners, first_slots = blocks.pages
        rows = owners.clamp(min=0)
        newest = frame.last.index_select(0, rows)
        slots = first_slots[:, None] + torch.arange(PAGE, device=q.device)
        ring = max(blocks.capacity - spec.sinks, 1)
        tokens = torch.where(slots < spec.sinks, slots, slots + (newest - slots).clamp(min=0) // ring * ring)
        is_held = ((owners >= 0)[:, None] & (tokens <= newest) & (slots < blocks.capacity))[:, None, None]
        keys, values = (_read(*side, pages, is_held.mT, q.dtype) for side in ((k, k_scale), (v, v_scale)))

        def scored(query: Tensor) -> Tensor:
            own = query[0].transpose(0, 1).index_select(0, rows).view(-1, spec.kv_heads, spec.group, spec.key_size)
            return torch.mul((own @ keys.mT).float().view(-1, spec.heads, 1, PAGE), spec.scale)

        places = self.mask.heads, newest[:, None, None], tokens[:, None, None]
        scores = scored(q) if sink_query is None else torch.where(places[2] < spec.sinks, scored(sink_query), scored(q))
        scores = torch.where(is_held & self.mask.sees(*places), self.mask.score(*places, scores), -math.inf)[:, :, 0]

        belongs = owners == torch.arange(batch, device=q.device)[:, None]
        peaks = torch.where(belongs[..., None], scores.amax(-1), -math.inf).amax(1)
        peaks = peaks if sink_logits is None else torch.maximum(peaks, sink_logits.float())
        peaks = torch.where(peaks == -math.inf, 0.0, peaks)
        weights = (scores - peaks.index_select(0, rows)[..., None]).exp()
        totals = belongs.float() @ weights.sum(-1)
        totals = totals if sink_logits is None else totals + (sink_logits.float() - peaks).exp()
        sums = weights.to(q.dtype).view(-1, spec.kv_heads, spec.group, PAGE) @ values
        # A query that sees no key gives zeros.
        out = (belongs.float() @ sums.flatten(1).float()).view(batch, spec.heads, -1) / totals[..., None].clamp(
            min=1e-30
        )
        return torch.transpose(out, 0, 1)[None].to(q.dtype)


def _read(store: Tensor, scale: Scale, pages: Tensor, is_held: Tensor, dtype: torch.dtype) -> Tensor:
    """Some pages of a store as real values [blocks, heads, PAGE, size]."""
    if isinstance(scale, Tensor) and scale.shape[2] > 1:
        scale = _pages(scale, pages, is_held)
    return fp8.widen(_pages(store, pages, is_held), scale, dtype)


def _pages(store: Tensor, pages: Tensor, is_held: Tensor) -> Tensor:
    """With zeros in the slots that hold no token, where a pool may have anything."""
    _, heads, slots, size = store.shape
    places = pages[:, None] + torch.arange(heads, device=pages.device) * (slots // PAGE)
    found = store.view(-1, PAGE * size).index_select(0, places.flatten()).view(-1, heads, PAGE, size)
    return torch.where(is_held, found, found.new_zeros(()))

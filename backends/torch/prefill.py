"""Rows of several tokens through prefill.cpp, which goes over all tiles in one softmax, and copies or merges none."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.torch.attention import Inputs
from attnrewrite.backends.torch.rows import Rows
from attnrewrite.backends.torch.sources import build, store_definitions
from attnrewrite.backends.torch.tiles import Cover, Tile
from attnrewrite.expr.expressions import SCORE
from attnrewrite.ir.specs import FULL, PAGE, AttentionSpec

_WIDEST = 256
_ANY_DISTANCE = 2**40


def has_native_prefill(spec: AttentionSpec, bits: int, dtype: torch.dtype, stores: Sequence[torch.dtype]) -> bool:
    """Whether every head sees the same plain window, and the kernel is the quickest way to it."""
    own = spec.standard
    is_a_window = spec.mask is own.mask and own.block == FULL and len(set(spec.head_spans)) == 1
    if not is_a_window or spec.score is not SCORE or (spec.sinks and own.window < FULL):
        return False
    if spec.key_size != spec.value_size or spec.key_size > _WIDEST or spec.values_in_keys:
        return False
    # Later processors multiply in bfloat16, which torch's kernel makes use of.
    is_quicker = dtype == torch.float32 or torch.backends.cpu.get_cpu_capability() == "AVX2"
    return bool(bits) or (is_quicker and set(stores) == {dtype})


class Prefill:
    def __init__(self, spec: AttentionSpec, bits: int, dtype: torch.dtype, stores: Sequence[torch.dtype]) -> None:
        self.spec = spec
        self.kernel = build("prefill.cpp", store_definitions(spec, bits, dtype, stores[0], stores[1]))

    def __call__(self, given: Inputs, rows: Rows, first: int, tiles: Sequence[Tile], step: Step) -> Tensor:
        q, sink_q = given.queries[0], given.queries[-1]
        if q.stride(3) != 1 or q.stride() != sink_q.stride():
            q, sink_q = q.contiguous(), sink_q.contiguous()
        _, heads, count, size = q.shape
        if (key := (Prefill, id(tiles))) not in step.memo:  # The memo holds the tiles too.
            step.memo[key] = torch.tensor(sorted(map(self._numbers, tiles), key=lambda x: x[-1]), device="cpu")
        out = q.new_empty(rows.size, count, heads, size, dtype=torch.float32)
        sink_logits = out if given.sink_logits is None else given.sink_logits.float().contiguous()
        stores = [x for x in given.stores if x is not None]
        sources = _sources(stores, rows, step)
        self.kernel(
            *(q, sink_q, sink_logits, step.memo[key], out, *q.stride()[:3], rows.size, first, count),
            *(self.spec.kv_heads, len(tiles), int(sink_logits is not out), torch.get_num_threads()),
            *(*sources, *(_sources(given.exact, rows.exact, step) if rows.exact else sources)),
        )
        return out.transpose(1, 2)

    def _numbers(self, tile: Tile) -> list[int]:
        """The fields of the kernel's Tile."""
        spec = self.spec
        near, far = 0, _ANY_DISTANCE if tile.token < spec.sinks else spec.reach
        if tile.cover is Cover.OPEN:  # Where a ring's ends meet in it, its tokens are not in order.
            near, far = -_ANY_DISTANCE, _ANY_DISTANCE
        elif spec.exact and tile.token >= spec.exact_store.sinks:
            near, far = (0, min(far, spec.exact)) if tile.is_exact else (spec.exact, far)
        return [2 * tile.is_exact + tile.is_new, tile.token, tile.slot, tile.keys, near, far, tile.sink]


def _sources(stores: Sequence[Tensor], rows: Rows, step: Step) -> list[Any]:
    """The kernel's arguments for a store, and for its deferred chunk."""

    def source(tensors: Sequence[Tensor], pages: Tensor) -> list[Any]:
        return [*tensors[:2], *tensors[-2:], pages, pages.shape[1], tensors[0].shape[2]]

    stored = source(stores, rows.table.on_device[rows.first :])
    if not rows.table.is_deferred[rows.first]:
        return stored * 2
    firsts = rows.offset + rows.count * torch.arange(rows.size, device="cpu")[:, None]
    pages = firsts + torch.arange(0, rows.count, PAGE, device="cpu")
    return stored + source([step.deferred(store).contiguous() for store in stores], pages)

"""What a kernel that gathers its keys is given, and such a kernel in torch's own ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.choosing.places import token_places
from attnrewrite.backends.pages import movable
from attnrewrite.expr.expressions import SCORE
from attnrewrite.expr.formula import Formula
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.reference import at_least_float
from attnrewrite.ir.specs import AttentionSpec, Variant

_MOST_GATHERED = 2**22


@dataclass(frozen=True)
class GatherSpec:
    """How a kernel reads one store."""

    spec: AttentionSpec
    """For its heads, sizes and scale."""
    variant: Variant
    dtype: torch.dtype
    codec: Codec | None = None
    is_latent: bool = False
    """Without a codec: there is one store, and a value is the first channels of its key."""
    run: int = 1
    """So many neighbouring keys have neighbouring slots and positions."""
    page: int = 1
    """A chosen number stands for this many keys."""
    pieces: int = 1
    """Each key takes this many slots."""


class ListedKeys(NamedTuple):
    """A row's keys are numbered from 0. A key whose position follows the query's is not read."""

    k: Sequence[Tensor]
    """The parts that the codec decodes. A static scale is [1, heads, 1, 1]."""
    v: Sequence[Tensor]
    slots: Tensor
    """[rows, runs]: the first slot of each run."""
    positions: Tensor
    """[KV heads or 1, rows, runs]: its first position."""
    chosen: Tensor | None = None
    """[choosers, N, some]. Without it, a query reads all of its row's keys."""

    def lists(self, kv_heads: int) -> int:
        """Into how many sets the heads fall, which each read the same keys of the same KV head."""
        return math.lcm(kv_heads, 1 if self.chosen is None else len(self.chosen))


Gather = Callable[[Step, Tensor, ListedKeys], tuple[Tensor, Tensor]]
"""For some splits of the keys: the results [splits, N, heads, size], and their log-sum-exp [splits, N, heads]."""


class TorchGather:
    def __init__(self, reading: GatherSpec) -> None:
        self.reading = reading
        self.formulas: tuple[Formula, Formula] | None = None

    def __call__(self, step: Step, q: Tensor, keys: ListedKeys) -> tuple[Tensor, Tensor]:
        reading, spec, q = self.reading, self.reading.spec, at_least_float(q[0])
        out = q.new_empty(1, q.shape[1], spec.heads, spec.value_size)
        total, tokens = q.new_empty(out.shape[:3]), step.derive(token_places)[1]
        if keys.chosen is None:
            each = spec.heads * keys.slots.shape[1] * reading.run
        else:
            each = keys.chosen.shape[2] * reading.page * max(keys.lists(spec.kv_heads) * spec.key_size, spec.heads)
        block = max(_MOST_GATHERED // each, 1)
        for row, (offset, count) in enumerate(zip(step.offsets, step.counts, strict=True)):
            for first in range(offset, offset + count, block):
                own = slice(first, min(first + block, offset + count))
                out[0, own], total[0, own] = self._attend(q[:, own], tokens[own], keys, row, own)
        return out, total

    def _attend(self, q: Tensor, tokens: Tensor, keys: ListedKeys, row: int, own: slice) -> tuple[Tensor, Tensor]:
        spec, (heads, count, size) = self.reading.spec, q.shape
        lists = keys.lists(spec.kv_heads)
        slots, positions = self._listed(keys, row, own, lists)
        # Any slot that has been written will do for a key that no query sees.
        slots = slots.where(positions <= tokens[-1], keys.slots[row, 0])
        k, v = self._vectors(keys, slots, q.dtype)
        grouped = (q * spec.scale).view(lists, -1, count, size).transpose(1, 2)
        scores = (grouped.reshape(lists, slots.shape[1], -1, size) @ k.mT).view(*grouped.shape[:3], -1)

        variant, queries = self.reading.variant, tokens[:, None, None]
        self.formulas = self.formulas or (Formula(variant.mask, q.device), Formula(variant.score, q.device, q.dtype))
        is_past = positions[:, :, None] <= queries
        places = torch.arange(heads, device=q.device).view(lists, 1, -1, 1), queries, positions[:, :, None] * is_past
        scores = scores if variant.score is SCORE else self.formulas[1](*places, scores).expand_as(scores)
        scores = scores.masked_fill(~(is_past & self.formulas[0](*places)), -math.inf)
        total = scores.logsumexp(-1, keepdim=True)
        weights = scores.sub_(total).exp_().view(*k.shape[:2], -1, k.shape[2])
        out = (weights @ v).view(*scores.shape[:3], -1).masked_fill(total == -math.inf, 0)
        return out.transpose(0, 1).flatten(1, 2), total[..., 0].transpose(0, 1).flatten(1)

    def _listed(self, keys: ListedKeys, row: int, own: slice, lists: int) -> tuple[Tensor, Tensor]:
        """Slots and positions [lists, queries or 1, keys]."""
        run, page, runs, device = self.reading.run, self.reading.page, keys.slots.shape[1], keys.slots.device
        if keys.chosen is None:
            numbers = torch.arange(runs * run, device=device).expand(lists, 1, -1)
        else:
            numbers = (keys.chosen[:, own, :, None] * page + torch.arange(page, device=device)).flatten(2)
            numbers = numbers.repeat_interleave(lists // len(numbers), 0)
        units, inside = (numbers // run).clamp(max=runs - 1), numbers % run
        firsts = keys.positions[:, row].repeat_interleave(lists // len(keys.positions), 0)
        positions = firsts.gather(1, units.flatten(1)).view_as(units) + inside
        return keys.slots[row][units] + inside, positions.masked_fill(numbers >= runs * run, 2**40)

    def _vectors(self, keys: ListedKeys, slots: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        reading, spec = self.reading, self.reading.spec
        kv_heads = torch.arange(len(slots), device=slots.device)[:, None, None] // (len(slots) // spec.kv_heads)

        def taken(store: Tensor) -> Tensor:
            flat = movable(store).flatten().unfold(0, store.shape[3] * reading.pieces, store.shape[3])
            index = kv_heads * store.shape[2] + slots * (store.shape[2] > 1)
            return flat.index_select(0, index.flatten()).view(store.dtype).view(*index.shape, -1)

        def decoded(parts: Sequence[Tensor]) -> Tensor:
            return (reading.codec.decode(*map(taken, parts)) if reading.codec else taken(parts[0])).to(dtype)

        k = decoded(keys.k)
        if reading.is_latent:
            return k, k[..., : spec.value_size]
        v = decoded(keys.v)
        return torch.cat([v, k], -1) if spec.values_in_keys else k, v

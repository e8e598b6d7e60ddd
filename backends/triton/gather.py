"""Launches the kernel that gathers its keys."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.choosing.gather import GatherSpec, ListedKeys
from attnrewrite.backends.choosing.places import token_places
from attnrewrite.backends.source import listed_keys
from attnrewrite.backends.triton.generate import load, render
from attnrewrite.backends.triton.launch import Side, as_pointers, store_pointers
from attnrewrite.backends.triton.moves import move_arguments
from attnrewrite.backends.triton.operands import refuse_unsupported
from attnrewrite.backends.triton.printer import TritonPrinter, table_on
from attnrewrite.backends.triton.target import Target, Tiles
from attnrewrite.backends.triton.variant import code_of
from attnrewrite.ir.codecs import FP8, Integers

_HEADS_AT_ONCE = 16


class TritonGather:
    def __init__(self, target: Target, device: torch.device, reading: GatherSpec) -> None:
        spec, listed = reading.spec, listed_keys(reading.variant)
        refuse_unsupported(spec, reading.dtype, target, reading.is_latent)
        self.target, self.reading = target, reading
        self.printer = TritonPrinter(spec.heads, [listed.mask, listed.score], not target.runs_assembly)
        self.code = code_of(self.printer, listed, spec.scale)
        self.tables = {pointer: table_on(device, table) for table, pointer in self.printer.tables.items()}
        self.begins_with_value = reading.is_latent or spec.values_in_keys
        self.source = cache(self._source)
        is_wide = max(spec.key_size, spec.value_size) > 128
        self.tiles = Tiles(_HEADS_AT_ONCE, 256 if target.interpreted else 16 if is_wide else 32, 8 if is_wide else 4, 1)

    def __call__(self, step: Step, q: Tensor, keys: ListedKeys) -> tuple[Tensor, Tensor]:
        reading, spec, tokens, tiles = self.reading, self.reading.spec, q.shape[2], self.tiles
        lists, runs = keys.lists(spec.kv_heads), keys.slots.shape[1]
        listed = runs * reading.run if keys.chosen is None else keys.chosen.shape[2] * reading.page
        units = lists * -(-spec.heads // lists // tiles.pairs)
        splits = self.target.splits(tokens * units, listed, tiles, is_short=True)
        out = q.new_empty(splits, tokens, spec.heads, spec.value_size, dtype=torch.float32)
        totals = out.new_empty(out.shape[:3])
        stores = dict(zip(("K", "KScale"), keys.k, strict=False)) | dict(zip(("V", "VScale"), keys.v, strict=False))
        sizes = spec.key_size - spec.value_size * self.begins_with_value, spec.value_size
        sides = self._side(sizes[0], *keys.k), self._side(sizes[1], *keys.v)
        moving = {name: stores[name] for name in store_pointers(["K", "V"], *sides)}
        source = self.source(*sides, tuple(stores))
        with np.errstate(all="ignore") if self.target.interpreted else nullcontext():
            load(source).gather[(tokens, units, splits)](
                **as_pointers({"Q": q, **stores, "RunSlots": keys.slots, "RunPositions": keys.positions}),
                **self.tables,
                **move_arguments(step, moving),
                Out=out,
                Totals=totals,
                Places=step.derive(token_places),
                Chosen=keys.slots if keys.chosen is None else keys.chosen.contiguous(),
                runs=runs,
                listed=listed,
                tokens=tokens,
                slots=keys.k[0].shape[2],
                head_step=keys.slots.numel() * (len(keys.positions) > 1),
                BLOCK_M=tiles.pairs,
                BLOCK_N=tiles.keys,
                PACK=spec.heads // lists,
                CHOOSERS=0 if keys.chosen is None else len(keys.chosen),
                num_warps=tiles.warps,
                num_stages=tiles.stages,
                maxnreg=tiles.registers,
            )
        return out, totals

    def _side(self, size: int, store: Tensor, scale: Tensor | None = None) -> Side:
        if isinstance(codec := self.reading.codec, Integers):
            return Side(size, scales="ranges", bits=codec.bits)
        return Side(size, store.dtype == FP8, None if scale is None else "dynamic" if scale.shape[2] > 1 else "static")

    def _source(self, keys: Side, values: Side, stores: tuple[str, ...]) -> str:
        return render(
            "gather",
            spec=self.reading.spec,
            reading=self.reading,
            keys=keys,
            values=values,
            stores=store_pointers(["K", "V"], keys, values),
            begins_with_value=self.begins_with_value,
            pointers=["Q", *stores, *self.tables, "Out", "Totals"],
            code=self.code,
            ops=self.printer.ops,
            interpreted=not self.target.runs_assembly,
            dot_dtype=self.target.dot_dtype(self.reading.dtype),
            native_fp8=self.target.native_fp8,
        )

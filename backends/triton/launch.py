"""Launchers: each owns one generated kernel and picks its grid. Lengths stay on the device, for replay."""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.latent import Chosen
from attnrewrite.backends.triton.generate import load, render, stride_unit
from attnrewrite.backends.triton.moves import NO_TOKEN, Moves, move_arguments
from attnrewrite.backends.triton.printer import GATHERS, table_on
from attnrewrite.backends.triton.target import MOST_SPLITS, Needs, Target, Tiles
from attnrewrite.backends.triton.tuning import best_tiles, has_idle_tiles, work_of
from attnrewrite.backends.triton.variant import VariantSource
from attnrewrite.ir.codecs import FP8
from attnrewrite.ir.specs import FULL, AttentionSpec, Retention

POINTERS = {
    "q": "Q",
    "sink_query": "SinkQ",
    "k": "K",
    "v": "V",
    "k_scale": "KScale",
    "v_scale": "VScale",
    "q_scale": "QScale",
    "sink_logits": "SinkLogits",
    "clipped": "Clipped",
    "k_exact": "ExactK",
    "v_exact": "ExactV",
    "distance_bias": "DistanceBias",
}
"""The kernel's name for each of attention's operands."""


@dataclass(frozen=True)
class Side:
    """How keys or values are stored."""

    size: int
    fp8: bool = False
    scales: str | None = None
    """dynamic: one for each slot; static: one for each head; ranges: a scale and an offset for each slot of codes.

    on load: one for each slot, which is applied at once, since the two parts of a latent share one score.
    """
    pairing: str | None = None
    """Set if the kernel rotates them on their way in."""
    bits: int = 0

    @property
    def slot_size(self) -> int:
        return self.size * self.bits // 8 if self.bits else self.size

    @property
    def block(self) -> int:
        return max(32 if self.scales else 16, 1 << (self.size - 1).bit_length())


def as_pointers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Kernels see FP8 as bytes, since cards before sm_89 reject the type."""
    return {name: (x.view(torch.uint8) if x.dtype == FP8 else x).contiguous() for name, x in tensors.items()}


def _strided(pointer: str, name: str, chunk: Tensor) -> dict[str, Any]:
    """The arguments for a packed chunk. One that is not aligned is copied, so that a single kernel serves all."""
    unit = stride_unit(chunk.shape[3])
    head, token = (chunk.stride(axis) if chunk.shape[axis] > 1 else 0 for axis in (1, 2))
    if chunk.stride(3) != 1 or head % unit or token % unit or chunk.data_ptr() % 16:
        chunk = chunk.clone(memory_format=torch.contiguous_format)
        head, token = chunk.stride()[1:3]
    chunk = chunk.view(torch.uint8) if chunk.dtype == FP8 else chunk
    return {pointer: chunk, f"{name}_head": head // unit, f"{name}_token": token // unit}


def store_pointers(names: list[str], *sides: Side) -> list[str]:
    """The pointers to stores. In a ring, each has a second for the chunk that holds deferred tokens."""
    scales = [f"{name}Scale" for name, side in zip("KV", sides, strict=False) if side.scales not in (None, "static")]
    return names + scales


class TritonAttention:
    """Short rows and wide rows get a launch each, with tiles that suit them."""

    def __init__(
        self,
        spec: AttentionSpec,
        store: Retention,
        keys: Side,
        values: Side,
        q_pairing: str | None,
        pointers: list[str],
        dtype: torch.dtype,
        target: Target,
        device: torch.device,
        form: Literal["plain", "absorbed", "some heads"] = "plain",
    ) -> None:
        """An absorbed kernel has one store, whose slots are a value and then the rest of the key that `keys` describes.

        With `spec.values_in_keys`, those two parts have a store each. A kernel for some heads is told which at each
        launch, and its stores hold no others.
        """
        self.spec = spec
        self.store = store
        self.target = target
        self.dtype = dtype
        has_one_store = form == "absorbed" and not spec.values_in_keys
        stores = store_pointers(["K"] if has_one_store else ["K", "V"], keys, values)
        exact = ["ExactK", "ExactV"] if spec.exact else []
        self.stores = stores + exact
        self.deferrable = self.stores if store.reach < FULL else exact
        self.size = max(keys.block, values.block)
        variant = VariantSource(spec, not target.runs_assembly)
        self.needs = Needs(
            heavy=bool(variant.recent.score or variant.skips_tiles or spec.distances or keys.scales or values.scales),
            many_registers=spec.fp8_values or keys.bits == 4,
            sink_query="SinkQ" in pointers,
            absorbed=form == "absorbed",
        )
        self.tables = {pointer: table_on(device, table) for table, pointer in variant.printer.tables.items()}
        # FP8 becomes float16 in a quarter of the instructions that bfloat16 takes. Scales make up for the range.
        rescales = dtype == torch.bfloat16 and keys.fp8 and values.fp8 and form != "absorbed"
        rescales &= not (spec.fp8_scores or spec.fp8_values)
        self.source = render(
            "attention",
            spec=spec,
            store=store,
            form=form,
            has_one_store=has_one_store,
            stores=self.stores,
            exact_sides=(Side(keys.size), Side(values.size)),
            keys=keys,
            values=values,
            q_pairing=q_pairing,
            pointers=[*pointers, *(f"{name}Chunk" for name in self.deferrable), *self.tables, "Out", "Parts", "Totals"],
            variant=variant,
            ops=variant.printer.ops,
            interpreted=not target.runs_assembly,
            gather=GATHERS["tl.int64"],
            dot_dtype="tl.float16" if rescales else target.dot_dtype(dtype),
            rescales=rescales,
            native_fp8=target.native_fp8,
            fp8_dtype="tl.float8e4nv" if target.native_fp8 else "tl.float32",
        )

    def __call__(self, step: Step, **tensors: Tensor) -> Tensor:
        arguments, out = self.arguments(step, tensors), self.new_output(tensors["Q"], step)
        for is_short in (False, True):
            self.launch(step, is_short, arguments, out)
        return self.packed(out)

    def new_output(self, q: Tensor, step: Step) -> Tensor:
        """A replayed step may have tokens that belong to no row."""
        allocate = q.new_zeros if Moves in step.memo and q.shape[2] > 1 else q.new_empty
        return allocate(q.shape[2], self.spec.heads, self.spec.value_size, dtype=self.target.output_dtype(self.dtype))

    def packed(self, out: Tensor) -> Tensor:
        return out.to(self.dtype).transpose(0, 1)[None]

    def arguments(self, step: Step, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        tensors = dict(tensors)
        table, q = step.tables[self.store], tensors.pop("Q")
        arguments = _strided("Q", "q", q) | move_arguments(step, {name: tensors[name] for name in self.stores})
        if "SinkQ" in tensors:
            arguments |= _strided("SinkQ", "sink", tensors.pop("SinkQ"))
        arguments |= as_pointers(tensors | {f"{name}Chunk": step.deferred(tensors[name]) for name in self.deferrable})
        if self.spec.exact:
            exact = step.tables[self.spec.exact_store]
            arguments |= {"ExactPages": exact.on_device, "ExactSlots": exact.slots, "exact_capacity": exact.capacity}
            arguments |= {"exact_pages": exact.on_device.shape[1], "exact_slots": tensors["ExactK"].shape[2]}
        arguments |= self.tables | {"Pages": table.on_device, "Slots": table.slots, "capacity": table.capacity}
        return arguments | {"pages": table.on_device.shape[1], "tokens": q.shape[2], "slots": tensors["K"].shape[2]}

    def launch(
        self, step: Step, is_short: bool, arguments: dict[str, Any], out: Tensor, rows: Chosen | None = None
    ) -> None:
        """With the tiles of short rows or of wide ones, for `rows` or else for all of that kind."""
        usual = self.target.tiles(is_short, self.size, self.dtype, self.needs)
        if work_of(step, is_short, self._pack(is_short), usual.pairs, rows) is not None:
            run = partial(self._launch_with, step, is_short, arguments, out, rows)
            # In the interpreter a hidden key's score may be anything, and numpy would warn of it.
            with np.errstate(all="ignore") if self.target.interpreted else nullcontext():
                run(best_tiles(self.target, self.source, is_short, usual, run, out))

    def _pack(self, is_short: bool) -> int:
        """The heads that share a tile. Those of a latent always do, so that its keys are unpacked once for many."""
        return self.spec.group if is_short or self.needs.absorbed else 1

    def _launch_with(
        self, step: Step, is_short: bool, arguments: dict[str, Any], out: Tensor, rows: Chosen | None, tiles: Tiles
    ) -> None:
        spec, kernels = self.spec, load(self.source)
        pack = self._pack(is_short)
        work = work_of(step, is_short, pack, tiles.pairs, rows)
        assert work is not None
        units = len(work) * arguments.get("heads", spec.heads) // pack
        busy = -(-units * len(out) // (len(step.counts) * step.width)) if has_idle_tiles(step) else units
        may_split = is_short or "heads" not in arguments  # A kernel for some heads has no second one to combine.
        splits = self.target.splits(busy, min(step.bucket, spec.reach), tiles, is_short) if may_split else 1
        totals = out.new_empty(units * tiles.pairs * splits if splits > 1 else 1, dtype=torch.float32)
        shared = {
            "Out": out,
            "Parts": totals.new_empty(len(totals), spec.value_size),
            "Totals": totals,
            "Work": work,
            "Extents": step.extents,
            "rows": len(step.counts),
            "BLOCK_M": tiles.pairs,
            "PACK": pack,
        }
        kernels.attention[(units, splits)](
            **arguments,
            **shared,
            BLOCK_N=max(tiles.keys, 32) if spec.fp8_values else tiles.keys,  # The least for an FP8 product.
            MAY_SPLIT=may_split,
            MAY_MOVE=is_short,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=tiles.registers,
        )
        if splits > 1:
            pairs = min(tiles.pairs, step.width * pack)
            warps = 8 if self.size > 256 else 4  # It holds all splits of a head in registers.
            kernels.combine[(units, pairs)](
                **shared, splits=splits, MOST_SPLITS=MOST_SPLITS, num_warps=warps, maxnreg=255
            )


class TritonAppend:
    """RoPE, quantization and the write into the cache, in one launch."""

    def __init__(
        self, spec: Retention, sides: list[Side], pointers: list[str], dtype: torch.dtype, target: Target
    ) -> None:
        """`sides` are the keys and the values, or a latent alone."""
        self.spec = spec
        self.names = "KV"[: len(sides)]
        self.stores = store_pointers([f"{name}Store" for name in self.names], *sides)
        self.deferrable = self.stores if spec.reach < FULL else []
        self.block = 128 if target.interpreted else max(4, 2048 // max(side.block for side in sides))
        self.source = render(
            "append",
            is_ring=spec.reach < FULL,
            stores=self.stores,
            NO_TOKEN=NO_TOKEN,
            sides=dict(zip(self.names.lower(), sides, strict=True)),
            pointers=[*pointers, *(f"{name}Chunk" for name in self.deferrable)],
            native_fp8=target.native_fp8,
            round_bfloat16=target.output_dtype(dtype) != dtype,
        )

    def __call__(self, step: Step, **tensors: Tensor) -> None:
        table, tokens = step.tables[self.spec], tensors["K"].shape[2]
        _, heads, slots, _ = tensors["KStore"].shape
        chunks: dict[str, Any] = {}
        for name in self.names:
            chunks |= _strided(name, name.lower(), tensors.pop(name))
        for name in self.deferrable:
            store = tensors[name]
            if table.has_deferred:
                step.defer(table, store, store.new_empty(1, heads, tokens, store.shape[3]))
            tensors[f"{name}Chunk"] = step.deferred(store)
        load(self.source).append[(-(-tokens // self.block), heads)](
            **as_pointers(tensors),
            **chunks,
            **move_arguments(step, {name: tensors[name] for name in self.stores}),
            Slots=table.slots,
            tokens=tokens,
            slots=slots,
            BLOCK_T=self.block,
        )

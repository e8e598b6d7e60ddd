"""Launchers: each owns one generated kernel and picks its grid. Lengths stay on the device, for replay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.torch.experts import routed_linear
from attnrewrite.backends.triton.generate import load, render
from attnrewrite.backends.triton.printer import table_on
from attnrewrite.backends.triton.target import MOST_SPLITS, WITH_WGMMA, Target
from attnrewrite.backends.triton.variant import VariantSource
from attnrewrite.ir.reference import FP8
from attnrewrite.ir.specs import AttentionSpec, StoreSpec

_LONGEST_DECODE = 64
"""Up to this many (token, head) pairs of a group, a step is bound by memory and the group shares its programs."""


@dataclass(frozen=True)
class Side:
    """How keys or values are stored."""

    size: int
    fp8: bool = False
    scales: str | None = None
    """dynamic: one for each slot; static: one for each head."""
    pairing: str | None = None
    """Set if the kernel rotates them on their way in."""

    @property
    def block(self) -> int:
        return max(32 if self.scales else 16, 1 << (self.size - 1).bit_length())


def _pointers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Kernels see FP8 as bytes, since cards before sm_89 reject the type. Only chunks may have strides."""
    return {
        name: x if name in ("Q", "SinkQ", "K", "V") and x.stride(-1) == 1 else x.contiguous()
        for name, given in tensors.items()
        for x in [given.view(torch.uint8) if given.dtype == FP8 else given]
    }


def _strides(name: str, chunk: Tensor) -> dict[str, int]:
    """An axis of length 1 may have any stride, and Triton would compile again for each kind."""
    strides = [chunk.stride(axis) if chunk.shape[axis] > 1 else 0 for axis in (1, 2)]
    return {f"{name}_head": strides[0], f"{name}_token": strides[1]}


class Attention:
    def __init__(
        self,
        spec: AttentionSpec,
        keys: Side,
        values: Side,
        q_pairing: str | None,
        pointers: list[str],
        dtype: torch.dtype,
        target: Target,
        device: torch.device,
    ) -> None:
        self.spec = spec
        self.target = target
        self.dtype = dtype
        self.size = max(keys.block, values.block)
        variant = VariantSource(spec, target.interpreted)
        self.heavy = bool(variant.recent.score or variant.skips_tiles or keys.scales or values.scales)
        self.tables = {pointer: table_on(device, table) for table, pointer in variant.printer.tables.items()}
        self.source = render(
            "attention",
            spec=spec,
            keys=keys,
            values=values,
            key_block=keys.block,
            value_block=values.block,
            q_pairing=q_pairing,
            pointers=[*pointers, *self.tables, "Extents", "Out", "Totals"],
            variant=variant,
            ops=variant.printer.ops,
            interpreted=target.interpreted,
            sink_query="SinkQ" in pointers,
            sink_logits="SinkLogits" in pointers,
            q_scale="QScale" in pointers,
            dot_dtype=target.dot_dtype(dtype),
            native_fp8=target.native_fp8,
            # The key range comes before or after the sinks. Each order spills on the other kind of card.
            range_first=not target.interpreted and target.capability not in WITH_WGMMA,
            fp8_dtype="tl.float8e4nv" if target.native_fp8 else "tl.float32",
        )

    def __call__(self, step: Step, **tensors: Tensor) -> Tensor:
        if not self.target.interpreted:
            return self._launch(step, _pointers(tensors))
        with np.errstate(all="ignore"):  # A hidden key's score may be anything, and numpy would warn of it.
            return self._launch(step, _pointers(tensors))

    def _launch(self, step: Step, pointers: dict[str, Tensor]) -> Tensor:
        spec = self.spec
        kernels = load(self.source)
        q = pointers["Q"]
        batch, _, capacity, _ = pointers["K"].shape
        decode = step.width == 1 or step.width * spec.group <= _LONGEST_DECODE
        pack = spec.group if decode else 1
        tiles = self.target.tiles(decode, self.size, self.dtype, self.heavy, spec.fp8_values)
        grid = (batch * spec.heads // pack, -(-step.width * pack // tiles.pairs))
        splits = self.target.splits(grid[0] * grid[1], min(step.bucket, spec.reach), tiles) if decode else 1

        out = q.new_empty(q.shape[2], spec.heads, spec.value_size, dtype=self.target.output_dtype(self.dtype))
        parts = totals = out
        if splits > 1:
            parts = out.new_empty(*out.shape[:2], splits, spec.value_size, dtype=torch.float32)
            totals = parts.new_empty(parts.shape[:3])
        strides = _strides("q", q) | (_strides("sink", pointers["SinkQ"]) if "SinkQ" in pointers else {})
        kernels.attention[(*grid, splits)](
            **pointers,
            **self.tables,
            **strides,
            Extents=step.extents,
            Out=parts,
            Totals=totals,
            width=step.width,
            capacity=capacity,
            BLOCK_M=tiles.pairs,
            BLOCK_N=max(tiles.keys, 32) if spec.fp8_values else tiles.keys,  # The least for an FP8 product.
            PACK=pack,
            SPLIT=splits > 1,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            maxnreg=255,  # Left to itself, ptxas sometimes spills to stay under a rounder number.
        )
        if splits > 1:
            kernels.combine[(len(out) * spec.heads,)](parts, totals, out, splits, MOST_SPLITS)
        return out.to(self.dtype).transpose(0, 1)[None]


class Append:
    """RoPE, quantization and the write into the cache, in one launch."""

    def __init__(
        self,
        spec: StoreSpec,
        heads: int,
        keys: Side,
        values: Side,
        pointers: list[str],
        dtype: torch.dtype,
        target: Target,
    ) -> None:
        self.heads = heads
        self.block = 128 if target.interpreted else max(4, 2048 // max(keys.block, values.block))
        self.source = render(
            "append",
            spec=spec,
            heads=heads,
            sides={"k": keys, "v": values},
            pointers=[*pointers, "Extents"],
            native_fp8=target.native_fp8,
            round_bfloat16=target.output_dtype(dtype) != dtype,
        )

    def __call__(self, step: Step, **tensors: Tensor) -> None:
        pointers = _pointers(tensors)
        batch, _, capacity, _ = pointers["KStore"].shape
        block = 1 if step.width == 1 else self.block
        load(self.source).append[(batch * self.heads, -(-step.width // block))](
            **pointers,
            **_strides("k", pointers["K"]),
            **_strides("v", pointers["V"]),
            Extents=step.extents,
            width=step.width,
            capacity=capacity,
            BLOCK_T=block,
        )


class RoutedLinear:
    """Decoding routes on the device, so that the step can be replayed. A prompt is worth a sort and a host sync."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.kernel: Any = None

    def __call__(self, x: Tensor, weight: Tensor, experts: Tensor, step: Step) -> Tensor:
        if step.width > 1:
            return routed_linear(x, weight, experts)
        count, outputs, inputs = weight.shape
        if self.kernel is None:
            sizes = {"inputs": inputs, "outputs": outputs, "strides": weight.stride()}
            self.kernel = load(render("experts", **sizes, dot_dtype=self.target.dot_dtype(x.dtype))).routed_linear
        out = x.new_zeros(len(x), outputs, dtype=self.target.output_dtype(x.dtype))
        tile = {"BLOCK_M": 16, "BLOCK_N": 64, "BLOCK_K": 256 // x.dtype.itemsize}
        grid = (-(-outputs // tile["BLOCK_N"]), count, -(-len(x) // tile["BLOCK_M"]))
        self.kernel[grid](x.contiguous(), weight, experts.contiguous(), out, len(x), **tile)
        return out.to(x.dtype)

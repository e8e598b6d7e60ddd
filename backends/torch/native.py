"""Under `fuse` on a CPU, C++ appends, decodes, mixes and reads prompts."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.mixers.mixing import Convolution
from attnrewrite.backends.mixers.scans import Scan
from attnrewrite.backends.pages import StepTable
from attnrewrite.backends.source import recent_keys, sink_keys
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.backends.torch.attention import Inputs, TiledAttention
from attnrewrite.backends.torch.prefill import Prefill, has_native_prefill
from attnrewrite.backends.torch.printer import CppPrinter
from attnrewrite.backends.torch.rows import Rows, TorchAppend, rows_of
from attnrewrite.backends.torch.sources import build, definitions, read, store_definitions
from attnrewrite.backends.torch.tiles import Tile
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.specs import AttentionSpec, Retention

_NATIVE_DTYPES = (torch.float32, torch.bfloat16)
_UNUSED = torch.zeros(1, dtype=torch.float32, device="cpu")


class NativeConvolution(Convolution):
    def run_alike(self, rows: StateRows, count: int, state: Tensor, out: Tensor, *operands: Any) -> None:
        x, weight, dilation = operands
        if count > 1 or x.dtype not in _NATIVE_DTYPES or weight.dtype != x.dtype:
            return super().run_alike(rows, count, state, out, *operands)
        kernel = build("convolution.cpp", definitions({"Value": x.dtype}, {}))
        sizes = len(rows.indices), *weight.shape, dilation
        kernel(x.contiguous(), weight.contiguous(), state, out, rows.on_device, *sizes, torch.get_num_threads())


class NativeScan(Scan):
    def run_alike(self, rows: StateRows, count: int, state: Tensor, out: Tensor, *operands: Any) -> None:
        if count > 1:
            return super().run_alike(rows, count, state, out, *operands)
        _, k, _, log_decay, beta, rates = operands
        tensors = [out if x is None else x.contiguous() for x in operands]  # One that is absent is not read.
        sizes = len(rows.indices), k.shape[2], *state.shape[1:], log_decay.shape[3]
        flags = int(beta is not None), int(rates is not None)
        build("scan.cpp")(*tensors, state, out, rows.on_device, *sizes, *flags, torch.get_num_threads())


class NativeAppend(TorchAppend):
    def write(self, store: Tensor, chunk: Tensor, table: StepTable) -> None:
        write_slots(store, chunk, table.slots)


def write_slots(store: Tensor, chunk: Tensor, places: Tensor) -> None:
    _, heads, slots, size = store.shape
    chunk = chunk if chunk.stride(3) == 1 or size == 1 else chunk.contiguous()
    sizes = size * store.itemsize, chunk.stride(1) * store.itemsize, chunk.stride(2) * store.itemsize
    build("append.cpp")(store, chunk, places, chunk.shape[2], heads, slots, *sizes)


class NativeAttention(TiledAttention):
    def __init__(self, spec: AttentionSpec, store: Retention, device: torch.device, codec: Codec | None = None) -> None:
        super().__init__(spec, store, device, codec)
        printer = CppPrinter()
        self.structs = [printer.struct("Sinks", sink_keys(spec)), printer.struct("Recent", recent_keys(spec))]
        self.constants = printer.constants()
        self.kernel: Callable[..., None] | None = None
        self.prefill: Prefill | Literal[False] | None = None

    @staticmethod
    def computes(spec: AttentionSpec, dtype: torch.dtype) -> bool:
        return dtype in _NATIVE_DTYPES and not (spec.fp8_scores or spec.fp8_values or spec.distances)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, step: Step, groups: Sequence[Rows] = (), **extras: Any
    ) -> Tensor:
        if 1 not in step.counts:
            return super().__call__(q, k, v, step, groups, **extras)
        out = self._decode(q.contiguous(), k, v, step, extras)
        if step.width > 1:
            wider = [rows for rows in groups or rows_of(step, self.store, 2, self.exact_store) if rows.count > 1]
            self._fill(out, self._inputs(q, k, v, extras), wider, step)
        return out if q.dtype == torch.float32 else out.to(q.dtype)

    def _decode(self, q: Tensor, k: Tensor, v: Tensor, step: Step, extras: dict[str, Any]) -> Tensor:
        """The packed output in float32, written for the rows of one token alone."""
        if self.kernel is None:
            self.kernel = build("decode.cpp", self._definitions(q, k, v, extras))
        spec, table, tokens = self.spec, step.tables[self.store], q.shape[2]
        _, kv_heads, slots, _ = k.shape
        k_scale, v_scale = extras.get("k_scale", _UNUSED), extras.get("v_scale", _UNUSED)
        sink_query = extras["sink_query"].contiguous() if "sink_query" in extras else q
        sink_logits = extras["sink_logits"].float().contiguous() if "sink_logits" in extras else _UNUSED
        strides = (0, spec.value_size, spec.heads * spec.value_size, 1)
        out = torch.empty_strided((1, spec.heads, tokens, spec.value_size), strides, dtype=torch.float32)
        k_exact, v_exact = extras.get("k_exact", q), extras.get("v_exact", q)
        exact = step.tables[self.exact_store] if self.exact_store else table
        self.kernel(
            *(q, sink_query, k, v, k_scale, v_scale, k_exact, v_exact, sink_logits, *self.constants),
            *(step.extents, table.on_device, exact.on_device, out, len(step.counts), tokens, kv_heads),
            *(table.firsts.shape[1], slots, table.capacity, spec.sinks),
            *(exact.firsts.shape[1], k_exact.shape[2], exact.capacity, exact.spec.sinks),
            *(int(k_scale.numel() > kv_heads), int(v_scale.numel() > kv_heads), torch.get_num_threads()),
        )
        return out

    def _over_tiles(self, given: Inputs, rows: Rows, first: int, tiles: Sequence[Tile], step: Step) -> Tensor:
        dtype, stores = given.queries[0].dtype, [x.dtype for x in given.stores[:2] if x is not None]
        if self.prefill is None:
            kind = self.spec, self.bits, dtype, stores
            self.prefill = has_native_prefill(*kind) and Prefill(*kind)
        if self.prefill and not step.blocks:
            return self.prefill(given, rows, first, tiles, step)
        return super()._over_tiles(given, rows, first, tiles, step)

    def _definitions(self, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any]) -> str:
        own = definitions({}, {"bool SINK_LOGITS": int("sink_logits" in extras)})
        dtypes, scaled = (q.dtype, k.dtype, v.dtype), ("k_scale" in extras, "v_scale" in extras)
        return own + softmax_definitions(self.spec, self.structs, self.bits, dtypes, scaled, k is v)


def softmax_definitions(
    spec: AttentionSpec,
    structs: Sequence[str],
    bits: int,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    scaled: tuple[bool, bool],
    is_latent: bool,
    pieces: int = 1,
) -> str:
    """softmax.cpp, and all that goes in front of it. `dtypes` are the queries', the keys' and the values'."""
    scales_later = not (bits or spec.values_in_keys)
    constants = {
        "bool IS_LATENT": int(is_latent or spec.values_in_keys),
        "bool KEYS_SCALED": int(scaled[0] and scales_later),
        "bool VALUES_SCALED": int(scaled[1] and scales_later),
    }
    # Builds share a process, so a type with one name and two definitions must not be visible outside its own.
    variant = read("functions.cpp"), "namespace {", *structs, "}"
    stores = store_definitions(spec, bits, *dtypes, pieces)
    return "\n".join([definitions({}, constants), *variant, stores, read("softmax.cpp")])

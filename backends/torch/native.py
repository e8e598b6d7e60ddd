"""Under `fuse` on a CPU, C++ appends, decodes, mixes and reads short prompts."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.kernels import own_kernel
from attnrewrite.backends.key_sets import recent_keys, sink_keys
from attnrewrite.backends.mixers.convolution import Convolution
from attnrewrite.backends.mixers.scans import Scan
from attnrewrite.backends.pages import PAGE, Table
from attnrewrite.backends.seating import Seating
from attnrewrite.backends.torch.attention import Attention, Inputs
from attnrewrite.backends.torch.printer import CppPrinter
from attnrewrite.backends.torch.rows import Append, Rows, rows_of
from attnrewrite.backends.torch.tiles import Cover, Tile
from attnrewrite.ir.codes import RANGE_DTYPE
from attnrewrite.ir.reference import FP8
from attnrewrite.ir.specs import AttentionSpec, StoreSpec

_C_TYPES = {torch.float32: "float", torch.bfloat16: "at::BFloat16", FP8: "c10::Float8_e4m3fn", torch.uint8: "uint8_t"}
_APPEND_PARAMETERS = ("uint8_t*", "const uint8_t*", "const int64_t*", *["int64_t"] * 6)
_DECODE_PARAMETERS = (
    *("const Value*", "const Value*", "const KeyStore*", "const ValueStore*"),
    *("const Scale*", "const Scale*", "const Value*", "const Value*", "const float*"),
    *("const int64_t*", "const int64_t*", "const float*"),
    *("const int64_t*", "const int64_t*", "const int64_t*", "float*"),
    *["int64_t"] * 14,
)
_PREFILL_PARAMETERS = (*["const float*"] * 3, "const int64_t*", "float*", *["int64_t"] * 11)
_MOST_PREFILL_BYTES = 2**20
"""Of one head's keys and values in a row. The C++ prefill reads them for every few queries, from a cache."""
_WIDEST_PREFILL = 256
_CONVOLVED_TYPES = {torch.float32: "float", torch.bfloat16: "at::BFloat16"}
_CONVOLUTION_PARAMETERS = ("const Value*", "const Value*", "Value*", "Value*", "const int64_t*", *["int64_t"] * 5)
_SCAN_PARAMETERS = (*["const float*"] * 6, "float*", "float*", "const int64_t*", *["int64_t"] * 9)
_UNUSED = torch.zeros(1, dtype=torch.float32, device="cpu")


def has_native_decode(spec: AttentionSpec, dtype: torch.dtype) -> bool:
    return dtype in _C_TYPES and not (spec.fp8_scores or spec.fp8_values)


def _read(name: str) -> str:
    return (files(__package__) / name).read_text()


@cache
def _build(name: str, parameters: tuple[str, ...], definitions: str = "") -> Callable[..., None]:
    return own_kernel(parameters, f"{definitions}\n{_read(name)}")


class NativeConvolution(Convolution):
    def run_alike(self, rows: Seating, count: int, state: Tensor, out: Tensor, *operands: Any) -> None:
        x, weight, dilation = operands
        if count > 1 or x.dtype not in _CONVOLVED_TYPES or weight.dtype != x.dtype:
            return super().run_alike(rows, count, state, out, *operands)
        kernel = _build("convolution.cpp", _CONVOLUTION_PARAMETERS, f"using Value = {_CONVOLVED_TYPES[x.dtype]};")
        sizes = len(rows.seats), *weight.shape, dilation
        kernel(x.contiguous(), weight.contiguous(), state, out, rows.on_device, *sizes, torch.get_num_threads())


class NativeScan(Scan):
    def run_alike(self, rows: Seating, count: int, state: Tensor, out: Tensor, *operands: Any) -> None:
        if count > 1:
            return super().run_alike(rows, count, state, out, *operands)
        _, k, _, log_decay, beta, rates = operands
        tensors = [out if x is None else x.contiguous() for x in operands]  # One that is absent is not read.
        sizes = len(rows.seats), k.shape[2], *state.shape[1:], log_decay.shape[3]
        flags = int(beta is not None), int(rates is not None)
        kernel = _build("scan.cpp", _SCAN_PARAMETERS)
        kernel(*tensors, state, out, rows.on_device, *sizes, *flags, torch.get_num_threads())


class NativeAppend(Append):
    def write(self, store: Tensor, chunk: Tensor, table: Table) -> None:
        _, heads, slots, size = store.shape
        chunk = chunk if chunk.stride(3) == 1 else chunk.contiguous()
        sizes = size * store.itemsize, chunk.stride(1) * store.itemsize, chunk.stride(2) * store.itemsize
        _build("append.cpp", _APPEND_PARAMETERS)(store, chunk, table.slots, chunk.shape[2], heads, slots, *sizes)


class _Prefill:
    """For short rows, where flash spends as long on copying and merging as on the products."""

    def __init__(self, spec: AttentionSpec) -> None:
        self.longest = _MOST_PREFILL_BYTES // (2 * spec.key_size * torch.float32.itemsize)
        sizes = f"constexpr int64_t PAGE = {PAGE}, GROUP = {spec.group}, SIZE = {spec.key_size};"
        self.definitions = f"{sizes}\nconstexpr float SCALE = {spec.scale};"

    def build(self) -> Callable[..., None]:
        return _build("prefill.cpp", _PREFILL_PARAMETERS, self.definitions)

    def takes(self, tiles: Sequence[Tile], stop: int, capacity: int) -> bool:
        """Whether the tiles are all the tokens before `stop`, in order in the store, and only causality hides any."""
        are_plain = all(tile.cover in (Cover.OPEN, Cover.CAUSAL) and not (tile.is_new or tile.sink) for tile in tiles)
        return are_plain and sum(tile.keys for tile in tiles) == stop <= min(self.longest, capacity)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, rows: Rows, first: int) -> Tensor:
        (_, heads, count, size), (_, kv_heads, slots, _) = q.shape, k.shape
        out, pages = q.new_empty(rows.size, count, heads, size), rows.table.on_device[rows.first :]
        sizes = rows.size, first, count, kv_heads, slots, pages.shape[1]
        self.build()(q, k, v, pages, out, *q.stride(), *sizes, torch.get_num_threads())
        return out.transpose(1, 2)


class NativeAttention(Attention):
    def __init__(self, spec: AttentionSpec, store: StoreSpec, device: torch.device) -> None:
        super().__init__(spec, store, device)
        printer = CppPrinter()
        self.structs = [printer.struct("Sinks", sink_keys(spec)), printer.struct("Recent", recent_keys(spec))]
        self.constants = printer.constants()
        self.kernel: Callable[..., None] | None = None
        self.prefill = _Prefill(spec) if self.flash and not self.bias and spec.key_size <= _WIDEST_PREFILL else None

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, step: Step, groups: Sequence[Rows] = (), **extras: Any
    ) -> Tensor:
        if 1 not in step.counts:
            return super().__call__(q, k, v, step, groups, **extras)
        out = self._decode(q.contiguous(), k, v, step, extras)
        if step.width > 1:
            wider = (
                [rows for rows in groups if rows.count > 1]
                if groups
                else rows_of(step, self.store, 2, self.exact_store)
            )
            self.fill(out, self._inputs(q, k, v, **extras), wider, step)
        return out if q.dtype == torch.float32 else out.to(q.dtype)

    def _decode(self, q: Tensor, k: Tensor, v: Tensor, step: Step, extras: dict[str, Any]) -> Tensor:
        """The packed output in float32, written for the rows of one token alone."""
        if self.kernel is None:
            self.kernel = _build("decode.cpp", _DECODE_PARAMETERS, self._definitions(q, k, v, extras))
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
        q, (k, v, k_scale, v_scale) = given.queries[0], given.stores
        assert k is not None and v is not None
        is_plain = q.dtype == k.dtype == v.dtype == torch.float32 and k_scale is v_scale is given.sink_logits is None
        if is_plain and self.prefill:
            self.prefill.build()  # Even if this chunk is not for it, so that warming up leaves nothing to build.
            if self.prefill.takes(tiles, first + q.shape[2], rows.table.capacity):
                return self.prefill(q, k, v, rows, first)
        return super()._over_tiles(given, rows, first, tiles, step)

    def _definitions(self, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any]) -> str:
        spec = self.spec
        types = {"Value": q.dtype, "KeyStore": k.dtype, "ValueStore": v.dtype}
        types["Scale"] = RANGE_DTYPE if spec.bits else torch.float32
        constants = {
            "int64_t PAGE": PAGE,
            "int64_t GROUP": spec.group,
            "int64_t KEY_SIZE": spec.key_size,
            "int64_t VALUE_SIZE": spec.value_size,
            "float SCALE": spec.scale,
            "int64_t BITS": spec.bits,
            "int64_t EXACT": spec.exact,
            "bool IS_LATENT": int(k is v or spec.values_in_keys),
            "bool VALUES_IN_KEYS": int(spec.values_in_keys),
            "bool SINK_LOGITS": int("sink_logits" in extras),
            "bool KEYS_SCALED": int("k_scale" in extras and not spec.bits),
            "bool VALUES_SCALED": int("v_scale" in extras and not spec.bits),
        }
        lines = [f"using {name} = {_C_TYPES[dtype]};" for name, dtype in types.items()]
        lines += [f"constexpr {name} = {value};" for name, value in constants.items()]
        # Builds share a process, so a type with one name and two definitions must not be visible outside its own.
        variant = _read("functions.cpp"), "namespace {", *self.structs, "}"
        return "\n".join([*lines, *variant, _read("widening.cpp"), _read("stores.cpp")])

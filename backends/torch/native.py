"""Under `fuse` on a CPU, decode steps append and attend in C++, built and cached by Inductor's toolchain."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.key_sets import recent_keys, sink_keys
from attnrewrite.backends.torch.attention import Append, Attention
from attnrewrite.backends.torch.printer import CppPrinter
from attnrewrite.ir.reference import FP8
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.torch_private import build_cpp
from attnrewrite.tracing_lock import TRACING

_C_TYPES = {torch.float32: "float", torch.bfloat16: "uint16_t", FP8: "uint8_t"}
_APPEND_PARAMETERS = ("uint8_t*", "const uint8_t*", "const int64_t*", *["int64_t"] * 4)
_DECODE_PARAMETERS = (
    *("const Value*", "const Value*", "const KeyStore*", "const ValueStore*"),
    *["const float*"] * 3,
    *("const int64_t*", "const int64_t*", "const float*"),
    *("const int64_t*", "float*"),
    *["int64_t"] * 7,
)
_UNUSED = torch.zeros(1, dtype=torch.float32, device="cpu")


def has_native_decode(spec: AttentionSpec, dtype: torch.dtype) -> bool:
    return dtype in _C_TYPES and not (spec.fp8_scores or spec.fp8_values)


def _read(name: str) -> str:
    return (files(__package__) / name).read_text()


@cache
def _build(name: str, parameters: tuple[str, ...], definitions: str = "") -> Callable[..., None]:
    source = f"{definitions}\n{_read(name)}"
    with TRACING:  # Inductor's caches and settings belong to the process.
        return build_cpp(parameters, source)


class NativeAppend(Append):
    def __call__(self, stores: Sequence[Tensor], chunks: Sequence[Tensor], step: Step) -> None:
        if step.width > 1:
            return super().__call__(stores, chunks, step)
        batch, heads, capacity, _ = stores[0].shape
        if (slots := step.memo.get(key := (self.spec.sinks, capacity))) is None:
            starts, counts = step.extents
            slots = step.memo[key] = torch.where(counts > 0, self.spec.slots(starts, capacity), -1)
        write = _build("append.cpp", _APPEND_PARAMETERS)
        for store, chunk in zip(stores, chunks, strict=True):
            write(store, chunk.contiguous(), slots, batch, heads, capacity, store.shape[3] * store.itemsize)


class NativeAttention(Attention):
    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        printer = CppPrinter()
        self.structs = [printer.struct("Sinks", sink_keys(spec)), printer.struct("Recent", recent_keys(spec))]
        self.constants = printer.constants()
        self.kernel: Callable[..., None] | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: Step, **extras: Any) -> Tensor:  # type: ignore[override]
        if step.width > 1:
            return super().__call__(q, k, v, step, **extras)
        if self.kernel is None:
            self.kernel = _build("decode.cpp", _DECODE_PARAMETERS, self._definitions(q, k, v, extras))
        spec = self.spec
        batch, kv_heads, capacity, _ = k.shape
        k_scale, v_scale = extras.get("k_scale", _UNUSED), extras.get("v_scale", _UNUSED)
        q = q.contiguous()
        sink_query = extras["sink_query"].contiguous() if "sink_query" in extras else q
        sink_logits = extras["sink_logits"].float().contiguous() if "sink_logits" in extras else _UNUSED
        strides = (0, spec.value_size, spec.heads * spec.value_size, 1)
        out = torch.empty_strided((1, spec.heads, batch, spec.value_size), strides, dtype=torch.float32)
        tensors = q, sink_query, k, v, k_scale, v_scale, sink_logits, *self.constants, step.extents, out
        scale_steps = int(k_scale.numel() > kv_heads), int(v_scale.numel() > kv_heads)
        self.kernel(*tensors, batch, kv_heads, capacity, spec.sinks, *scale_steps, torch.get_num_threads())
        return out if q.dtype == torch.float32 else out.to(q.dtype)

    def _definitions(self, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any]) -> str:
        spec = self.spec
        types = {"Value": q.dtype, "KeyStore": k.dtype, "ValueStore": v.dtype}
        constants = {
            "int64_t GROUP": spec.group,
            "int64_t KEY_SIZE": spec.key_size,
            "int64_t VALUE_SIZE": spec.value_size,
            "float SCALE": spec.scale,
            "bool SINK_LOGITS": int("sink_logits" in extras),
            "bool KEYS_SCALED": int("k_scale" in extras),
            "bool VALUES_SCALED": int("v_scale" in extras),
        }
        lines = [f"using {name} = {_C_TYPES[dtype]};" for name, dtype in types.items()]
        lines += [f"constexpr {name} = {value};" for name, value in constants.items()]
        # Builds share a process, so a type with one name and two definitions must not be visible outside its own.
        return "\n".join([*lines, _read("functions.cpp"), "namespace {", *self.structs, "}"])

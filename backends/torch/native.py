"""Under `fuse` on a CPU, decode steps attend through decode.cpp, built and cached by Inductor's toolchain."""

from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.torch.attention import Attention
from attnrewrite.ir.reference import FP8
from attnrewrite.ir.specs import AttentionSpec

_C_TYPES = {torch.float32: "float", torch.bfloat16: "uint16_t", FP8: "uint8_t"}
_POINTERS = (
    ["const Value*"] * 2
    + ["const KeyStore*", "const ValueStore*"]
    + ["const float*"] * 4
    + ["const int64_t*", "float*"]
)
_UNUSED = torch.zeros(1)


def has_native_decode(spec: AttentionSpec, dtype: torch.dtype) -> bool:
    return dtype in _C_TYPES and not (spec.fp8_scores or spec.fp8_values or spec.rounded_slopes_gain)


@cache
def _build(definitions: str) -> Callable[..., None]:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    source = (
        f"#include <torch/csrc/inductor/cpp_prefix.h>\n{definitions}\n{(files(__package__) / 'decode.cpp').read_text()}"
    )
    kernel: Callable[..., None] = CppPythonBindingsCodeCache.load_pybinding([*_POINTERS, *["int64_t"] * 7], source)
    return kernel


class NativeAttention(Attention):
    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        super().__init__(spec, device)
        self.slopes = torch.tensor(spec.slopes) if spec.slopes else _UNUSED
        self.kernel: Callable[..., None] | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, step: Step, **extras: Any) -> Tensor:  # type: ignore[override]
        if step.width > 1:
            return super().__call__(q, k, v, step, **extras)
        if self.kernel is None:
            self.kernel = _build(self._definitions(q, k, v, extras))
        if (bounds := step.memo.get(self.geometry)) is None:
            bounds = step.memo[self.geometry] = self._bounds(step)
        spec, (batch, kv_heads, capacity, _) = self.spec, k.shape
        k_scale, v_scale = extras.get("k_scale", _UNUSED), extras.get("v_scale", _UNUSED)
        out = torch.empty_strided(
            (1, spec.heads, batch, spec.value_size),
            (0, spec.value_size, spec.heads * spec.value_size, 1),
            dtype=torch.float32,
        )
        self.kernel(
            *(
                q := q.contiguous(),
                extras["sink_query"].contiguous() if "sink_query" in extras else q,
                k,
                v,
                k_scale,
                v_scale,
            ),
            *(
                self.slopes,
                extras["sink_logits"].float().contiguous() if "sink_logits" in extras else _UNUSED,
                bounds,
                out,
            ),
            *(batch, kv_heads, capacity, spec.sinks, int(k_scale.numel() > kv_heads), int(v_scale.numel() > kv_heads)),
            torch.get_num_threads(),
        )
        return out if q.dtype == torch.float32 else out.to(q.dtype)

    def _bounds(self, step: Step) -> Tensor:
        spec, rows = self.spec, []
        for token, count in zip(step.starts, step.counts, strict=True):
            by_span = {span: spec.first_visible(token, span) for span in set(spec.head_spans)}
            rows.append(
                [((token + 1) * count, *by_span[span], min(token, spec.last_position)) for span in spec.head_spans]
            )
        return torch.tensor(rows)

    def _definitions(self, q: Tensor, k: Tensor, v: Tensor, extras: dict[str, Any]) -> str:
        spec = self.spec
        types = {"Value": q.dtype, "KeyStore": k.dtype, "ValueStore": v.dtype}
        constants = {
            "int64_t GROUP": spec.group,
            "int64_t KEY_SIZE": spec.key_size,
            "int64_t VALUE_SIZE": spec.value_size,
            "float SCALE": spec.scale,
            "float SOFTCAP": spec.softcap or 0.0,
            "bool ALIBI": int(bool(spec.slopes)),
            "bool SINK_LOGITS": int("sink_logits" in extras),
            "bool KEYS_SCALED": int("k_scale" in extras),
            "bool VALUES_SCALED": int("v_scale" in extras),
        }
        lines = [f"using {name} = {_C_TYPES[dtype]};" for name, dtype in types.items()]
        return "\n".join(lines + [f"constexpr {name} = {value};" for name, value in constants.items()])

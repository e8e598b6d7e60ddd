"""optimum-habana's QUANT_CONFIG files, as far as they concern attention."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from attnrewrite.errors import PlanError
from attnrewrite.plan.calibration import CALIBRATION_FILE
from attnrewrite.plan.quant_keys import Keys
from attnrewrite.support.files import check_writable, read_json

OPS = {"k_cache": "KVCache", "v_cache": "KVCache", "matmul_qk": "Matmul", "matmul_av": "Matmul"}
"""Our ops by the module names, and with the types, that they have in optimum-habana."""
FUSED = "fused_scaled_dot_product_attention"
"""The module that takes the place of both matmuls there, under `use_flash_attention`."""

_TYPES = OPS | {FUSED: "ModuleFusedSDPA"}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CHIPS = {"gaudi2": 240.0, "gaudi3": 448.0}
_ALIGNED = {240.0: [2.0**-8, 2.0**-4, 1.0, 16.0], 448.0: [2.0**power for power in range(-55, 8)]}
_METHODS = {
    "unit_scale": "unit",
    "hw_aligned_single_scale": "single",
    "maxabs_arbitrary": "arbitrary",
    "maxabs_pcs_pow2": "dynamic",
    "act_maxabs_pcs_pow2_weight_maxabs_pts_pow2_hw": "dynamic",
    **{
        name: rounding
        for rounding in ("hw", "pow2")
        for name in (
            f"maxabs_{rounding}",
            f"maxabs_{rounding}_opt_weight",
            f"act_maxabs_{rounding}_weights_pcs_maxabs_pow2",
            f"act_maxabs_{rounding}_weights_pcs_opt_pow2",
        )
    },
}


@dataclass(frozen=True)
class ModuleList:
    types: tuple[str, ...]
    names: tuple[re.Pattern[str], ...]

    def holds(self, module: str, op: str) -> bool:
        return _TYPES[op] in self.types or any(name.search(f"{module}.{op}") for name in self.names)


@dataclass(frozen=True)
class QuantConfig:
    path: str
    mode: str
    method: str
    dynamic: bool
    backoff: float
    dtype: torch.dtype | None
    stats: Path
    """Where MEASURE writes and QUANTIZE reads."""
    fp8_max: float | None
    allowed: ModuleList
    blocked: ModuleList
    other_keys: tuple[str, ...]

    @property
    def rounding(self) -> str:
        return _METHODS[self.method]

    def prepare_stats(self) -> Path:
        try:
            self.stats.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PlanError(f"{self.path}: cannot make the folder of dump_stats_path: {error.strerror}") from None
        check_writable(self.stats, kind=CALIBRATION_FILE)
        return self.stats

    def admits(self, module: str, op: str) -> bool:
        allowed = not (self.allowed.types or self.allowed.names) or self.allowed.holds(module, op)
        return allowed and not self.blocked.holds(module, op) and not self.dynamic

    def lists(self, module: str, op: str) -> bool:
        return self.allowed.holds(module, op) or self.blocked.holds(module, op)

    def scale(self, largest: float, hardware_max: float) -> float:
        """The scale of an activation, as Intel Neural Compressor derives it."""
        fp8_max = self.fp8_max or hardware_max
        aligned, ratio = _ALIGNED[fp8_max], max(largest, 1e-12) / (fp8_max * self.backoff)
        return {
            "unit": 1.0,
            "single": aligned[-1],
            "arbitrary": ratio,
            "pow2": 2.0 ** math.ceil(math.log2(ratio)),
            "hw": next((scale for scale in aligned if scale >= ratio), aligned[-1]),
        }[self.rounding]

    def not_applied(self, attention_modules: Sequence[str], all_modules: Collection[str]) -> list[str]:
        unused = (
            ["FP8 weights and linear layers (only attention is quantized; a [weights] section gives those)"]
            if self.mode == "quantize"
            else []
        )
        if self.dynamic:
            unused.append(
                "dynamic_quantization, which leaves the cache and attention wide, as Intel's library does "
                "(an [fp8] section without the file gives them dynamic scales)"
            )
        if "weight" in self.method:
            unused.append(f"the half of scale_method {self.method} that concerns weights")
        for title, listed in (("allowlist", self.allowed), ("blocklist", self.blocked)):
            unused += [
                f"{title} type {kind} (not an attention op)" for kind in listed.types if kind not in _TYPES.values()
            ]
            for pattern in listed.names:
                alone = ModuleList((), (pattern,))
                if not any(alone.holds(module, op) for module in attention_modules for op in _TYPES):
                    why = "concerns weights" if any(map(pattern.search, all_modules)) else "matches nothing"
                    unused.append(f"{title} name {pattern.pattern} ({why})")
        return unused + [f"the key {key}" for key in self.other_keys]


def read_quant_config(path: str) -> QuantConfig:
    keys = Keys(path, read_json(path, "the QUANT_CONFIG file", PlanError))
    keys.refuse_the_unsupported()
    method = keys.choice("scale_method", "maxabs_hw", _METHODS)
    dynamic = keys.flag("dynamic_quantization")
    if _METHODS[method] == "dynamic" and not dynamic:
        raise PlanError(f"{path}: scale_method {method} needs dynamic_quantization")
    return QuantConfig(
        path=path,
        mode=keys.choice("mode", "quantize", ["quantize", "measure", "none"]),
        method=method,
        dynamic=dynamic,
        backoff=keys.backoff(),
        dtype=_DTYPES.get(keys.choice("hp_dtype", "", ["", *_DTYPES])),
        stats=Path(keys.text("dump_stats_path", "./hqt_output/measure") + "_attnrewrite.json").expanduser(),
        fp8_max=_CHIPS.get(keys.choice("device_for_scales", "", ["", *_CHIPS])),
        allowed=ModuleList(*keys.module_list("allowlist")),
        blocked=ModuleList(*keys.module_list("blocklist")),
        other_keys=keys.unread(),
    )

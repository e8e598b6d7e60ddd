"""optimum-habana's QUANT_CONFIG files, as far as they concern attention."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnrewrite.errors import PlanError
from attnrewrite.files import read_json

OPS = {"k_cache": "KVCache", "v_cache": "KVCache", "matmul_qk": "Matmul", "matmul_av": "Matmul"}
"""Our ops by the module names, and with the types, that they have in optimum-habana."""

_FUSED = ("fused_scaled_dot_product_attention", "ModuleFusedSDPA")
_BACKOFF = 0.25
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
_LISTS = {"allowlist": "whitelist", "blocklist": "blacklist"}
_READ = {"mode", "method", "observer", "scale_method", "dump_stats_path", "fp8_config", "device_for_scales"}
_READ |= {"dynamic_quantization", *_LISTS, *_LISTS.values()}


@dataclass(frozen=True)
class ModuleList:
    types: tuple[str, ...]
    names: tuple[re.Pattern[str], ...]

    def holds(self, module: str, op: str) -> bool:
        aliases = [(op, OPS[op]), *([_FUSED] if OPS[op] == "Matmul" else [])]
        return any(
            kind in self.types or any(p.search(f"{module}.{name}") for p in self.names) for name, kind in aliases
        )


@dataclass(frozen=True)
class QuantConfig:
    path: str
    mode: str
    method: str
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
        return self.stats

    def admits(self, module: str, op: str) -> bool:
        allowed = not (self.allowed.types or self.allowed.names) or self.allowed.holds(module, op)
        return allowed and not self.blocked.holds(module, op)

    def scale(self, largest: float, hardware_max: float) -> float:
        """The scale of an activation, as Intel Neural Compressor derives it."""
        fp8_max = min(self.fp8_max or hardware_max, hardware_max)
        aligned, ratio = _ALIGNED[fp8_max], max(largest, 1e-12) / (fp8_max * _BACKOFF)
        return {
            "unit": 1.0,
            "single": aligned[-1],
            "arbitrary": ratio,
            "pow2": 2.0 ** math.ceil(math.log2(ratio)),
            "hw": next((scale for scale in aligned if scale >= ratio), aligned[-1]),
        }[self.rounding]

    def not_applied(self, attention_modules: Sequence[str], all_modules: Collection[str]) -> list[str]:
        unused = ["FP8 weights and linear layers (only attention is quantized)"] if self.mode == "quantize" else []
        if "weight" in self.method:
            unused.append(f"the half of scale_method {self.method} that concerns weights")
        for title, listed in (("allowlist", self.allowed), ("blocklist", self.blocked)):
            unused += [
                f"{title} type {kind} (not an attention op)"
                for kind in listed.types
                if kind not in (*OPS.values(), _FUSED[1])
            ]
            for pattern in listed.names:
                alone = ModuleList((), (pattern,))
                if not any(alone.holds(module, op) for module in attention_modules for op in OPS):
                    why = "concerns weights" if any(map(pattern.search, all_modules)) else "matches nothing"
                    unused.append(f"{title} name {pattern.pattern} ({why})")
        return unused + [f"the key {key}" for key in self.other_keys]


def read_quant_config(path: str) -> QuantConfig:
    content = read_json(path, "the QUANT_CONFIG file", PlanError)

    def choice(key: str, default: str, allowed: Collection[str]) -> str:
        value = content.get(key, default)
        if not isinstance(value, str) or value.lower() not in allowed:
            raise PlanError(f"{path}: {key} {value!r} is not supported; use one of {', '.join(filter(None, allowed))}")
        return value.lower()

    def module_list(key: str) -> ModuleList:
        listed: Any = content.get(key, content.get(_LISTS[key], {}))
        parts = [listed.get(part, []) for part in ("types", "names")] if isinstance(listed, dict) else [None]
        if not all(isinstance(part, list) and all(isinstance(item, str) for item in part) for part in parts):
            raise PlanError(f'{path}: {key} must look like {{"types": ["Matmul"], "names": ["lm_head"]}}')
        try:
            return ModuleList(tuple(listed.get("types", [])), tuple(map(re.compile, listed.get("names", []))))
        except re.error as error:
            raise PlanError(f"{path}: {key} name {error.pattern!r} is not a regular expression: {error}") from None

    choice("fp8_config", "e4m3", ["e4m3"])
    choice("observer", "maxabs", ["maxabs"])
    method = choice("scale_method", "maxabs_hw", _METHODS)
    if bool(content.get("dynamic_quantization") in (True, "True", "true")) != (_METHODS[method] == "dynamic"):
        raise PlanError(f"{path}: dynamic_quantization and a per-channel scale_method (maxabs_pcs_pow2) go together")
    return QuantConfig(
        path=path,
        mode=choice("mode", "quantize", ["quantize", "measure", "none"]),
        method=method,
        stats=Path(f"{content.get('dump_stats_path', './hqt_output/measure')}_attnrewrite.json"),
        fp8_max=_CHIPS.get(choice("device_for_scales", "", ["", *_CHIPS])),
        allowed=module_list("allowlist"),
        blocked=module_list("blocklist"),
        other_keys=tuple(key for key in content if key not in _READ),
    )

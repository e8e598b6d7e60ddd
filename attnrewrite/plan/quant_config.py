"""optimum-habana's QUANT_CONFIG files, as far as they concern attention."""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from attnrewrite.errors import PlanError
from attnrewrite.plan.calibration import CALIBRATION_FILE
from attnrewrite.plan.keys import path as checked_path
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
_OLD_NAMES = {"allowlist": "whitelist", "blocklist": "blacklist"}
_WEIGHT_PARAMS = ("weight_backoff", "weight_scales")
_USUAL_BACKOFF = 0.25
_LEAST_BACKOFF = 2.0**-10
_MOST_BACKOFF = 2.0**10
_NO_EFFECT = {
    # Stored by Intel's parser, and never read.
    "method",
    "quantize_weight",
    # Where and when measurements are kept. Ours are one file for all ranks, which covers every attention.
    "calibration_sample_interval",
    "global_rank",
    "ignore_modules_wo_measures",
    "local_rank",
    "measure_on_hpu",
    "seperate_measure_files",
    "world_size",
    # How scales are cached and handed to the card.
    "recalc_scales",
    "scale_format",
}
_MUST_BE_OFF = {
    "fake_quant": "it leaves the cache wide and only imitates FP8 products",
    "use_qdq": "it computes in high precision between roundings of its own",
    "row_parallel_linear_allreduce_quantization": "sums between ranks are not quantized here",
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
        weights = "FP8 weights and linear layers (only attention is quantized; a [weights] section gives those)"
        unused = [weights] if self.mode == "quantize" else []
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


@dataclass
class Keys:
    """Those of a file, checked. Each one that would change the result is read or refused."""

    path: str
    content: dict[str, Any]
    read: set[str] = field(default_factory=set)
    ignored: list[str] = field(default_factory=list)
    """Keys within keys that concern weights, or that Intel's library ignores too."""

    def get(self, key: str, default: Any) -> Any:
        self.read.add(key)
        return self.content.get(key, default)

    def choice(self, key: str, default: str, allowed: Collection[str]) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or value.lower() not in allowed:
            choices = ", ".join(filter(None, allowed))
            raise PlanError(f"{self.path}: {key} {value!r} is not supported; use one of {choices}")
        return value.lower()

    def flag(self, key: str) -> bool:
        """Intel's files spell these as JSON does, and as strings in any case."""
        value = self.get(key, False)
        if str(value).lower() not in ("true", "false"):
            raise PlanError(f"{self.path}: {key} is {value!r}; use true or false")
        return str(value).lower() == "true"

    def module_list(self, key: str) -> ModuleList:
        """Where both spellings of the key give types, or names, the later wins."""
        shape = f'{self.path}: {key} must look like {{"types": ["Matmul"], "names": ["lm_head"]}}'
        listed: dict[str, Any] = {}
        for spelling in (spelling for spelling in self.content if spelling in (key, _OLD_NAMES[key])):
            if not isinstance(given := self.get(spelling, {}), dict):
                raise PlanError(shape)
            listed |= given
        types = listed.pop("types", [])
        names = listed.pop("names", [])
        if not all(isinstance(part, list) and all(isinstance(item, str) for item in part) for part in (types, names)):
            raise PlanError(shape)
        self.ignored += [f"{key}.{other}" for other in listed]
        return ModuleList(tuple(types), tuple(self._pattern(key, name) for name in names))

    def _pattern(self, key: str, name: str) -> re.Pattern[str]:
        try:
            return re.compile(name)
        except (re.error, OverflowError, RecursionError) as error:
            raise PlanError(f"{self.path}: {key} name {name!r} is not a regular expression: {error}") from None

    def backoff(self) -> float:
        """The share of FP8's range that the largest activation seen should fill."""
        params = self.get("scale_params", {})
        if not isinstance(params, dict):
            raise PlanError(f'{self.path}: scale_params must look like {{"input_backoff": {_USUAL_BACKOFF}}}')
        for key in params:
            if key in _WEIGHT_PARAMS:
                self.ignored.append(f"scale_params.{key}")
            elif key != "input_backoff":
                raise PlanError(f"{self.path}: scale_params.{key} is not supported; only input_backoff is. Remove it.")
        value = params.get("input_backoff", _USUAL_BACKOFF)
        if type(value) not in (int, float) or not _LEAST_BACKOFF <= value <= _MOST_BACKOFF:
            raise PlanError(f"{self.path}: scale_params.input_backoff is {value!r}; use a number from 1/1024 to 1024")
        return float(value)

    def refuse_the_unsupported(self) -> None:
        self.choice("fp8_config", "e4m3", ["e4m3"])
        self.choice("observer", "maxabs", ["maxabs"])
        self.choice("measure_exclude", "output", ["output", "none", "params"])
        for key, reason in _MUST_BE_OFF.items():
            if self.flag(key):
                raise PlanError(f"{self.path}: {key} is not supported, since {reason}. Remove it.")
        for key in ("mod_dict", "device_type"):
            if self.get(key, None):
                raise PlanError(f"{self.path}: {key} is not supported. Remove it.")

    def unread(self) -> tuple[str, ...]:
        """Call it last. Intel's library ignores a key that it does not know, unless that holds an object."""
        unknown = [key for key in self.content if key not in self.read | _NO_EFFECT]
        for key in unknown:
            if isinstance(self.content[key], dict) and self.content[key]:
                raise PlanError(f"{self.path}: there is no key {key}. Correct its spelling, or remove it.")
        return (*self.ignored, *unknown)


def read_quant_config(path: str) -> QuantConfig:
    keys = Keys(path, read_json(path, "the QUANT_CONFIG file", PlanError))
    keys.refuse_the_unsupported()
    method = keys.choice("scale_method", "maxabs_hw", _METHODS)
    dynamic = keys.flag("dynamic_quantization")
    if _METHODS[method] == "dynamic" and not dynamic:
        raise PlanError(f"{path}: scale_method {method} needs dynamic_quantization")
    stats = checked_path(f"{path}: dump_stats_path", keys.get("dump_stats_path", "./hqt_output/measure"))
    return QuantConfig(
        path=path,
        mode=keys.choice("mode", "quantize", ["quantize", "measure", "none"]),
        method=method,
        dynamic=dynamic,
        backoff=keys.backoff(),
        dtype=_DTYPES.get(keys.choice("hp_dtype", "", ["", *_DTYPES])),
        stats=Path(f"{stats}_attnrewrite.json").expanduser(),
        fp8_max=_CHIPS.get(keys.choice("device_for_scales", "", ["", *_CHIPS])),
        allowed=keys.module_list("allowlist"),
        blocked=keys.module_list("blocklist"),
        other_keys=keys.unread(),
    )

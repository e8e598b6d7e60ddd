"""The keys of a QUANT_CONFIG file, checked. Each one that would change the result is read here or refused."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from attnrewrite.errors import PlanError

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


@dataclass
class Keys:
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

    def text(self, key: str, default: str) -> str:
        value = self.get(key, default)
        if not isinstance(value, str) or "\0" in value:
            raise PlanError(f"{self.path}: {key} is {value!r}; give a path")
        return value

    def module_list(self, key: str) -> tuple[tuple[str, ...], tuple[re.Pattern[str], ...]]:
        """Its types and its names. Where both spellings of the key give one of those, the later wins."""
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
        return tuple(types), tuple(self._pattern(key, name) for name in names)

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

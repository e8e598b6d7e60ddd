"""The plan: what to do to a model's attention. docs/plans.md explains each key."""

import difflib
import os
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from attnrewrite.errors import PlanError
from attnrewrite.files import FileKind, PathLike, read_json, read_text, write_json
from attnrewrite.limits import MOST_RANKS, MOST_SETTINGS_BYTES, MOST_TOKENS, check_count

FORMAT_VERSION = 1
BACKENDS = ("auto", "torch", "triton", "hpu")
PRESETS: dict[str, dict[str, Any]] = {
    "exact": {},
    "streaming": {"window": {"size": 1020, "sinks": 4}},
    "fp8": {"fp8": {"kv": True}},
    "streaming-fp8": {"window": {"size": 1020, "sinks": 4}, "fp8": {"kv": True}},
}

Span = int | str
Sizes = int | str | tuple[Span | tuple[Span, ...], ...]


def _choice(key: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise PlanError(f"{key} is {value!r}; choose one of {', '.join(allowed)}")
    return value.lower()


def _tokens(key: str, value: Any, least: int = 1, alternative: str = "") -> int:
    return check_count(key, value, MOST_TOKENS, least, PlanError, alternative)


def _flag(key: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise PlanError(f"{key} is {value!r}; use true or false")


def _path(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise PlanError(f"{key} is {value!r}; give a path")
    return str(value)


def _sizes(key: str, value: Any, depth: int = 0) -> Any:
    if isinstance(value, list | tuple) and value and depth < 2:
        return tuple(_sizes(f"{key}[{index}]", item, depth + 1) for index, item in enumerate(value))
    if isinstance(value, str) and value.lower() == "full":
        return "full"
    return _tokens(key, value, alternative=', or "full"')


def _set(section: Any, name: str, value: Any) -> None:
    object.__setattr__(section, name, value)


@dataclass(frozen=True)
class Gqa:
    mode: str = "grouped"

    def __post_init__(self) -> None:
        _set(self, "mode", _choice("gqa.mode", self.mode, ("grouped", "expand")))


@dataclass(frozen=True)
class Window:
    size: Sizes | None = None
    sinks: int | None = None
    positions: str | None = None
    file: str | None = None
    length: int | None = None
    sparsity: float | None = None

    def __post_init__(self) -> None:
        if (self.size is None) == (self.file is None):
            raise PlanError("[window] needs either size or file, and not both")
        if self.size is not None:
            _set(self, "size", _sizes("window.size", self.size))
            if self.length is not None or self.sparsity is not None:
                raise PlanError("window.length and window.sparsity describe a window.file; remove them or give a file")
        else:
            _set(self, "file", _path("window.file", self.file))
        if self.sinks is not None:
            _set(self, "sinks", _tokens("window.sinks", self.sinks, least=0))
        if self.positions is not None:
            _set(self, "positions", _choice("window.positions", self.positions, ("cache", "absolute")))
        if self.length is not None:
            _set(self, "length", _tokens("window.length", self.length))
        if self.sparsity is not None and (type(self.sparsity) not in (int, float) or not 0 <= self.sparsity <= 1):
            raise PlanError(f"window.sparsity is {self.sparsity!r}; use the share of streaming heads, from 0 to 1")


@dataclass(frozen=True)
class Buckets:
    size: int | None = None
    lengths: tuple[int, ...] | None = None
    max_length: int | None = None
    chunk: int | None = None

    def __post_init__(self) -> None:
        for name in ("size", "max_length", "chunk"):
            if getattr(self, name) is not None:
                _set(self, name, _tokens(f"buckets.{name}", getattr(self, name)))
        if self.lengths is None:
            return
        if self.size is not None:
            raise PlanError("[buckets] takes size or lengths, not both")
        if not isinstance(self.lengths, list | tuple) or not self.lengths:
            raise PlanError(f"buckets.lengths is {self.lengths!r}; use a list such as [256, 1024]")
        lengths = {_tokens("an entry of buckets.lengths", length) for length in self.lengths}
        _set(self, "lengths", tuple(sorted(lengths)))

    @property
    def most_slots(self) -> int | None:
        return self.max_length or (self.lengths[-1] if self.lengths else None)

    def round_up(self, length: int) -> int:
        """The bucket that holds `length` tokens."""
        if self.lengths:
            bucket = next((bucket for bucket in self.lengths if bucket >= length), self.max_length or length)
        elif self.size:
            bucket = -(-length // self.size) * self.size
        else:
            bucket = max(64, 1 << (length - 1).bit_length())
        return min(bucket, self.most_slots or bucket)


@dataclass(frozen=True)
class Fp8:
    """Keys left unset come from `quant_config`, or else mean an FP8 cache with dynamic scales."""

    kv: bool | None = None
    attention: bool | None = None
    scales: str | None = None
    quant_config: str | None = None

    def __post_init__(self) -> None:
        for name in ("kv", "attention"):
            if getattr(self, name) is not None:
                _flag(f"fp8.{name}", getattr(self, name))
        for name in ("scales", "quant_config"):
            if getattr(self, name) is not None:
                _set(self, name, _path(f"fp8.{name}", getattr(self, name)))
        if self.scales and self.scales.lower() == "dynamic":
            _set(self, "scales", "dynamic")


@dataclass(frozen=True)
class Parallel:
    tensor: int = 1

    def __post_init__(self) -> None:
        _set(self, "tensor", check_count("parallel.tensor", self.tensor, MOST_RANKS, error=PlanError))


_SECTIONS: dict[str, Any] = {"gqa": Gqa, "window": Window, "buckets": Buckets, "fp8": Fp8, "parallel": Parallel}


@dataclass(frozen=True)
class Plan:
    """Sections may be given as dicts: `Plan(window={"size": 1020, "sinks": 4})`."""

    backend: str = "auto"
    fuse: bool = False
    gqa: Gqa = Gqa()
    window: Window | None = None
    buckets: Buckets = Buckets()
    fp8: Fp8 | None = None
    parallel: Parallel = Parallel()

    def __post_init__(self) -> None:
        _set(self, "backend", _choice("backend", self.backend, BACKENDS))
        _flag("fuse", self.fuse)
        for name, kind in _SECTIONS.items():
            section = getattr(self, name)
            if section is None or (name == "window" and section == {}):
                _set(self, name, getattr(Plan, name))
            elif isinstance(section, Mapping):
                _set(self, name, kind(**_known_keys(section, kind, f"{name}.")))
            elif not isinstance(section, kind):
                raise PlanError(f"{name} is {section!r}; it must be a section with keys such as {fields(kind)[0].name}")

    @classmethod
    def load(cls, source: "PlanLike") -> "Plan":
        """From a Plan, a dict, a preset's name, the path of a TOML or JSON file, or None for the empty plan."""
        if source is None or isinstance(source, Plan):
            return source or cls()
        if isinstance(source, Mapping):
            keys = dict(source)
            if (version := keys.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise PlanError(f"the plan has format version {version!r}, and this release reads {FORMAT_VERSION}")
            return cls(**_known_keys(keys, cls, ""))
        if not isinstance(source, str | os.PathLike):
            raise PlanError(f"a plan is a dict, a file's path or a preset's name, not {type(source).__name__}")
        if isinstance(source, str) and source.lower() in PRESETS:
            return cls.load(PRESETS[source.lower()])
        return _read(Path(source))

    def to_dict(self) -> dict[str, Any]:
        """The keys that differ from their defaults."""
        return dict(_plain(self))

    def save(self, path: PathLike) -> None:
        """Write the plan as JSON."""
        write_json(path, {"version": FORMAT_VERSION, **self.to_dict()})


PlanLike = Plan | Mapping[str, Any] | str | os.PathLike[str] | None
PLAN_FILE = FileKind("a plan in JSON", lambda path: bool(Plan.load(read_json(path, "the plan"))))


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if getattr(value, f.name) != f.default}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _known_keys(given: Mapping[str, Any], kind: Any, prefix: str) -> Mapping[str, Any]:
    known = [f.name for f in fields(kind)]
    for key in given:
        if key in ("alphas", "betas"):
            raise PlanError("this is a MoA plan. Name it in a plan of ours, as window.file with window.length.")
        if key not in known:
            close = difflib.get_close_matches(str(key).lower(), known, n=1)
            advice = f"Did you mean {prefix}{close[0]}?" if close else f"The keys are {', '.join(known)}."
            raise PlanError(f"the plan has no key {prefix}{key}. {advice}")
    return given


def _read(path: Path) -> Plan:
    if path.suffix.lower() == ".json":
        keys = read_json(path, "the plan", PlanError)
    elif path.suffix.lower() == ".toml":
        text = read_text(path, "the plan", PlanError, MOST_SETTINGS_BYTES)
        try:
            keys = tomllib.loads(text)
        except (ValueError, RecursionError) as error:  # An integer of thousands of digits is a plain ValueError.
            raise PlanError(f"the plan {path} is not valid TOML: {error}") from None
    else:
        raise PlanError(f"the plan {str(path)!r} is not a .toml or .json file, nor a preset ({', '.join(PRESETS)})")
    plan = Plan.load(keys)

    def beside(name: str | None) -> str | None:
        """Paths in a plan file start from its folder, unless they exist only from the working directory."""
        if name in (None, "dynamic"):
            return name
        named = Path(str(name)).expanduser()
        return name if named.exists() and not (path.parent / named).exists() else str(path.parent / named)

    window = plan.window and replace(plan.window, file=beside(plan.window.file))
    fp8 = plan.fp8 and replace(plan.fp8, scales=beside(plan.fp8.scales), quant_config=beside(plan.fp8.quant_config))
    return replace(plan, window=window, fp8=fp8)

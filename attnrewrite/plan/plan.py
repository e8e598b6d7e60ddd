"""The plan: what to do to a model's attention. docs/plans.md explains each key."""

import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from attnrewrite.errors import InputError, PlanError
from attnrewrite.passes.base import SECTIONS, Section
from attnrewrite.passes.buckets import Buckets
from attnrewrite.passes.fp8 import Fp8
from attnrewrite.passes.gqa import Gqa
from attnrewrite.passes.kv import Kv
from attnrewrite.passes.latent import Latent
from attnrewrite.passes.parallel import Parallel
from attnrewrite.passes.weights import Weights
from attnrewrite.passes.window import Window
from attnrewrite.plan import keys
from attnrewrite.plan.presets import PRESETS
from attnrewrite.support.files import FileKind, PathLike, read_json, read_text, replacing, write_json
from attnrewrite.support.limits import MOST_SETTINGS_BYTES

FORMAT_VERSION = 1
BACKENDS = ("auto", "torch", "triton", "hpu")


@dataclass(frozen=True)
class Plan:
    """Sections may be given as dicts: `Plan(window={"size": 1020, "sinks": 4})`."""

    backend: str = "auto"
    fuse: bool | str = "auto"
    gqa: Gqa = Gqa()
    window: Window | None = None
    buckets: Buckets = Buckets()
    fp8: Fp8 | None = None
    parallel: Parallel = Parallel()
    latent: Latent = Latent()
    kv: Kv | None = None
    weights: Weights = Weights()

    def __post_init__(self) -> None:
        object.__setattr__(self, "backend", keys.choice("backend", self.backend, BACKENDS))
        if str(self.fuse).lower() == "auto":
            object.__setattr__(self, "fuse", "auto")
        elif not isinstance(self.fuse, bool):
            raise PlanError(f'fuse is {self.fuse!r}; use true or false, or "auto"')
        for name, kind in SECTIONS.items():
            object.__setattr__(self, name, _section(name, kind, getattr(self, name)))
        for section in sections_of(self):
            if other := next((name for name in section.excludes if getattr(self, name)), None):
                raise PlanError(f"a plan cannot have both [{section.section}] and [{other}]. Remove one.")

    @classmethod
    def load(cls, source: "PlanLike") -> "Plan":
        """From a Plan, a dict, a preset's name, the path of a TOML or JSON file, or None for the empty plan."""
        if source is None or isinstance(source, Plan):
            return source or cls()
        if isinstance(source, Mapping):
            given = dict(source)
            if (version := given.pop("version", FORMAT_VERSION)) != FORMAT_VERSION:
                raise PlanError(f"the plan has format version {version!r}, and this release reads {FORMAT_VERSION}")
            return cls(**keys.known(given, cls, ""))
        if not isinstance(source, str | os.PathLike):
            raise PlanError(f"a plan is a dict, a file's path or a preset's name, not {type(source).__name__}")
        if isinstance(source, str) and source.lower() in PRESETS:
            return cls.load(PRESETS[source.lower()])
        return _read(Path(source))

    def to_dict(self) -> dict[str, Any]:
        """The keys that differ from their defaults."""
        return dict(_plain(self))

    def save(self, path: PathLike) -> None:
        """Write the plan as TOML if the name ends in .toml, and otherwise as JSON. It goes on naming the same files."""
        target = Path(path).expanduser()
        # Through a link, the plan could be opened from either of two folders.
        plan = anchored(self, None if target.is_symlink() else target.parent)
        if target.suffix.lower() != ".toml":
            return write_json(path, {"version": FORMAT_VERSION, **plan.to_dict()}, PLAN_FILE)
        with replacing(path, PLAN_FILE) as scratch:
            scratch.write_text(as_toml(plan), encoding="utf-8")


PlanLike = Plan | Mapping[str, Any] | str | os.PathLike[str] | None


def _is_a_plan(path: Path) -> bool:
    content = _content(path) if path.suffix.lower() == ".toml" else read_json(path, "the plan")
    return bool(Plan.load(content))


PLAN_FILE = FileKind("a plan", _is_a_plan)


def anchored(plan: Plan, folder: Path | None) -> Plan:
    """The plan with its relative paths starting from `folder` in place of the working one, or else made absolute."""

    def moved(path: Path) -> Path:
        whole = path.parent.resolve() / path.name
        return (
            whole
            if folder is None or folder.resolve().drive != whole.drive
            else Path(os.path.relpath(whole, folder.resolve()))
        )

    return _with_paths(plan, moved)


def as_toml(plan: Plan) -> str:
    import tomli_w

    return tomli_w.dumps({"version": FORMAT_VERSION, **plan.to_dict()})


def check_plan_name(path: Path) -> None:
    if path.suffix.lower() not in (".toml", ".json"):
        raise InputError(f"cannot write a plan to {path}; end the name in .toml or .json")


def sections_of(plan: Plan) -> list[Section]:
    return [section for name in SECTIONS if (section := getattr(plan, name)) is not None]


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if getattr(value, f.name) != f.default}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _section(name: str, kind: Any, given: Any) -> Any:
    if given is None or (kind is Window and given == {}):
        return getattr(Plan, name)
    if isinstance(given, Mapping):
        return kind(**keys.known(given, kind, f"{name}."))
    if not isinstance(given, kind):
        raise PlanError(f"{name} is {given!r}; it must be a section with keys such as {fields(kind)[0].name}")
    return given


def _content(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".json":
        return read_json(path, "the plan", PlanError)
    if path.suffix.lower() == ".toml":
        text = read_text(path, "the plan", PlanError, MOST_SETTINGS_BYTES)
        try:
            return tomllib.loads(text)
        except (ValueError, RecursionError) as error:  # An integer of thousands of digits is a plain ValueError.
            raise PlanError(f"the plan {path} is not valid TOML: {error}") from None
    raise PlanError(f"the plan {str(path)!r} is not a .toml or .json file, nor a preset ({', '.join(PRESETS)})")


def _read(path: Path) -> Plan:
    folder = path.expanduser().parent

    def beside(named: Path) -> Path:
        if named.exists() and not (folder / named).exists():
            raise PlanError(
                f"the plan {path} names {named}, which is not beside it. A path in a plan starts from the plan's "
                f"folder, so for the file in the working folder, write {os.path.relpath(named, folder)}."
            )
        return folder / named

    return _with_paths(Plan.load(_content(path)), beside)


def _with_paths(plan: Plan, change: Callable[[Path], Path]) -> Plan:
    """Changes each relative path."""

    def changed(name: str | None) -> str | None:
        if name is None or name == "dynamic" or Path(name).expanduser().is_absolute():
            return name
        return change(Path(name)).as_posix()

    sections: list[Any] = sections_of(plan)
    return replace(plan, **{x.section: replace(x, **{k: changed(getattr(x, k)) for k in x.paths}) for x in sections})

"""The plan: what to do to a model's attention. docs/plans.md explains each key."""

import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass, replace
from importlib.metadata import entry_points
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnrewrite.errors import InputError, PlanError
from attnrewrite.passes.base import SECTIONS, Section
from attnrewrite.passes.buckets import Buckets
from attnrewrite.passes.evict import EvictSection
from attnrewrite.passes.fp8 import Fp8
from attnrewrite.passes.gqa import Gqa
from attnrewrite.passes.kv import Kv
from attnrewrite.passes.latent import Latent
from attnrewrite.passes.parallel import Parallel
from attnrewrite.passes.select import SelectSection
from attnrewrite.passes.weights import Weights
from attnrewrite.passes.window import Window
from attnrewrite.plan import keys
from attnrewrite.plan.presets import PRESETS
from attnrewrite.support import disk_cache
from attnrewrite.support.files import (
    FileKind,
    PathLike,
    check_version,
    check_writable,
    read_json,
    read_text,
    replacing,
    write_json,
)
from attnrewrite.support.limits import MOST_SETTINGS_BYTES

FORMAT_VERSION = 1
SAVED_PLAN = "attnrewrite_plan.toml"
"""Beside the weights of a model that was saved under a plan."""

BACKENDS = ("auto", "torch", "triton", "hpu")
ENTRY_POINTS = "attnrewrite.sections"
_ALWAYS: dict[str, Section] = {kind.section: kind() for kind in (Gqa, Buckets, Parallel, Latent, Weights)}
"""A plan that leaves one of these out has its defaults."""


@dataclass(frozen=True, init=False)
class Plan:
    """Sections are given by name, and may be dicts: `Plan(window={"size": 1020, "sinks": 4})`.

    They are read by name too. One that the plan does not have is None.
    """

    backend: str = "auto"
    fuse: bool | str = "auto"
    sections: tuple[Section, ...] = ()

    if TYPE_CHECKING:
        gqa: Gqa = Gqa()
        window: Window | None = None
        buckets: Buckets = Buckets()
        fp8: Fp8 | None = None
        parallel: Parallel = Parallel()
        latent: Latent = Latent()
        kv: Kv | None = None
        weights: Weights = Weights()
        select: SelectSection | None = None
        evict: EvictSection | None = None

    def __init__(
        self, backend: str = "auto", fuse: bool | str = "auto", *, sections: Iterable[Section] = (), **named: Any
    ) -> None:
        if str(fuse).lower() != "auto" and not isinstance(fuse, bool):
            raise PlanError(f'fuse is {fuse!r}; use true or false, or "auto"')
        given = {section.section: section for section in sections} | named
        chosen = _ALWAYS | {name: x for name, value in given.items() if (x := _section(name, value)) is not None}
        for name, section in chosen.items():
            if other := next(filter(chosen.__contains__, section.excludes), None):
                raise PlanError(f"a plan cannot have both [{name}] and [{other}]. Remove one.")
        object.__setattr__(self, "backend", keys.choice("backend", backend, BACKENDS))
        object.__setattr__(self, "fuse", fuse if isinstance(fuse, bool) else "auto")
        object.__setattr__(self, "sections", tuple(sorted(chosen.values(), key=lambda x: (x.phase, x.section))))

    def __getattr__(self, name: str) -> Any:
        if name not in SECTIONS:
            raise AttributeError(f"a plan has no section {name}")
        return next((section for section in self.sections if section.section == name), None)

    @classmethod
    def load(cls, source: "PlanLike") -> "Plan":
        """From a Plan, a dict, a preset's name, the path of a TOML or JSON file, or None for the empty plan."""
        if source is None or isinstance(source, Plan):
            return source or cls()
        if isinstance(source, Mapping):
            given = dict(source)
            check_version("the plan", given.pop("version", 1), FORMAT_VERSION, PlanError)
            settings = {key: given.pop(key) for key in ("backend", "fuse") if key in given}
            return cls(**settings, sections=filter(None, starmap(_section, given.items())))
        if not isinstance(source, str | os.PathLike):
            raise PlanError(f"a plan is a dict, a file's path or a preset's name, not {type(source).__name__}")
        if isinstance(source, str) and source.lower() in PRESETS:
            return cls.load(PRESETS[source.lower()])
        return _read(Path(source))

    def to_dict(self) -> dict[str, Any]:
        """The keys that differ from their defaults."""
        settings = {key: value for key in ("backend", "fuse") if (value := getattr(self, key)) != "auto"}
        return settings | {x.section: _plain(x) for x in self.sections if x != _ALWAYS.get(x.section)}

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
        if folder is None or folder.resolve().drive != whole.drive:
            return whole
        return Path(os.path.relpath(whole, folder.resolve()))

    return _with_paths(plan, moved)


def as_toml(plan: Plan) -> str:
    import tomli_w

    return tomli_w.dumps({"version": FORMAT_VERSION, **plan.to_dict()})


def check_plan_writable(path: Path, unlike: Path | None) -> None:
    if path.suffix.lower() not in (".toml", ".json"):
        raise InputError(f"cannot write a plan to {path}; end the name in .toml or .json")
    check_writable(path, unlike, PLAN_FILE)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        return {f.name: _plain(getattr(value, f.name)) for f in fields(value) if getattr(value, f.name) != f.default}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def _section(name: str, given: Any) -> Section | None:
    kind: Any = _kind_of(name)
    if given is None or (kind is Window and given == {}):
        return None
    if isinstance(given, Mapping):
        for key in given:
            keys.known(key, [f.name for f in fields(kind)], f"{name}.")
        required = [f.name for f in fields(kind) if f.default is f.default_factory is MISSING]
        if needed := [key for key in required if key not in given]:
            raise PlanError(f"{name}.{needed[0]} is missing")
        given = kind(**given)
    if not isinstance(given, Section) or given.section != name:
        example = "".join(f" with keys such as {f.name}" for f in fields(kind)[:1])
        raise PlanError(f"{name} is {given!r}; it must be a section{example}")
    return given


def _kind_of(name: str) -> type[Section]:
    """Another package's code runs only once a plan names its section."""
    installed = {} if name in SECTIONS else {point.name: point for point in entry_points(group=ENTRY_POINTS)}
    if name in installed:
        disk_cache.knows_all_code = False
        try:
            installed.pop(name).load()
        except Exception as error:  # Its code can raise anything.
            raise PlanError(f"the package with the section [{name}] does not load: {error!r}") from error
    keys.known(name, ["backend", "fuse", *SECTIONS, *installed], "")
    if name not in SECTIONS or not is_dataclass(SECTIONS[name]):
        raise PlanError(f"[{name}] is no section. A section is a subclass of Section under @dataclass(frozen=True).")
    return SECTIONS[name]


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

    sections: tuple[Any, ...] = plan.sections
    return replace(plan, sections=tuple(replace(x, **{k: changed(getattr(x, k)) for k in x.paths}) for x in sections))

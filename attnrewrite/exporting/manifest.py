"""manifest.json: all that a program needs in order to run an export."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from attnrewrite.errors import InputError
from attnrewrite.passes import Pass
from attnrewrite.support.files import check_version, read_json, write_json

FORMAT_VERSION = 2
"""It adds `states`. An export that has none is written as version 1, so that earlier programs run it."""
MANIFEST = "manifest.json"
_KIND = "attnrewrite-export"
_PASSES, _PASSES_VERSION = "passes.json", 1
"""The names of the user's passes. A file of its own, since the first release refuses a manifest with unknown keys."""


@dataclass(frozen=True)
class Port:
    """An input or an output. A string in `shape` names an axis whose size the caller chooses."""

    name: str
    shape: list[int | str]
    dtype: str


@dataclass(frozen=True)
class StateEntry:
    """An input that takes what an output gave in the call before."""

    input: str
    output: str


@dataclass(frozen=True)
class CacheEntry(StateEntry):
    capacity: int
    """Its slots are the smaller of this and the bucket."""


@dataclass(frozen=True)
class Interface:
    inputs: list[Port]
    outputs: list[Port]
    cache: list[CacheEntry]
    buckets: list[int]
    max_length: int | None
    """The most tokens in a row, or None for a stream without an end."""
    states: list[StateEntry] = field(default_factory=list)

    def slots(self, entry: CacheEntry, length: int) -> int:
        """The slots that a cache tensor needs for a call after which the longest row has `length` tokens."""
        return min(next((bucket for bucket in self.buckets if bucket >= length), entry.capacity), entry.capacity)


@dataclass(frozen=True)
class Manifest:
    format: str
    opset: int | None
    model: str
    plan: dict[str, Any]
    eos_token_ids: list[int]
    interface: Interface
    files: dict[str, str]
    """The SHA-256 of every other file that the export put in its folder."""
    stop_strings: list[str] = field(default_factory=list)

    def save(self, folder: Path) -> None:
        content = {"kind": _KIND, "version": FORMAT_VERSION if self.interface.states else 1, **asdict(self)}
        content |= content.pop("interface")
        for key in ("stop_strings", "states"):
            if not content[key]:
                del content[key]  # Readers from before these keys refuse one that they do not know.
        (folder / MANIFEST).write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        content = read_json(path, "the export's manifest")
        if content.pop("kind", None) != _KIND:
            raise InputError(f"{path} was not written by attnrewrite export. Name another folder.")
        advice = "Use the release that wrote it, or export to another folder."
        check_version(path, content.pop("version", None), FORMAT_VERSION, advice=advice)
        try:
            inputs, outputs = ([Port(**port) for port in content.pop(key)] for key in ("inputs", "outputs"))
            cache = [CacheEntry(**entry) for entry in content.pop("cache")]
            states = [StateEntry(**entry) for entry in content.pop("states", ())]
            interface = Interface(inputs, outputs, cache, content.pop("buckets"), content.pop("max_length"), states)
            manifest = cls(interface=interface, **content)
            if not (isinstance(manifest.files, dict) and isinstance(manifest.plan, dict)):
                raise TypeError("files and plan must be objects")
        except (KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged ({error!r}). Export again, to another folder.") from None
        return manifest


def record_passes(passes: Sequence[Pass], folder: Path) -> None:
    if passes:
        write_json(folder / _PASSES, {"version": _PASSES_VERSION, "passes": [current.name for current in passes]})


def require_recorded_passes(given: Sequence[Pass], manifest: Manifest, folder: Path) -> None:
    """Without them the check would blame the export. Whether they compute the same is left to the logits."""
    if _PASSES not in manifest.files:
        return
    content = read_json(folder / _PASSES, "the list of the export's passes")
    check_version(folder / _PASSES, content.get("version"), _PASSES_VERSION)
    names = content.get("passes")
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError(f"{folder / _PASSES} is damaged. Export again, to another folder.")
    if missing := Counter(names) - Counter(current.name for current in given):
        raise InputError(
            f"the export was made with passes that were not given: {', '.join(missing.elements())}. "
            "Give the same ones with --passes FILE (in Python, passes=[...])."
        )

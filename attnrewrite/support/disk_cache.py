"""Keeps what is slow to make on disk, so that a later start finds it. An entry that is not whole is no entry."""

import hashlib
import json
import os
import platform
import re
import sys
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from attnrewrite.errors import InputError
from attnrewrite.support.files import replacing
from attnrewrite.support.limits import check_bytes

FOLDER_VARIABLE, SIZE_VARIABLE = "ATTNREWRITE_DISK_CACHE", "ATTNREWRITE_DISK_CACHE_BYTES"
_USUAL_SIZE = "1GiB"
_NAME = re.compile(r"[0-9a-f]{64}\.[a-z]+")
_CHECKSUM_BYTES = 32

knows_all_code = False
"""Whether only our code and the installed libraries' can have run in this process. The command line sets it."""


class Entry:
    """The place of one result. `key` is JSON of all that it depends on, besides our code and the libraries."""

    def __init__(self, kind: str, *key: Any) -> None:
        folder = _folder()
        self.path = folder and folder / f"{digest(_software(), *key)}.{kind}"
        """None if nothing is kept."""

    def read(self) -> bytes | None:
        with suppress(OSError):
            held = self.path.read_bytes() if self.path else b""
            content, checksum = held[:-_CHECKSUM_BYTES], held[-_CHECKSUM_BYTES:]
            if checksum == self._checksum(content):
                self.mark_used()
                return content
        return None

    def write(self, content: bytes) -> None:
        """The checksum goes last, where a shared library can bear it. A full disk only makes the next start slow."""
        if self.path:
            with suppress(InputError), replacing(self.path) as scratch:
                scratch.write_bytes(content + self._checksum(content))
            make_room()

    def mark_used(self) -> None:
        if self.path:
            with suppress(OSError):
                os.utime(self.path)

    def _checksum(self, content: bytes) -> bytes:
        return hashlib.sha256((self.path.name if self.path else "").encode() + content).digest()


def make_room() -> None:
    """Removes the entries that were used longest ago, until the rest fit."""
    folder, found = _folder(), []
    for path in folder.iterdir() if folder else ():
        with suppress(OSError):  # Another process may be doing the same.
            found += [(path.stat().st_mtime, path.stat().st_size, path)] if _NAME.fullmatch(path.name) else []
    room = _most_bytes()
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


@cache
def this_processor() -> str:
    """What decides which machine code runs here, and how fast."""
    import torch

    try:
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    except OSError:
        lines = []
    named = [line for line in lines if line.startswith(("model name", "flags", "Features", "CPU part"))]
    return digest(named or platform.node(), platform.machine(), torch.backends.cpu.get_cpu_capability())


def _most_bytes() -> int:
    return check_bytes(SIZE_VARIABLE, os.environ.get(SIZE_VARIABLE) or _USUAL_SIZE)


def _folder() -> Path | None:
    """Entries hold code that will run, so a folder in which someone else may write is not used."""
    named = os.environ.get(FOLDER_VARIABLE, "")
    if named.lower() == "off":
        return None
    try:
        folder = Path(named or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "attnrewrite")).expanduser()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        state = folder.stat()
    except (OSError, RuntimeError):
        return None
    is_private = not hasattr(os, "getuid") or (state.st_uid == os.getuid() and not state.st_mode & 0o002)
    return folder.absolute() if is_private else None


def _own_folders() -> list[Path]:
    """In a checkout, the passes and the backends lie beside the package."""
    package = Path(__file__).parents[1]
    beside = (package.parent / name for name in ("passes", "backends") if not (package / name).is_dir())
    return [package, *beside]


@cache
def _software() -> str:
    """Our source stands for our version, since a checkout changes under one."""
    import torch

    paths = (x for folder in _own_folders() for x in folder.rglob("*") if x.suffix in (".py", ".cpp", ".jinja"))
    source = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()
    return digest(source, sys.version, torch.__version__, torch.version.git_version, version("transformers"))

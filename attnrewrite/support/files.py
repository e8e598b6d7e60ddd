"""Reading users' files, and writing ours so that a failure leaves the old one whole."""

import io
import json
import os
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnrewrite.errors import Error, InputError
from attnrewrite.support.limits import MOST_SETTINGS_BYTES, MOST_TEXT_BYTES

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class FileKind:
    """What we write to a file. Only an earlier file of the same kind may be replaced."""

    name: str
    recognises: Callable[[Path], bool]
    """May also raise an error of ours to say no."""


def read_bytes(path: PathLike, what: str, error: type[Error], most_bytes: int) -> bytearray:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = bytearray()
            while len(content) <= most_bytes and (block := file.read(2**20)):  # A pipe may never end.
                content += block
    except OSError as cause:
        raise error(f"cannot read {what} {path}: {cause.strerror}") from None
    if len(content) > most_bytes:
        raise error(f"{what} {path} is larger than the limit of {most_bytes // 2**20:,} MiB. Is it the right file?")
    return content


def read_text(path: PathLike, what: str, error: type[Error] = InputError, most_bytes: int = MOST_TEXT_BYTES) -> str:
    """Text in UTF-8, UTF-16 or UTF-32, with any line ends."""
    content = read_bytes(path, what, error, most_bytes)
    try:
        return io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError:
        raise error(f"{what} {path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def read_json(path: PathLike, what: str, error: type[Error] = InputError) -> dict[str, Any]:
    return parse_object(read_text(path, what, error, MOST_SETTINGS_BYTES), f"{what} {path}", error)


def parse_object(text: str, where: str, error: type[Error] = InputError) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found = {}
        for key, value in pairs:
            if key in found:
                raise error(f"{where} gives {key!r} twice. Keep one.")
            found[key] = value
        return found

    try:
        content = json.loads(text, object_pairs_hook=without_repeats)
    except Error:
        raise
    except (ValueError, RecursionError) as cause:  # An integer of thousands of digits is a plain ValueError.
        # Within a single line, the parser's "line 1" would only mislead.
        raise error(f"{where} is damaged or is not JSON: {str(cause).replace('line 1 column', 'column')}") from None
    if not isinstance(content, dict):
        raise error(f"{where} must hold a JSON object")
    return content


def check_version(name: PathLike, found: Any, newest: int, error: type[Error] = InputError, advice: str = "") -> None:
    """Every earlier version of a format stays readable."""
    if found not in range(1, newest + 1):
        known = f"1 to {newest}" if newest > 1 else 1
        raise error(f"{name} has format version {found!r}, and this release reads {known}. {advice}".rstrip())


def check_writable(path: PathLike, unlike: Path | None = None, kind: FileKind | None = None) -> None:
    """For commands that work for minutes before they write."""
    target = _followed(path)
    try:
        is_special = (target.exists() or target.is_symlink()) and not target.is_file()
        if is_special or not os.access(target.parent, os.W_OK) or not target.parent.is_dir():
            raise InputError(f"cannot write {path}: name a file in a folder that exists and is writable")
        if unlike and target.exists() and target.samefile(unlike.expanduser()):
            raise InputError(f"cannot write {path}: it is also the input")
        if kind and target.exists() and target.stat().st_size and not _is_of_kind(target, kind):
            raise InputError(f"cannot write {path}: it exists and is not {kind.name}. Name another file, or delete it.")
    except OSError as cause:
        raise InputError(f"cannot write {path}: {cause.strerror}") from None


def _followed(path: PathLike) -> Path:
    """A link stays, and the file that it names is written."""
    return Path(os.path.realpath(Path(path).expanduser()))


def _is_of_kind(path: Path, kind: FileKind) -> bool:
    try:
        return kind.recognises(path)
    except Error:
        return False


@contextmanager
def replacing(path: PathLike, kind: FileKind | None = None) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once the block has succeeded."""
    check_writable(path, kind=kind)
    target = _followed(path)
    scratch = target.with_name(f".attnrewrite-{uuid.uuid4().hex}")
    try:
        scratch.touch()
        mode = (target if target.exists() else scratch).stat().st_mode
        scratch.chmod(mode | stat.S_IRUSR | stat.S_IWUSR)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.chmod(mode)  # safetensors puts a private file in its place, whatever the umask.
        scratch.replace(target)
    except OSError as cause:
        raise InputError(f"cannot write {path}: {cause.strerror}") from None
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: PathLike, content: dict[str, Any], kind: FileKind | None = None) -> None:
    with replacing(path, kind) as scratch:
        scratch.write_text(json.dumps(content, allow_nan=False) + "\n", encoding="utf-8")

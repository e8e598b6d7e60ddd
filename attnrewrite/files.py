"""Reading users' files, and writing ours so that a failure leaves the old one whole."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from attnrewrite.errors import Error, InputError

PathLike = str | os.PathLike[str]


def read_text(path: PathLike, what: str, error: type[Error] = InputError) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as cause:
        raise error(f"cannot read {what} {path}: {cause.strerror}") from None
    except UnicodeDecodeError:
        raise error(f"{what} {path} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: PathLike, what: str, error: type[Error] = InputError) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(pairs)) < len(pairs):
            keys = [key for key, _ in pairs]
            raise error(f"{what} {path} gives {max(keys, key=keys.count)!r} twice. Keep one.")
        return found

    try:
        content = json.loads(read_text(path, what, error), object_pairs_hook=without_repeats)
    except (json.JSONDecodeError, RecursionError) as cause:
        raise error(f"{what} {path} is damaged or is not JSON: {cause}") from None
    if not isinstance(content, dict):
        raise error(f"{what} {path} must hold a JSON object")
    return content


def check_writable(path: PathLike, unlike: Path | None = None) -> None:
    """For commands that work for minutes before they write."""
    target = Path(path).expanduser()
    if target.is_dir() or not os.access(target.parent, os.W_OK) or not target.parent.is_dir():
        raise InputError(f"cannot write {path}: name a file in a folder that exists and is writable")
    if unlike and target.exists() and target.samefile(unlike):
        raise InputError(f"cannot write {path}: it is also the input")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """A scratch file that takes the place of `path` once the block has succeeded."""
    check_writable(path)
    target = Path(path).expanduser()
    scratch = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    except OSError as cause:
        raise InputError(f"cannot write {path}: {cause.strerror}") from None
    finally:
        scratch.unlink(missing_ok=True)


def write_json(path: PathLike, content: dict[str, Any]) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content, allow_nan=False) + "\n", encoding="utf-8")

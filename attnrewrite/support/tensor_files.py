"""safetensors files whose header has a format, a version and a checksum."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from attnrewrite.errors import InputError
from attnrewrite.support.files import FileKind, PathLike, check_version, replacing

Header = dict[str, str]


class TensorFormat(NamedTuple):
    what: str
    version: int
    checked: tuple[str, ...]
    """The keys of the header that the checksum covers, beside the tensors."""
    writer: str

    @property
    def name(self) -> str:
        return f"attnrewrite-{self.what}"

    def write(self, path: PathLike, header: Header, tensors: dict[str, Tensor], kind: FileKind | None = None) -> None:
        own = {"format": self.name, "version": str(self.version), "checksum": self.checksum(header, tensors)}
        with replacing(path, kind) as scratch:
            try:
                save_file(tensors, scratch, header | own)
            except SafetensorError as error:
                raise InputError(f"cannot write {path}: {error}") from None

    def read(self, path: PathLike) -> tuple[Header, dict[str, Tensor]]:
        with self.opened(path) as (header, file):
            if header.get("format") != self.name:
                raise InputError(f"{path} is not a saved {self.what}. Write one with {self.writer}.")
            version = header.get("version", "")
            check_version(path, int(version) if version.isdecimal() and len(version) < 9 else version, self.version)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header.get("checksum") != self.checksum(header, tensors):
            raise InputError(f"the {self.what} {path} is damaged: its contents do not match its checksum")
        return header, tensors

    def checksum(self, header: Header, tensors: dict[str, Tensor]) -> str:
        digest = hashlib.sha256("".join(header.get(key, "") for key in self.checked).encode())
        for name in sorted(tensors):
            digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @contextmanager
    def opened(self, path: PathLike) -> Iterator[tuple[Header, Any]]:
        where = f"the {self.what} {path}"
        try:
            with safe_open(Path(path).expanduser(), "pt") as file:
                yield file.metadata() or {}, file
        except OSError as error:
            raise InputError(f"cannot read {where}: {error}") from None
        except SafetensorError as error:
            raise InputError(f"{where} is cut off, damaged or not a safetensors file ({error})") from None

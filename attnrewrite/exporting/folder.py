"""Puts an export into its folder whole or not at all, and never over a file of the user's."""

import filecmp
import hashlib
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from attnrewrite.errors import InputError
from attnrewrite.exporting.manifest import MANIFEST, Manifest


class Destination:
    """Only an earlier export in the same format is replaced, and only those files of it that nobody has changed."""

    def __init__(self, folder: Path, format: str) -> None:
        self.folder, self.format = folder, format

    @contextmanager
    def staging(self) -> Iterator[Path]:
        """A scratch folder, whose files move into place once the block has succeeded."""
        try:
            # On the same file system, so that a move is a rename.
            nearest = next(path for path in (self.folder, *self.folder.absolute().parents) if path.exists())
            if not nearest.is_dir():
                raise InputError(f"{nearest} is a file. Name a folder for the export.")
            with tempfile.TemporaryDirectory(prefix=".attnrewrite-", dir=nearest) as scratch:
                new, old = Path(scratch, "new"), Path(scratch, "old")
                new.mkdir()
                yield new
                self._swap(new, old)
        except OSError as cause:
            raise InputError(f"cannot write the export to {self.folder}: {cause.strerror or cause}") from None

    def replaceable(self, staged: Path, coming: Iterable[str] = ()) -> list[str]:
        """The earlier export's files. Raises if any other file is in the way of those staged and those to come."""
        earlier = self._earlier()
        for name in (*_files(staged), *coming):
            theirs, ours = self.folder / name, staged / name
            if name in earlier or not (theirs.exists() or theirs.is_symlink()):
                continue
            if not (ours.exists() and filecmp.cmp(ours, theirs, shallow=False)):
                raise InputError(
                    f"{theirs} would be overwritten, and it is not as an export left it. "
                    "Move it away, or name another folder."
                )
        return earlier

    def digests(self, staged: Path) -> dict[str, str]:
        return {name: _digest(staged / name) for name in self._arriving(staged, self._earlier())}

    def _arriving(self, staged: Path, earlier: list[str]) -> list[str]:
        """A file that the user already has, such as a tokenizer beside its model, stays theirs."""
        return [name for name in _files(staged) if name in earlier or not (self.folder / name).exists()]

    def _earlier(self) -> list[str]:
        if not (self.folder / MANIFEST).exists():
            return []
        manifest = Manifest.load(self.folder)
        if manifest.format != self.format:
            raise InputError(f"{self.folder} holds an export in the {manifest.format} format. Name another folder.")
        # Names come from the folder, so that a manifest cannot point outside it.
        listed = (name for name in _files(self.folder) if name in manifest.files)
        return [MANIFEST, *(name for name in listed if _digest(self.folder / name) == manifest.files[name])]

    def _swap(self, new: Path, old: Path) -> None:
        earlier = self.replaceable(new)
        # The manifest leaves first and arrives last, so that it never describes a mixture.
        arriving = sorted(self._arriving(new, earlier), key=MANIFEST.__eq__)
        moves = [(self.folder / name, old / name) for name in earlier]
        moves += [(new / name, self.folder / name) for name in arriving]
        with ExitStack() as undo:
            for source, target in moves:
                for parent in reversed([parent for parent in target.parents if not parent.exists()]):
                    parent.mkdir()
                    undo.callback(parent.rmdir)
                source.rename(target)
                undo.callback(target.rename, source)
            undo.pop_all()


def _files(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

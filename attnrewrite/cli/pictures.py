"""The kinds of picture that commands write, by the ending of their names."""

from pathlib import Path
from xml.etree import ElementTree

from attnrewrite.support.files import FileKind


def _starts_with(path: Path, signature: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def _is_svg(path: Path) -> bool:
    with path.open("rb") as file:
        try:
            _, root = next(ElementTree.iterparse(file, ["start"]))
        except (ElementTree.ParseError, LookupError, ValueError):  # The last two come from the encoding that it names.
            return False
    return bool(root.tag == "{http://www.w3.org/2000/svg}svg")


PICTURES = {
    ".png": FileKind("a PNG picture", lambda path: _starts_with(path, b"\x89PNG")),
    ".svg": FileKind("an SVG picture", _is_svg),
    ".pdf": FileKind("a PDF file", lambda path: _starts_with(path, b"%PDF-")),
}

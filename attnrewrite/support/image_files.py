"""Decodes images from files and from `data:` URLs, within limits. Nothing here fetches anything."""

import base64
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from attnrewrite.errors import InputError
from attnrewrite.support import limits
from attnrewrite.support.files import FileKind, PathLike, read_bytes

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
"""Pillow knows many more, and starts other programs for some."""
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)


def check_pillow() -> None:
    if not find_spec("PIL"):
        raise InputError("images need Pillow. Install the extra: pip install 'attnrewrite[images]'")


def read_image(path: PathLike) -> Any:
    content = read_bytes(path, "the image", InputError, limits.MOST_IMAGE_FILE_BYTES)
    return _decoded(content, f"the image {path}")


def has_only_text(talk: Sequence[Any]) -> bool:
    return all(_text_of(part) is not None for turn in talk for part in _parts(turn))


def with_decoded_images(talk: Sequence[Any]) -> list[Any]:
    """The messages with each part as {"type": "text", "text": ...} or {"type": "image", "image": a Pillow image}."""
    check_pillow()
    if (count := sum(_text_of(part) is None for turn in talk for part in _parts(turn))) > limits.MOST_IMAGES:
        raise InputError(f"the messages have {count:,} images; use at most {limits.MOST_IMAGES}")
    images: list[Any] = []

    def decoded(part: Any) -> dict[str, Any]:
        if (text := _text_of(part)) is not None:
            return {"type": "text", "text": text}
        images.append(_image_of(part, f"image {len(images) + 1}"))
        if sum(image.width * image.height for image in images) > limits.MOST_PROMPT_PIXELS:
            raise InputError(f"together the images pass the limit of {limits.MOST_PROMPT_PIXELS:,} pixels")
        return {"type": "image", "image": images[-1]}

    return [{**turn, "content": list(map(decoded, parts))} if (parts := _parts(turn)) else turn for turn in talk]


def with_encoded_images(talk: Sequence[Any]) -> list[Any]:
    """The reverse, with each image as a `data:` URL of a PNG."""

    def encoded(part: Any) -> Any:
        if part["type"] != "image":
            return part
        part["image"].save(content := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}

    return [{**turn, "content": list(map(encoded, parts))} if (parts := _parts(turn)) else turn for turn in talk]


def _parts(turn: Any) -> Sequence[Any]:
    content = turn.get("content") if isinstance(turn, Mapping) else None
    return content if isinstance(content, list | tuple) else ()


def _text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, Mapping) else None
    return text if isinstance(text, str) else None


def _image_of(part: Any, name: str) -> Any:
    from PIL import Image

    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _decoded(_content_of(url, name), name)
        case {"type": "image", "image": Image.Image() as image}:
            _check_size(image, name)
            return _on_white(image)
    raise InputError(
        'each part of a message must be {"type": "text", "text": ...}, '
        'or {"type": "image_url", "image_url": {"url": "data:..."}}'
    )


def _content_of(url: str, name: str) -> bytes:
    if not (header := _DATA_URL.match(url)):
        raise InputError(f"{name} is not a URL such as data:image/png;base64,... Nothing is fetched, so send it so.")
    try:
        content = base64.b64decode(url[header.end() :], validate=True)
    except ValueError:
        raise InputError(f"{name} is not valid base64") from None
    if len(content) > limits.MOST_IMAGE_BYTES:
        raise InputError(f"{name} is larger than the limit of {limits.MOST_IMAGE_BYTES // 2**20} MiB")
    return content


def _decoded(content: bytes | bytearray, name: str) -> Any:
    """Upright and in RGB. Its size is checked before its pixels are read."""
    check_pillow()
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        _check_size(image, name)
        return _on_white(ImageOps.exif_transpose(image))
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise InputError(f"{name} passes the limit of {limits.MOST_IMAGE_PIXELS:,} pixels") from None
    except Exception as error:  # Each decoder fails in ways of its own.
        raise InputError(f"{name} is damaged: {error}") from None


def _on_white(image: Any) -> Any:
    """In RGB. Transparent pixels have a colour too, which is often the black of the drawing itself."""
    from PIL import Image

    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _check_size(image: Any, name: str) -> None:
    size = f"{name} is {image.width:,} by {image.height:,}"
    if image.width * image.height > limits.MOST_IMAGE_PIXELS:
        raise InputError(f"{size}, which passes the limit of {limits.MOST_IMAGE_PIXELS:,} pixels")
    # Some processors scale the shorter side to a fixed size, however long the other then becomes.
    if not min(image.size) or max(image.size) > limits.MOST_ASPECT_RATIO * min(image.size):
        raise InputError(f"{size}. One side may be at most {limits.MOST_ASPECT_RATIO} times the other.")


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

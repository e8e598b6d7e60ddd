"""A saved chat is a saved cache whose notes hold the talk, as JSON."""

import json
from collections.abc import Callable
from typing import Any

from attnrewrite.cache.storage import notes_in, save_with_notes
from attnrewrite.chat.cache import ChatCache
from attnrewrite.chat.conversation import Chat
from attnrewrite.errors import InputError
from attnrewrite.support.files import FileKind, PathLike, check_writable, parse_object
from attnrewrite.support.image_files import has_only_text, with_decoded_images, with_encoded_images

FORMAT, FORMAT_VERSION = "attnrewrite-chat", 1
CHAT_FILE = FileKind("a saved chat", lambda path: bool(_content(path)))


def save_chat(chat: Chat, path: PathLike) -> None:
    check_writable(path, kind=CHAT_FILE)
    talk = with_encoded_images(chat.talk)
    _decoded(talk)  # What could not be loaded is not saved.
    content = {"format": FORMAT, "version": FORMAT_VERSION, "talk": talk, "held": chat.memory.settle()}
    save_with_notes(path, chat.cache, json.dumps(content))


def load_chat(chat: Chat, path: PathLike, processor: Callable[[], Any]) -> None:
    """A failure leaves the chat as it was. `processor` gives the model's, if the talk has images."""
    content = _content(path)
    try:
        cache = chat.fast.load_cache(path)
    except InputError as error:
        raise InputError(f"{error}. A chat goes on only under the same model, plan and --system.") from None
    talk, held = content.get("talk"), content.get("held")
    if not (_is_list_of(talk, dict) and _is_list_of(held, int) and cache.batch_size == 1):
        raise InputError(f"the chat {path} is damaged: its talk cannot be read")
    assert talk is not None and held is not None
    chat.restart(_decoded(talk), ChatCache(chat.fast, cache, held), None if has_only_text(talk) else processor())


def _content(path: PathLike) -> dict[str, Any]:
    content = parse_object(notes_in(path) or "{}", f"the chat {path}")
    if content.get("format") != FORMAT:
        raise InputError(f"{path} is not a saved chat. Write one with /save.")
    if content.get("version") != FORMAT_VERSION:
        raise InputError(f"{path} has format version {content.get('version')}, and this release reads {FORMAT_VERSION}")
    return content


def _decoded(talk: list[Any]) -> list[Any]:
    return [turn if has_only_text([turn]) else with_decoded_images([turn])[0] for turn in talk]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)

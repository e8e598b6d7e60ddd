"""A conversation in which the model reads what the chat template gives for the whole talk."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.cache.storage import notes_in, save_with_notes
from attnrewrite.chat.cache import ChatCache
from attnrewrite.chat.replies import Reply, request_options
from attnrewrite.engine.settings import Settings
from attnrewrite.errors import InputError
from attnrewrite.hf.control_tokens import ControlTokens
from attnrewrite.hf.images import encode_talk, with_images
from attnrewrite.hf.text import Message, encode_chat, message, shared_start
from attnrewrite.markup.arranging import arranged
from attnrewrite.markup.inference import infer_markup
from attnrewrite.markup.messages import read_messages
from attnrewrite.markup.reading import reading_after
from attnrewrite.markup.replies import Thought
from attnrewrite.markup.response_templates import with_marks_of
from attnrewrite.model import CompiledModel, parts_of
from attnrewrite.support.files import FileKind, PathLike, check_version, check_writable, parse_object
from attnrewrite.support.image_files import has_only_text, with_decoded_images, with_encoded_images

FORMAT, FORMAT_VERSION = "attnrewrite-chat", 1
CHAT_FILE = FileKind("a saved chat", lambda path: bool(_content(path)))


class Template:
    """A tokenizer's chat template, or the one in `source`, with a system prompt."""

    def __init__(self, tokenizer: Any, source: str | None, system: str | None) -> None:
        if source is None and not getattr(tokenizer, "chat_template", None):
            raise InputError("this model has no chat template. Give one with --chat-template FILE, or use `generate`.")
        self.tokenizer = tokenizer
        self.control = ControlTokens(tokenizer, source)
        self.system = system
        self.markup = infer_markup(tokenizer, source)
        if own := getattr(tokenizer, "response_template", None):
            self.markup = with_marks_of(own, self.markup)
        self.tokens(self.opening("Hello"))  # A broken template fails before the model is loaded.

    def opening(self, user: str) -> list[Message]:
        return [message("system", self.system or "")] * bool(self.system) + [message("user", user)]

    def arranged(self, talk: Sequence[Message]) -> list[Message]:
        """A template with no system role gets the system prompt inside the first turn."""
        return arranged(self.markup, read_messages(list(talk), len(talk)))[0]

    def tokens(self, talk: Sequence[Message]) -> list[int]:
        return encode_chat(self.control, self.arranged(talk))

    def system_tokens(self) -> int:
        """How many tokens open every conversation, whatever the user says first."""
        return shared_start(self.tokens(self.opening("A")), self.tokens(self.opening("z")))


class Chat:
    def __init__(self, fast: CompiledModel, template: Template, max_new_tokens: int, **sampling: Any) -> None:
        """`sampling` holds fields of a Request."""
        self.fast = fast
        self.template = template
        self.sampling = sampling | {"max_tokens": max_new_tokens, "continues_text": False}
        self.restart()

    def restart(self, talk: Sequence[Message] = (), memory: ChatCache | None = None, processor: Any = None) -> None:
        """Forgets everything, or goes on from a talk that was saved."""
        self.memory = memory or ChatCache(self.fast)
        self.cache = self.memory.cache
        self.loaded = list(talk)
        self.latest: tuple[list[Message], Reply] | None = None
        """The talk up to the user's last turn, and the reply to it."""
        self.processor = processor
        """The model's, once the talk has an image."""
        self.image_spans: list[ImageSpan] = []

    @property
    def talk(self) -> list[Message]:
        """Every turn so far."""
        return self.loaded if self.latest is None else [*self.latest[0], self.latest[1].as_message()]

    def reply(self, user: str, images: Sequence[Any] = (), processor: Any = None) -> Iterator[str | Thought]:
        """The reply's text, piece by piece. If it stops early, by an exception too, the talk keeps what was said.

        `images` go before the user's words, and need the model's `processor`.
        """
        template, earlier = self.template, self.talk
        talk = [*earlier, message("user", user)] if earlier else template.opening(user)
        talk[-1] = with_images(talk[-1], images)
        shown, processor = template.arranged(talk), processor if images else self.processor
        if processor:
            tokens, image_spans = self._read(shown, processor, bool(images))
        else:
            tokens, image_spans = encode_chat(template.control, shown), []
        settings = Settings(self.fast, template.tokenizer, shown, template.control.template)
        # A turn's seed follows from its number, so a talk goes on alike after it has been saved and loaded.
        options = request_options(self.fast, self.sampling, len(earlier) // 2)
        reading = reading_after(template.markup, template.tokenizer, tokens)
        reply = Reply(self.fast, settings, tokens, reading=reading, **options)
        self.latest, self.processor, self.image_spans = (talk, reply), processor, image_spans
        cached = self.memory.turn_to(reply.prompt, reply.tokens, image_spans)
        yield from reply.pieces(self.cache, cached, self.memory.placed(image_spans))

    def _read(self, talk: list[Message], processor: Any, has_new_images: bool) -> tuple[list[int], list[ImageSpan]]:
        """The tower runs again only for a new image, or if the template has rewritten what precedes an old one."""
        prompt = encode_talk(processor, self.template.control, talk)
        same = 0 if has_new_images or self.latest is None else shared_start(self.latest[1].prompt, prompt.tokens)
        is_known = bool(self.image_spans) and self.image_spans[-1].stop < same
        return list(prompt.tokens), self.image_spans if is_known else parts_of(self.fast).embed_images(prompt)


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
    check_version(path, content.get("version"), FORMAT_VERSION)
    return content


def _decoded(talk: list[Any]) -> list[Any]:
    return [turn if has_only_text([turn]) else with_decoded_images([turn])[0] for turn in talk]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)

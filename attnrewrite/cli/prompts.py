"""Reads the file of `generate --prompts`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from attnrewrite.engine.requests import Request
from attnrewrite.errors import Error, InputError
from attnrewrite.hf.text import encode, encode_chat, message
from attnrewrite.markup.arranging import arranged
from attnrewrite.markup.formats import Markup
from attnrewrite.markup.messages import read_messages
from attnrewrite.markup.reading import reading_after
from attnrewrite.support.files import parse_object, read_text
from attnrewrite.support.image_files import has_only_text
from attnrewrite.support.limits import MOST_PROMPT_LENGTH

_KEYS = ("prompt", "messages", "id")


@dataclass(frozen=True)
class Line:
    path: Path
    number: int
    content: dict[str, Any]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Names this line in any error of ours."""
        try:
            yield
        except Error as error:
            raise InputError(f"{self.path}, line {self.number}: {error}") from None

    def encoded(self, tokenizer: Any, markup: Markup, raw: bool) -> Request:
        """As for a single prompt, the text goes through the chat template if there is one."""
        has_template = bool(getattr(tokenizer, "chat_template", None))
        with self.blamed():
            if "prompt" in self.content and (raw or not has_template):
                return Request(encode(tokenizer, self.content["prompt"]))
            if not has_template:
                raise InputError('this model has no chat template. Give a "prompt" in place of "messages".')
            talk = read_messages(self.content.get("messages") or [message("user", self.content["prompt"])])
            tokens = encode_chat(tokenizer, arranged(markup, talk)[0])
            return Request(tokens, continues_text=False, reading=reading_after(markup, tokenizer, tokens))


def read_prompts(path: Path, raw: bool) -> list[Line]:
    lines = []
    # Not splitlines, which also splits at characters that JSON may hold as they are.
    for number, text in enumerate(read_text(path, "the prompts file").split("\n"), 1):
        # Files that were joined have a byte-order mark at the start of each.
        if text := text.removeprefix("\ufeff").rstrip():
            line = Line(path, number, parse_object(text, f"{path}, line {number}"))
            with line.blamed():
                _check(line.content, raw)
            lines.append(line)
    if not lines:
        raise InputError(f'{path} holds no prompts. Write one on each line, as in {{"prompt": "Hello"}}.')
    return lines


def _check(content: dict[str, Any], raw: bool) -> None:
    for key in content:
        if key not in _KEYS:
            raise InputError(f'the key {key[:50]!r} is not known. A line takes "prompt" or "messages", and an "id".')
    if ("prompt" in content) == ("messages" in content):
        raise InputError('give either "prompt" or "messages"')
    if type(content.get("id", "")) not in (str, int):
        raise InputError('"id" must be a string or a whole number')
    if "messages" in content:
        if raw:
            raise InputError(
                '"messages" need the chat template, which --raw turns off. Drop --raw, or give a "prompt".'
            )
        texts = _texts_of(content["messages"])
    elif not isinstance(content["prompt"], str) or not content["prompt"].strip():
        raise InputError('"prompt" must be a string that is not empty')
    else:
        texts = [content["prompt"]]
    if (length := sum(map(len, texts))) > MOST_PROMPT_LENGTH:
        raise InputError(f"the prompt has {length:,} characters; use at most {MOST_PROMPT_LENGTH:,}")
    for text in texts:
        message("user", text)  # JSON can spell half of a surrogate pair, which this refuses.


def _texts_of(given: Any) -> list[str]:
    talk = read_messages(given)
    if not has_only_text(talk):
        raise InputError("the messages of a prompts file can hold only text")
    return [turn["content"] for turn in talk]

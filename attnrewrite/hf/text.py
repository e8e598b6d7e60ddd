"""Between text and tokens."""

from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import TemplateError
from torch import Tensor

from attnrewrite.errors import InputError

_CONTEXT = 4
"""Tokens decoded along with the new ones, since a token's text can depend on what precedes it."""
_LONGEST_WAIT = 16


def render_chat(tokenizer: Any, messages: Sequence[tuple[str, str]], template: str | None = None) -> str:
    turns = [{"role": role, "content": content} for role, content in messages]
    try:
        return str(
            tokenizer.apply_chat_template(turns, chat_template=template, add_generation_prompt=True, tokenize=False)
        )
    except (TemplateError, TypeError) as error:
        raise InputError(f"the chat template failed: {error}") from None


def encode(tokenizer: Any, text: str, special: bool = True) -> list[int]:
    """With `special`, the tokenizer adds what it puts around any text, such as BOS."""
    if text != text.encode(errors="replace").decode():
        raise InputError("the text is not valid UTF-8")
    return list(tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"])


def encode_prompt(tokenizer: Any, text: str, raw: bool) -> list[int]:
    if raw or not getattr(tokenizer, "chat_template", None):
        return encode(tokenizer, text)
    return encode(tokenizer, render_chat(tokenizer, [("user", text)]), special=False)


class Decoder:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = ()) -> None:
        self.tokenizer = tokenizer
        self.shown, self.waiting = list(before[-_CONTEXT:]), list[int]()

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def add(self, token: int) -> str:
        self.waiting.append(token)
        unfinished = self._decode(self.waiting).endswith("\ufffd") and len(self.waiting) < _LONGEST_WAIT
        return "" if unfinished else self.flush()

    def flush(self) -> str:
        shown, both = self._decode(self.shown), self._decode(self.shown + self.waiting)
        text = both[len(shown) :] if both.startswith(shown) and "\ufffd" not in shown else self._decode(self.waiting)
        self.shown, self.waiting = self.waiting if text else self.shown, []
        return text


class Printer:
    """A streamer for `generate` that writes the new text only."""

    def __init__(self, tokenizer: Any, write: Callable[[str], None], prompt: Sequence[int]) -> None:
        self.decoder, self.write, self.past_prompt = Decoder(tokenizer, prompt), write, False

    def put(self, tokens: Tensor) -> None:
        if self.past_prompt:
            self.write("".join(map(self.decoder.add, tokens.flatten().tolist())))
        self.past_prompt = True

    def end(self) -> None:
        self.write(self.decoder.flush())

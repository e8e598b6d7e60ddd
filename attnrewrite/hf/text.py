"""Between text and tokens."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from attnrewrite.errors import InputError
from attnrewrite.hf.control_tokens import ControlTokens

Message = dict[str, Any]

_CONTEXT = 4
"""Tokens decoded along with the new ones, since a token's text can depend on what precedes it."""
_LONGEST_WAIT = 16


def message(role: str, content: str) -> Message:
    return {"role": role, "content": checked_text(content)}


def render_chat(
    tokenizer: Any, talk: Sequence[Message], template: str | None = None, /, goes_on: bool = True, **options: Any
) -> str:
    """The talk as text. With `goes_on`, that ends with whatever prompts a reply."""
    options |= {"add_generation_prompt": goes_on, "tokenize": False}
    try:
        return str(tokenizer.apply_chat_template(list(talk), chat_template=template, **options))
    except Exception as error:  # A template's expressions can raise anything.
        raise InputError(f"the chat template failed: {error}") from None


def escaped_chat(control: ControlTokens, talk: Sequence[Message], /, goes_on: bool = True, **options: Any) -> str:
    """The talk as text in which only the template's own control tokens count. `options` are for the template."""
    try:
        talk, options = control.escaped([talk, options])
    except RecursionError:
        raise InputError("the messages or the tools are nested too deeply") from None
    return checked_text(render_chat(control.tokenizer, talk, control.template, goes_on, **options))


def encode_chat(control: ControlTokens, talk: Sequence[Message], /, **options: Any) -> list[int]:
    """The tokens that prompt a reply to the talk."""
    if not (tokens := control.encode(escaped_chat(control, talk, **options))):
        raise InputError("the chat template gives no tokens. It must write out `messages`.")
    return tokens


def encode(tokenizer: Any, text: str, special: bool = True) -> list[int]:
    """With `special`, the tokenizer adds what it puts around any text, such as BOS."""
    return list(tokenizer(checked_text(text), add_special_tokens=special, verbose=False)["input_ids"])


def decode(tokenizer: Any, tokens: Sequence[int], special: bool = True) -> str:
    return str(tokenizer.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False))


def checked_text(text: str) -> str:
    if text != text.encode(errors="replace").decode():
        raise InputError("the text is not valid UTF-8")
    return text


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the common prefix."""
    unlike = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(unlike, min(len(first), len(second)))


class Detokenizer:
    """Turns tokens into text as they come, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Any, before: Sequence[int] = (), special: bool = False) -> None:
        self._decode = partial(decode, tokenizer, special=special)
        self.shown, self.waiting = list(before[-_CONTEXT:]), list[int]()

    def add(self, token: int) -> str:
        self.waiting.append(token)
        unfinished = self._decode(self.waiting).endswith("\ufffd") and len(self.waiting) < _LONGEST_WAIT
        return "" if unfinished else self.flush()

    def flush(self) -> str:
        shown = self._decode(self.shown)
        both = self._decode(self.shown + self.waiting)
        alone = self._decode(self.waiting)
        text = both[len(shown) :]
        # With byte fallback, a broken character spoils every byte token next to it.
        if not both.startswith(shown) or text.count("\ufffd") > alone.count("\ufffd"):
            text = alone
        if text:
            self.shown = self.waiting
        elif len(self.shown) < _LONGEST_WAIT:
            self.shown += self.waiting  # A space mark shows nothing at the start of a text, but the next one does.
        self.waiting = []
        return text

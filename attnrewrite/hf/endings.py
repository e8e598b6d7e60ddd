"""What ends a reply. `chat`, `generate` and export all ask `reply_ending`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import ProcessorMixin

from attnrewrite.errors import InputError
from attnrewrite.hf.settings import reading_settings
from attnrewrite.hf.text import Message, encode, message, render_chat, shared_start


@dataclass(frozen=True)
class Ending:
    tokens: list[int]
    """Any of these ends a reply, and is no part of its text."""
    stop_strings: list[str]
    """The checkpoint's. As in transformers, the token that completes one is the reply's last."""
    closing_text: str
    """What closes a reply in a template that has no token for it, or "". It is no part of the reply."""
    opening_space: str
    """The space that such a template writes between its prompt and a reply. The model says it too."""


def reply_ending(config: Any, tokenizer: Any, talk: Sequence[Message] = (), template: str | None = None) -> Ending:
    """The ends that the generation config, the tokenizer and the chat template know of.

    `talk` is what the reply answers. Without one, the template plays no part.
    """
    if isinstance(tokenizer, ProcessorMixin):
        tokenizer = tokenizer.tokenizer
    with reading_settings():
        own = [] if config.eos_token_id is None else torch.as_tensor(config.eos_token_id).flatten().tolist()
        stops = [config.stop_strings] if isinstance(config.stop_strings, str) else list(config.stop_strings or ())

    def render(*turns: Message, goes_on: bool = True) -> str:
        try:
            return render_chat(tokenizer, [*talk, *turns], template, goes_on)
        except InputError:
            return ""  # There is no template, or it does not take such a talk.

    closing = _closing(render) if talk and tokenizer is not None else ""
    marker = _first_marker(tokenizer, closing) if closing else None
    known = dict.fromkeys([*own, getattr(tokenizer, "eos_token_id", None), marker])
    tokens = [token for token in known if token is not None]
    if marker is not None or not closing.strip():
        return Ending(tokens, stops, "", "")
    answered = render(message("assistant", "1"), goes_on=False).removeprefix(render())
    space = answered[: len(answered) - len(answered.lstrip())]
    # A tokenizer may drop the space that starts a reply.
    return Ending(tokens, stops, closing.lstrip(" ").rstrip(), space)


def _closing(render: Callable[..., str]) -> str:
    """What the template writes after a reply that ends the talk, or else between a reply and the user's next words.

    The two can differ: in gpt-oss, what closes earlier replies also closes the reasoning, so it must not end a reply.
    """
    last = _after(lambda reply: render(message("assistant", reply), goes_on=False))
    # Some templates prompt another reply even when they are told not to.
    if last.strip() and not render().rstrip().endswith(last.strip()):
        return last

    def after_earlier_reply(user: str) -> str:
        return _after(lambda reply: render(message("assistant", reply), message("user", user)))

    one, other = after_earlier_reply("1"), after_earlier_reply("2")
    return one[: shared_start(one, other)]


def _after(render: Callable[[str], str]) -> str:
    """What follows a reply in `render(reply)`. Comparing two replies finds it even where the template alters them."""
    one, other = render("1"), render("2")
    return "" if one == other else one[len(one) - shared_start(one[::-1], other[::-1]) :]


def _first_marker(tokenizer: Any, text: str) -> int | None:
    """The first special or added token that `text` spells out."""
    for token in encode(tokenizer, text, special=False):
        spelling = tokenizer.decode([token], skip_special_tokens=False).strip()
        # A tokenizer with its own code may keep its special tokens to itself.
        is_marker = token in tokenizer.added_tokens_decoder or not tokenizer.decode([token], skip_special_tokens=True)
        if is_marker and spelling and spelling in text:
            return token
    return None

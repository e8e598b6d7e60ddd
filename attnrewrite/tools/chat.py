"""A conversation on one cache, in which no token is fed twice."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch

from attnrewrite.errors import InputError
from attnrewrite.hf.text import Decoder, encode, render_chat
from attnrewrite.model import CompiledModel

_REPLY, _USER = "attnrewrite-reply", "attnrewrite-user"


class Template:
    """A chat template, cut into what opens a conversation and what follows a reply.

    Rendering the whole history again would not do: templates trim and rewrite earlier replies, which are in the cache.
    """

    def __init__(self, tokenizer: Any, source: str | None, system: str | None) -> None:
        if source is None and not getattr(tokenizer, "chat_template", None):
            raise InputError("this model has no chat template. Give one with --chat-template FILE, or use `generate`.")
        self.tokenizer, self.source, self.system = tokenizer, source, system
        self.end_of_turn = self.after_reply(_USER).partition(_USER)[0].strip()
        """What comes between a reply and the user's next words."""

    def opening(self, user: str) -> str:
        if self.system:
            try:
                text = render_chat(self.tokenizer, [("system", self.system), ("user", user)], self.source)
                if self.system.strip() in text:
                    return text
            except InputError:
                pass  # A template with no system role gets the system prompt inside the first turn.
            user = f"{self.system}\n\n{user}"
        return render_chat(self.tokenizer, [("user", user)], self.source)

    def after_reply(self, user: str) -> str:
        text = render_chat(self.tokenizer, [("user", "Hello"), ("assistant", _REPLY), ("user", user)], self.source)
        if _REPLY not in text:
            raise InputError("the chat template leaves out earlier replies. It must loop over `messages`.")
        return text.partition(_REPLY)[2]

    def system_tokens(self) -> int:
        """How many tokens open every conversation, whatever the user says first."""
        openings = [encode(self.tokenizer, self.opening(user), special=False) for user in ("A", "z")]
        return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(*openings, strict=False))))


class Chat:
    def __init__(self, fast: CompiledModel, template: Template, max_new_tokens: int, **sampling: Any) -> None:
        self.fast, self.template, self.tokenizer = fast, template, template.tokenizer
        self.max_new_tokens, self.sampling = max_new_tokens, sampling
        self.cache = fast.new_cache()
        self.known: list[int] = []
        """The latest turn's tokens. Those past `cache.lengths[0] - offset` have not been fed yet."""
        self.offset = 0
        self.already_said = ""
        """The start of the end-of-turn text, where the model wrote it itself."""

        special = {token for token, added in self.tokenizer.added_tokens_decoder.items() if added.special}
        own = fast.generation_config.eos_token_id
        closing = encode(self.tokenizer, template.end_of_turn, special=False)[:1]
        self.ends = {
            *(own if isinstance(own, list) else [own]),
            self.tokenizer.eos_token_id,
            *special.intersection(closing),
        }
        self.stop_text = "" if special.intersection(closing) else template.end_of_turn

    def reply(self, user: str) -> Iterator[str]:
        """The reply's text, piece by piece. Stopping early, by an exception too, keeps the conversation whole."""
        text = self.template.after_reply(user) if self.known else self.template.opening(user)
        text = text.lstrip().removeprefix(self.already_said) if self.already_said else text
        fed = self.cache.lengths[0]
        fresh = self.known[fed - self.offset :] + encode(self.tokenizer, text, special=False)
        self.known, self.offset, self.already_said = fresh, fed, ""

        decoder, held = Decoder(self.tokenizer), ""
        for step in self.fast.stream(
            torch.tensor([fresh]), cache=self.cache, max_new_tokens=self.max_new_tokens, **self.sampling
        ):
            if (token := int(step)) in self.ends:
                break  # The next turn brings the template's own closing token.
            self.known.append(token)
            held += decoder.add(token)
            if self.stop_text and self.stop_text in held:
                held, _, beyond = held.partition(self.stop_text)
                self.already_said = self.stop_text + beyond
                break
            # Text that could be the start of the stop text waits.
            waits = next((n for n in range(len(self.stop_text), 0, -1) if held.endswith(self.stop_text[:n])), 0)
            ready, held = held[: len(held) - waits], held[len(held) - waits :]
            yield ready
        yield held + decoder.flush()

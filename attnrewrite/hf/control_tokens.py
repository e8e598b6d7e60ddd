"""Keeps the control tokens that a message spells as text, so that only the chat template can start a turn.

transformers' `sanitize_control_tokens` does so too. But it leaves the keys of tools and arguments alone, and not every
processor or supported release has it.
"""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, lru_cache
from itertools import groupby
from typing import Any, Self

from attnrewrite.errors import InputError

_ESCAPE = "\ufdd0"
"""Goes before each character of a control token in a message. Unicode keeps it for a program's own use."""
ESCAPED = re.compile(f"((?:{_ESCAPE}.)+)", re.DOTALL)


def added_tokens(tokenizer: Any) -> dict[str, int]:
    """By their text, without those that are only white space."""
    found = {str(token): number for number, token in getattr(tokenizer, "added_tokens_decoder", {}).items()}
    found |= zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=False)
    return {text: number for text, number in found.items() if text.strip()}


def special_ids(tokenizer: Any) -> frozenset[int]:
    added = getattr(tokenizer, "added_tokens_decoder", {}).items()
    return frozenset([*tokenizer.all_special_ids, *(number for number, token in added if token.special)])


class ControlTokens:
    """The special tokens, and the other added tokens that the template writes."""

    def __init__(self, tokenizer: Any, template: str | None = None) -> None:
        self.tokenizer, self.template = tokenizer, template
        source, special = str(template or tokenizer.chat_template), special_ids(tokenizer)
        tokens = {
            text: number for text, number in added_tokens(tokenizer).items() if number in special or text in source
        }
        self._ids = set(tokens.values())
        self._pattern = _any_of((_ESCAPE, *tokens))

    def on(self, tokenizer: Any) -> Self:
        """The same, for a copy of the tokenizer."""
        other = copy.copy(self)
        other.tokenizer = tokenizer
        return other

    def escaped(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(lambda found: _ESCAPE + _ESCAPE.join(found[0]), value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(item) for key, item in value.items()}
        return list(map(self.escaped, value)) if isinstance(value, list | tuple) else value

    def encode(self, text: str) -> list[int]:
        """The tokens of what a template has made of escaped values."""
        first, *others = pieces = ESCAPED.split(text)
        tokens, following, as_text = self._encode(first), cache(self._following), self.as_text()
        for run, piece in zip(others[::2], others[1::2], strict=True):
            tokens += as_text(run) + following(piece)
        # A tokenizer's normalizer can make a control token of other text, such as of its full-width letters.
        written = sum(len(self._pattern.findall(piece)) for piece in pieces[::2])
        unknown = getattr(self.tokenizer, "unk_token_id", None)
        if sum(map((self._ids - {unknown}).__contains__, tokens)) > written:
            raise InputError("the tokenizer reads some text of the messages as a control token. Leave that text out.")
        return tokens

    def as_text(self) -> Callable[[str], list[int]]:
        """Gives ordinary tokens for a match of ESCAPED."""
        plain, parts = cache(self._plain), re.compile(f"{self._pattern.pattern}|.", re.DOTALL)
        return lambda run: [token for part in parts.findall(run[1::2]) for token in plain(part)]

    def _plain(self, text: str) -> list[int]:
        tokens = self._following(text, split_special_tokens=True)
        if len(text) == 1 or self._ids.isdisjoint(tokens):
            return tokens
        return self._plain(text[0]) + self._plain(text[1:])  # An added token that is not special is never split.

    def _following(self, text: str, **options: bool) -> list[int]:
        """Without the space that some tokenizers put at the start of a text."""
        before, both = self._encode("\n", **options), self._encode("\n" + text, **options)
        return both[len(before) :] if both[: len(before)] == before else self._encode(text, **options)

    def _encode(self, text: str, **options: bool) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False, **options)["input_ids"])


@lru_cache(8)
def _any_of(texts: tuple[str, ...]) -> re.Pattern[str]:
    """Matches the longest. It is a trie, since some tokenizers have thousands that begin alike."""

    def trie(tails: Iterable[str]) -> str:
        groups = groupby(sorted(tails, reverse=True), lambda tail: tail[:1])
        options = [re.escape(head) + trie(x[1:] for x in group) if head else "" for head, group in groups]
        return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"

    return re.compile(trie(texts))

"""A tokenizer that any thread may use."""

import copy
import inspect
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from attnrewrite.errors import ContextOverflow, InputError
from attnrewrite.hf.control_tokens import ESCAPED, ControlTokens
from attnrewrite.hf.images import ImagePrompt, encode_talk, takes_images, tokenizer_of
from attnrewrite.hf.text import Message, decode, encode, escaped_chat
from attnrewrite.support.image_files import has_only_text, with_decoded_images
from attnrewrite.support.limits import MOST_TOKENS

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_TOKENIZERS_OPTIONS = frozenset(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) | {"goes_on"}
_LONGEST_SHORT_TEXT = 2**18
_CHARACTERS_A_TOKEN = 5
_MARGIN = 256
"""The tokens that a text's start may have beyond its share of the whole text's, from being cut."""


class Vocabulary:
    """Encoding may change a tokenizer's settings, and decoding never does.

    So one copy decodes for everyone, and two others encode a text at a time. A short text never waits for a long one.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.processor = copy.deepcopy(tokenizer) if takes_images(tokenizer) else None
        self._processing = threading.Lock()
        tokenizer = tokenizer_of(tokenizer)
        self.reader = copy.deepcopy(tokenizer)
        """Only for decoding, rendering and looking up."""
        self._encoders = [(copy.deepcopy(tokenizer), threading.Lock()) for _ in range(2)]
        self._letter = self.encode("a", special=False)

    def encode(self, text: str, most: int = MOST_TOKENS, special: bool = True) -> list[int]:
        """A text of far more than `most` tokens is refused before most of it has been read."""
        with self._encoder_for(text, most) as encoder:
            return encode(encoder, text, special)

    def encode_chat(
        self,
        talk: Sequence[Message],
        tools: Any,
        variables: Mapping[str, Any],
        most: int = MOST_TOKENS,
        goes_on: bool = True,
    ) -> list[int] | ImagePrompt:
        """For `variables` that have passed `check_chat`."""
        if has_only_text(talk):
            text = escaped_chat(self._control, talk, goes_on=goes_on, tools=tools, **variables)
            with self._encoder_for(ESCAPED.sub("", text), most, len(text)) as encoder:
                return self._control.on(encoder).encode(text)
        if self.processor is None:
            raise InputError("a part of a message is not text. For images, give the engine the model's processor.")
        talk = with_decoded_images(talk)
        with self._processing:
            control = self._control.on(tokenizer_of(self.processor))
            return encode_talk(self.processor, control, talk, goes_on=goes_on, tools=tools, **variables)

    def check_chat(self, variables: Mapping[str, Any]) -> None:
        if not getattr(self.reader, "chat_template", None):
            raise InputError("this model has no chat template, so it takes a prompt and no messages")
        if name := min(variables.keys() & _TOKENIZERS_OPTIONS - {"documents"}, default=None):
            raise InputError(
                f"{name} is an option of the tokenizer, not a variable of the chat template. Leave it out."
            )

    @cached_property
    def _control(self) -> ControlTokens:
        return ControlTokens(self.reader)

    @contextmanager
    def _encoder_for(self, text: str, most: int, length: int = 0) -> Iterator[Any]:
        encoder, lock = self._encoders[max(len(text), length) > _LONGEST_SHORT_TEXT]
        with lock:
            start = _CHARACTERS_A_TOKEN * (most + _MARGIN)
            while 2 * start < len(text):
                if len(encode(encoder, text[:start], special=False)) > most + _MARGIN:
                    raise ContextOverflow(f"the prompt has more than {most:,} tokens, which is the most that fits")
                start *= 2
            yield encoder

    def token_bytes(self, token: int) -> bytes:
        # After a letter, because a tokenizer may drop the space that starts a text.
        text = decode(self.reader, [*self._letter, token]).removeprefix(decode(self.reader, self._letter))
        if "\ufffd" not in text:
            return text.encode()
        # Only the token's name says which part of a character it is.
        name = self.reader.convert_ids_to_tokens(token)
        if isinstance(name, bytes):
            return name
        if found := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(found[1])
        if token in getattr(self.reader, "added_tokens_decoder", ()):  # Its name is its text, and spells no bytes.
            return str(name).encode()
        if set(name) <= _BYTE_OF_LETTER.keys():
            return bytes(map(_BYTE_OF_LETTER.__getitem__, name))
        return text.encode()

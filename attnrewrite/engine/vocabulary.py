"""A tokenizer that any thread may use."""

import copy
import inspect
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from attnrewrite.errors import InputError
from attnrewrite.hf.images import ImagePrompt, encode_talk, takes_images, tokenizer_of
from attnrewrite.hf.text import Decoder, Message, encode, encode_chat
from attnrewrite.image_files import has_only_text, with_decoded_images

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_TOKENIZERS_OPTIONS = frozenset(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)


class Vocabulary:
    """Encoding may change a tokenizer's settings, and decoding never does.

    So one copy encodes, a text at a time, and another decodes for everyone without waiting for it.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.processor = copy.deepcopy(tokenizer) if takes_images(tokenizer) else None
        self._processing = threading.Lock()
        tokenizer = tokenizer_of(tokenizer)
        self.reader = copy.deepcopy(tokenizer)
        """Only for decoding and looking up."""
        self._encoder = copy.deepcopy(tokenizer)
        self._encoding = threading.Lock()
        self._letter = encode(self._encoder, "a", special=False)

    def encode(self, text: str) -> list[int]:
        with self._encoding:
            return encode(self._encoder, text)

    def encode_chat(self, talk: Sequence[Message], tools: Any, variables: Mapping[str, Any]) -> list[int] | ImagePrompt:
        if not getattr(self._encoder, "chat_template", None):
            raise InputError("this model has no chat template, so it takes a prompt and no messages")
        for name in sorted(variables.keys() & _TOKENIZERS_OPTIONS - {"documents"}):
            raise InputError(
                f"{name} is an option of the tokenizer, not a variable of the chat template. Leave it out."
            )
        if has_only_text(talk):
            with self._encoding:
                return encode_chat(self._encoder, talk, tools=tools, **variables)
        if self.processor is None:
            raise InputError("a part of a message is not text. For images, give the engine the model's processor.")
        talk = with_decoded_images(talk)
        with self._processing:
            return encode_talk(self.processor, self.reader, talk, tools=tools, **variables)

    def decode(self, tokens: Sequence[int], special: bool = True) -> str:
        return str(
            self.reader.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False)
        )

    def decoder(self, before: Sequence[int], special: bool) -> Decoder:
        return Decoder(self.reader, before, special)

    def token_bytes(self, token: int) -> bytes:
        # After a letter, because a tokenizer may drop the space that starts a text.
        text = self.decode([*self._letter, token]).removeprefix(self.decode(self._letter))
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

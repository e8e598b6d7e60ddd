"""Log probabilities, as the two routes spell them."""

import codecs
from collections.abc import Callable, Sequence
from typing import Any

from attnrewrite.engine.requests import Logprob, Piece

TokenBytes = Callable[[int], bytes]

_LEAST = -9999.0
"""JSON has no infinity."""


def chat_logprobs(piece: Piece, token_bytes: TokenBytes) -> dict[str, Any]:
    """Those of the content. A token that is partly something else, such as a stop string, shows only its content."""

    def entry(spelling: bytes, logprob: float) -> dict[str, Any]:
        return {"token": _name(spelling), "logprob": max(_LEAST, logprob), "bytes": list(spelling)}

    entries = [
        entry(part.encode() if part else token_bytes(one.token), one.logprob)
        | {"top_logprobs": [entry(token_bytes(token), logprob) for token, logprob in one.top]}
        for one, part in zip(piece.logprobs, piece.spelt, strict=True)
        if part != ""
    ]
    return {"content": entries}


class TextLogprobs:
    """For one choice of a text completion. It follows where in the choice's text each token starts."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self._token_bytes, self._offset = token_bytes, 0
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")

    def of_prompt(self, text: str, first: int, others: Sequence[Logprob]) -> dict[str, list[Any]]:
        offsets = []
        for token in (first, *(one.token for one in others)):
            offsets.append(self._offset)
            # A tokenizer may add tokens, and a space before the first word, that the text does not have.
            spelling = self._characters.decode(self._token_bytes(token))
            self._offset += next(len(x) for x in (spelling, spelling.lstrip(), "") if text.startswith(x, self._offset))
        self._offset = len(text)
        self._characters.reset()
        start = {"tokens": [_name(self._token_bytes(first))], "token_logprobs": [None], "top_logprobs": [None]}
        return {**concatenated([start, self._columns(others)]), "text_offset": offsets}

    def of_answer(self, scored: Sequence[Logprob]) -> dict[str, list[Any]]:
        offsets = []
        for one in scored:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(self._token_bytes(one.token)))
        return {**self._columns(scored), "text_offset": offsets}

    def _columns(self, scored: Sequence[Logprob]) -> dict[str, list[Any]]:
        return {
            "tokens": [_name(self._token_bytes(one.token)) for one in scored],
            "token_logprobs": [max(_LEAST, one.logprob) for one in scored],
            "top_logprobs": list(map(self._top, scored)),
        }

    def _top(self, one: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, logprob in (*one.top, (one.token, one.logprob)):  # Of two with one spelling, the likelier stays.
            top.setdefault(_name(self._token_bytes(token)), max(_LEAST, logprob))
        return top


def concatenated(parts: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [item for part in parts for item in part[key]] for key in parts[0]}


def _name(spelling: bytes) -> str:
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

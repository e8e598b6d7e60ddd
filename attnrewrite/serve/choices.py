"""/v1/chat/completions and /v1/completions, whose answers have `choices` and `usage`."""

import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

from attnrewrite.engine.requests import Piece
from attnrewrite.markup.replies import Arguments, CallEnd, CallStart
from attnrewrite.serve.bodies import Body, ChatBody, CompletionBody
from attnrewrite.serve.completion import Completion, Json, Prompt, as_json, call_id
from attnrewrite.serve.logprobs import TextLogprobs, chat_logprobs, concatenated
from attnrewrite.serve.prompting import chat_settings
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served

_DONE = "data: [DONE]\n\n"


class Choices(Completion):
    id_prefix: ClassVar[str]
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    def __init__(self, served: Served, body: Body, prompts: Sequence[Prompt], **settings: Any) -> None:
        super().__init__(served, body, prompts, **settings)
        self._head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": served.name}
        self._prompt_tokens = sum(len(choice.prompt) for choice in self.prepared[:: body.n])
        self._cached: dict[int, int] = {}
        self._generated = 0

    @abstractmethod
    def _write(self, index: int, piece: Piece) -> Json | None:
        """What the piece adds to its choice, as a stream spells it."""

    @abstractmethod
    def _join(self, parts: list[Json]) -> Json:
        """All that `_write` gave for one choice, as a plain answer spells it."""

    def events(self, index: int, piece: Piece) -> str:
        return f"data: {as_json(chunk)}\n\n" if (chunk := self._chunk(index, piece)) else ""

    def closing(self) -> str:
        usage = {**self._head, "object": self.chunk_object, "choices": [], "usage": self._usage()}
        return f"data: {as_json(usage)}\n\n" * self.body.stream_options.include_usage + _DONE

    def failure(self, refusal: Refusal) -> str:
        return f"data: {as_json(refusal.content())}\n\n{_DONE}"

    def _chunk(self, index: int, piece: Piece) -> Json | None:
        self._cached.setdefault(index, piece.cached_tokens)
        self._generated += len(piece.tokens)
        if (part := self._write(index, piece)) is None:
            return None
        chunk = {**self._head, "object": self.chunk_object, "choices": [{"index": index, **part}]}
        if self.body.stream_options.include_usage:
            chunk["usage"] = self._usage() if self.body.stream_options.continuous_usage_stats else None
        return chunk

    def whole(self, pieces: Sequence[tuple[int, Piece]]) -> Json:
        parts: list[list[Json]] = [[] for _ in self.prepared]
        for index, piece in pieces:
            if chunk := self._chunk(index, piece):
                parts[index] += chunk["choices"]
        choices = [{"index": index, **self._join(own)} for index, own in enumerate(parts)]
        return {**self._head, "object": self.whole_object, "choices": choices, "usage": self._usage()}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has. What they take from each other is no hit."""
        cached = sum(count for index, count in self._cached.items() if index % self.body.n == 0)
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self._prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatCompletion(Choices):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, served: Served, body: ChatBody) -> None:
        prompt, settings = chat_settings(served, body)
        super().__init__(served, body, [prompt], **settings)
        self._scored = body.logprobs
        self._begun: dict[int, int] = {}
        """The calls of each choice that has had a piece."""
        self._ended = Counter[int]()

    def _write(self, index: int, piece: Piece) -> Json | None:
        role = {} if index in self._begun else {"role": "assistant"}
        begun = self._begun.get(index, 0)
        deltas: list[Json] = [{"content": piece.text, "reasoning_content": piece.reasoning}]
        for event in piece.events:
            match event:
                case CallStart(name):
                    call = {"index": begun, "id": call_id(), "type": "function"}
                    deltas.append({"tool_calls": [call | {"function": {"name": name, "arguments": ""}}]})
                    begun += 1
                case Arguments(text):
                    deltas.append({"tool_calls": [{"index": begun - 1, "function": {"arguments": text}}]})
                case CallEnd():
                    self._ended[index] += 1
        self._begun[index] = begun
        if not ((delta := role | _joined(deltas)) or piece.finish_reason):
            return None
        has_called = piece.finish_reason == "stop" and 0 < begun == self._ended[index]
        return {
            "delta": delta,
            "logprobs": chat_logprobs(piece, self.served.token_bytes) if self._scored else None,
            "finish_reason": "tool_calls" if has_called else piece.finish_reason,
        }

    def _join(self, parts: list[Json]) -> Json:
        message = {"role": "assistant", **_joined([part["delta"] for part in parts])}
        for call in message.get("tool_calls", ()):
            del call["index"]
        message.setdefault("content", None if "tool_calls" in message else "")
        logprobs = concatenated([part["logprobs"] for part in parts]) if self._scored else None
        return {"message": message, "logprobs": logprobs, "finish_reason": parts[-1]["finish_reason"]}


def _joined(deltas: Sequence[Json]) -> Json:
    """One delta that says what these do in turn."""
    texts = {name: "".join(delta.get(name, "") for delta in deltas) for name in ("content", "reasoning_content")}
    calls: dict[int, Json] = {}
    for part in (part for delta in deltas for part in delta.get("tool_calls", ())):
        if (call := calls.setdefault(part["index"], part)) is not part:
            call["function"]["arguments"] += part["function"]["arguments"]
    return {name: value for name, value in {**texts, "tool_calls": list(calls.values())}.items() if value}


class TextCompletion(Choices):
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def __init__(self, served: Served, body: CompletionBody) -> None:
        scored = body.logprobs is not None
        # The engine takes no request for nothing, so a bare echo has its prompt scored all the same.
        scores_prompt = body.echo and (scored or 0 in (body.max_tokens, body.max_completion_tokens))
        super().__init__(served, body, body.prompt, logprobs=body.logprobs, prompt_logprobs=scores_prompt)
        self._echo = body.echo
        echoed = body.prompt if body.echo else []
        texts = [one if isinstance(one, str) else served.engine.decode(one, special_tokens=True) for one in echoed]
        self._echoes = dict(enumerate(text for text in texts for _ in range(body.n)))
        self._logprobs = [TextLogprobs(served.token_bytes) for _ in self.prepared if scored]

    def _write(self, index: int, piece: Piece) -> Json | None:
        echo, logprobs = self._echoes.pop(index, None), []
        if self._logprobs:
            if echo is not None:
                first = self.prepared[index].prompt[0]
                logprobs.append(self._logprobs[index].of_prompt(echo, first, piece.prompt_logprobs))
            # Whoever scores a prompt counts on one entry for each token that was generated.
            shown = [one for one, part in zip(piece.logprobs, piece.spelt, strict=True) if part != "" or self._echo]
            logprobs.append(self._logprobs[index].of_answer(shown))
        return _choice((echo or "") + piece.text, logprobs, piece.finish_reason)

    def _join(self, parts: list[Json]) -> Json:
        logprobs = [part["logprobs"] for part in parts if part["logprobs"]]
        return _choice("".join(part["text"] for part in parts), logprobs, parts[-1]["finish_reason"])


def _choice(text: str, logprobs: list[Json], finish_reason: str | None) -> Json:
    return {"text": text, "logprobs": concatenated(logprobs) if logprobs else None, "finish_reason": finish_reason}

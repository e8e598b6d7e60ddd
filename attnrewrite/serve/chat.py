"""/v1/chat/completions."""

import secrets
import string
from collections.abc import Sequence
from dataclasses import dataclass

from attnrewrite.engine.requests import Piece
from attnrewrite.markup.replies import Arguments, CallEnd, CallStart, Thought
from attnrewrite.serve.bodies import ChatBody
from attnrewrite.serve.completion import Choices, Json, Prompt
from attnrewrite.serve.logprobs import chat_logprobs, concatenated
from attnrewrite.serve.prompting import Offer, chat_prompt, chat_reading
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served


def chat_settings(served: Served, body: ChatBody) -> tuple[Prompt, Json]:
    """The prompt, and the fields of the engine's request that only a chat has."""
    served.check_name(body.model)
    if body.top_logprobs and not body.logprobs:
        raise Refusal('top_logprobs needs "logprobs": true as well', "top_logprobs")
    offer = Offer.of(body)
    prompt = chat_prompt(served, body, offer, served.max_length)
    reading = chat_reading(served, body, offer, prompt)
    settings: Json = {"continues_text": False, "logprobs": body.top_logprobs if body.logprobs else None}
    return prompt, settings | ({"reading": reading, "schema": None} if reading else {})


def call_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@dataclass
class _Calls:
    begun: int = 0
    ended: int = 0


class ChatCompletion(Choices):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, served: Served, body: ChatBody) -> None:
        prompt, settings = chat_settings(served, body)
        super().__init__(served, body, [prompt], **settings)
        self._scored = body.logprobs
        self._calls: dict[int, _Calls] = {}

    def _write(self, index: int, piece: Piece) -> Json | None:
        role = {} if index in self._calls else {"role": "assistant"}
        calls, deltas = self._calls.setdefault(index, _Calls()), list[Json]([{"content": piece.text}])
        for event in piece.events:
            match event:
                case Thought(text):
                    deltas.append({"reasoning_content": text})
                case CallStart(name):
                    call = {"index": calls.begun, "id": call_id(), "type": "function"}
                    deltas.append({"tool_calls": [call | {"function": {"name": name, "arguments": ""}}]})
                    calls.begun += 1
                case Arguments(text):
                    deltas.append({"tool_calls": [{"index": calls.begun - 1, "function": {"arguments": text}}]})
                case CallEnd():
                    calls.ended += 1
        if not ((delta := role | _joined(deltas)) or piece.finish_reason):
            return None
        has_called = piece.finish_reason == "stop" and 0 < calls.begun == calls.ended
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

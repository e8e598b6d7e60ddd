"""/v1/responses."""

import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import count

from attnrewrite.engine.requests import Piece
from attnrewrite.markup.replies import Arguments, CallEnd, CallStart
from attnrewrite.serve.completion import Completion, Json, as_json, call_id
from attnrewrite.serve.logprobs import chat_logprobs
from attnrewrite.serve.prompting import chat_settings
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.response_body import ResponseBody
from attnrewrite.serve.served import Served

_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}
_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}


class ResponseCompletion(Completion):
    """Builds the response item by item. Each event is written out before the response changes again."""

    def __init__(self, served: Served, body: ResponseBody) -> None:
        chat = body.chat
        prompt, settings = chat_settings(served, chat)
        super().__init__(served, chat, [prompt], **settings)
        self._scored, self._numbers = chat.logprobs, count()
        self._output: list[Json] = []
        self._open: Json | None = None
        self._generated = self._reasoned = 0
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": served.name,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage", "previous_response_id")),
            **body.model_dump(include={"instructions", "tools", "tool_choice", "metadata", "reasoning"}),
            "text": {"format": {"type": "text"}} | body.text,
            "max_output_tokens": chat.max_completion_tokens,
            "parallel_tool_calls": chat.parallel_tool_calls is not False,
            **{"temperature": chat.temperature, "top_p": chat.top_p, "store": False},
        }

    def opening(self) -> str:
        return "".join(self._framed(_event(name, response=self._response)) for name in ("created", "in_progress"))

    def events(self, index: int, piece: Piece) -> str:
        return "".join(map(self._framed, self._take(piece)))

    def closing(self) -> str:
        return self._framed(_event(self._response["status"], response=self._response))

    def failure(self, refusal: Refusal) -> str:
        """The openai client raises only on an event that has the key `error`."""
        error = refusal.content()["error"]
        return self._framed(error | {"type": "error", "error": error})

    def whole(self, pieces: Sequence[tuple[int, Piece]]) -> Json:
        for _, piece in pieces:
            list(self._take(piece))
        return self._response

    def _framed(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {as_json(event | {'sequence_number': next(self._numbers)})}\n\n"

    def _take(self, piece: Piece) -> Iterator[Json]:
        self._generated += len(piece.tokens)
        if piece.reasoning:
            self._reasoned += piece.spelt.count("")
            yield from self._add_text("reasoning", piece.reasoning, {})
        if piece.text:
            logprobs = chat_logprobs(piece, self.served.token_bytes)["content"] if self._scored else []
            yield from self._add_text("message", piece.text, {"logprobs": logprobs})
        for event in piece.events:
            match event:
                case CallStart(name):
                    yield from self._begin("function_call", call_id=call_id(), name=name, arguments="")
                case Arguments(text) if self._open:
                    self._open["arguments"] += text
                    yield _event("function_call_arguments.delta", **self._place(), delta=text)
                case CallEnd():
                    yield from self._end("completed")
        if piece.finish_reason:
            yield from self._finish(piece)

    def _add_text(self, kind: str, text: str, more: Json) -> Iterator[Json]:
        if not self._open or self._open["type"] != kind:
            fields: Json = {"role": "assistant"} if more else {"summary": []}
            yield from self._begin(kind, content=[], **fields)
            part: Json = {"type": _PARTS[kind], "text": ""} | ({"annotations": [], "logprobs": []} if more else {})
            self._output[-1]["content"].append(part)
            yield _event("content_part.added", **self._place(), content_index=0, part=part)
        (part,) = self._output[-1]["content"]
        part["text"] += text
        part.get("logprobs", []).extend(more.get("logprobs", ()))
        if text:
            yield _event(f"{_PARTS[kind]}.delta", **self._place(), content_index=0, delta=text, **more)

    def _begin(self, kind: str, **fields: object) -> Iterator[Json]:
        yield from self._end()
        self._open = {"id": f"{_ID_PREFIXES[kind]}_{uuid.uuid4().hex}", "type": kind, "status": "in_progress", **fields}
        self._output.append(self._open)
        yield _event("output_item.added", output_index=len(self._output) - 1, item=self._open)

    def _end(self, status: str | None = None) -> Iterator[Json]:
        """Without a status, text is complete, and a call is not."""
        if (item := self._open) is None:
            return
        if item["type"] == "function_call":
            yield _event(
                "function_call_arguments.done", **self._place(), name=item["name"], arguments=item["arguments"]
            )
        else:
            (part,) = item["content"]
            fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield _event(f"{part['type']}.done", **self._place(), content_index=0, **fields)
            yield _event("content_part.done", **self._place(), content_index=0, part=part)
        item["status"], self._open = status or ("completed" if item["type"] in _PARTS else "incomplete"), None
        yield _event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, piece: Piece) -> Iterator[Json]:
        is_cut_off, read = piece.finish_reason == "length", len(self.prepared[0].prompt)
        if not self._output:
            yield from self._add_text("message", "", {"logprobs": []})
        yield from self._end("incomplete" if is_cut_off else None)
        self._response |= {
            "status": "incomplete" if is_cut_off else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "usage": {
                "input_tokens": read,
                "input_tokens_details": {"cached_tokens": piece.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self._generated,
                "output_tokens_details": {"reasoning_tokens": self._reasoned},
                "total_tokens": read + self._generated,
            },
        }

    def _place(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}


def _event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}

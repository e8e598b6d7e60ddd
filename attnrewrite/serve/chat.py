"""/v1/chat/completions."""

from attnrewrite.engine.requests import Piece
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.serve.bodies import ChatBody
from attnrewrite.serve.completion import Completion, Json
from attnrewrite.serve.logprobs import chat_logprobs, concatenated
from attnrewrite.serve.prompting import chat_prompt
from attnrewrite.serve.readers import ForcedCallReader, Reader, TemplateReader, joined
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served
from attnrewrite.serve.tools import Offer


class ChatCompletion(Completion):
    id_prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"

    def __init__(self, served: Served, raw: bytes) -> None:
        body = ChatBody.parse(raw)
        served.check_name(body.model)
        if body.top_logprobs and not body.logprobs:
            raise Refusal('top_logprobs needs "logprobs": true as well', "top_logprobs")
        offer = Offer.of(body, served.response_template)
        prompt = chat_prompt(served, body, offer)
        settings: Json = {"continues_text": False, "logprobs": body.top_logprobs if body.logprobs else None}
        self._readers = [Reader() for _ in range(body.n)]
        if offer.forced:
            # A stop string ends text, and would only break a call.
            settings |= {"schema": offer.call_schema(), "stop": ()}
            self._readers = [ForcedCallReader() for _ in range(body.n)]
        elif served.response_template and body.response_format.type == "text":
            settings["special_tokens"] = True
            tokens = prompt.tokens if isinstance(prompt, ImagePrompt) else prompt
            prefix = served.engine.decode(tokens, special_tokens=True)
            arguments = served.response_template, prefix, offer.described(), body.parallel_tool_calls
            self._readers = [TemplateReader(*arguments) for _ in range(body.n)]
        super().__init__(served, body, [prompt], **settings)
        self._scored = body.logprobs
        self._begun: set[int] = set()

    def _write(self, index: int, piece: Piece) -> Json | None:
        reader = self._readers[index]
        delta = joined(reader.read(piece.text, piece.finish_reason))
        if index not in self._begun:
            self._begun.add(index)
            delta = {"role": "assistant", **delta}
        if not (delta or piece.logprobs or piece.finish_reason):
            return None
        return {
            "delta": delta,
            "logprobs": chat_logprobs(piece.logprobs, self.served.token_bytes) if self._scored else None,
            "finish_reason": "tool_calls" if reader.calls and piece.finish_reason == "stop" else piece.finish_reason,
        }

    def _join(self, parts: list[Json]) -> Json:
        message = {"role": "assistant", **joined([part["delta"] for part in parts])}
        for call in message.get("tool_calls", ()):
            del call["index"]
        message.setdefault("content", None if "tool_calls" in message else "")
        logprobs = concatenated([part["logprobs"] for part in parts]) if self._scored else None
        return {"message": message, "logprobs": logprobs, "finish_reason": parts[-1]["finish_reason"]}

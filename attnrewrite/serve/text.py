"""/v1/completions."""

from attnrewrite.engine.requests import Piece
from attnrewrite.serve.bodies import CompletionBody
from attnrewrite.serve.completion import Choices, Json
from attnrewrite.serve.logprobs import TextLogprobs, concatenated
from attnrewrite.serve.served import Served


class TextCompletion(Choices):
    id_prefix = "cmpl"
    chunk_object = whole_object = "text_completion"

    def __init__(self, served: Served, body: CompletionBody) -> None:
        engine = served.engine
        served.check_name(body.model)
        scored = body.logprobs is not None
        # The engine takes no request for nothing, so a bare echo has its prompt scored all the same.
        scores_prompt = body.echo and (scored or 0 in (body.max_tokens, body.max_completion_tokens))
        super().__init__(served, body, body.prompt, logprobs=body.logprobs, prompt_logprobs=scores_prompt)
        self._echo = body.echo
        echoed = body.prompt if body.echo else []
        texts = [one if isinstance(one, str) else engine.decode(one, special_tokens=True) for one in echoed]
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

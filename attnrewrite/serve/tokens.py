"""/tokenize and /detokenize, as vLLM has them."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from attnrewrite.hf.images import ImagePrompt
from attnrewrite.serve.bodies import FAIL_FAST, ChatBody, Parsed
from attnrewrite.serve.prompting import Offer, chat_prompt
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served


class TokenizeBody(ChatBody):
    not_honoured: ClassVar = {"chat_template": (), "continue_final_message": (False,)}

    prompt: str | None = None
    messages: list[Any] = Field(default=[])
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Parsed):
    tokens: Annotated[list[int], FAIL_FAST]


def tokenize(served: Served, body: TokenizeBody) -> dict[str, Any]:
    served.check_name(body.model)
    if (body.prompt is None) != bool(body.messages):
        raise Refusal("give either prompt or messages")
    vocabulary = served.engine.vocabulary
    if body.prompt is not None:
        tokens = vocabulary.encode(body.prompt, special=body.add_special_tokens is not False)
    elif body.add_special_tokens:
        raise Refusal("the chat template adds a chat's special tokens. Leave this out.", "add_special_tokens")
    else:
        prompt = chat_prompt(served, body, Offer.of(body), goes_on=body.add_generation_prompt)
        tokens = list(prompt.tokens) if isinstance(prompt, ImagePrompt) else prompt
    names = vocabulary.reader.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": served.max_length,
        "tokens": tokens,
        "token_strs": names and [x.decode(errors="replace") if isinstance(x, bytes) else x for x in names],
    }


def detokenize(served: Served, body: DetokenizeBody) -> dict[str, Any]:
    served.check_name(body.model)
    count = len(served.engine.vocabulary.reader)
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < count:
        raise Refusal(f"each token must be an id from 0 to {count - 1:,}", "tokens")
    return {"prompt": served.engine.decode(body.tokens, special_tokens=True)}

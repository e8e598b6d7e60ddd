"""From a request's messages and tools to the tokens of a prompt, and to how its reply is read."""

from functools import partial

from attnrewrite.engine.requests import checked_schema
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.markup.arranging import arranged
from attnrewrite.markup.formats import Opening
from attnrewrite.markup.inference import REASONING_SWITCHES
from attnrewrite.markup.messages import read_messages
from attnrewrite.markup.reading import END_TOKENS, Reading, reading_of
from attnrewrite.markup.response_templates import TemplateReader
from attnrewrite.serve.bodies import ChatBody, DetokenizeBody, TokenizeBody
from attnrewrite.serve.completion import Json, Prompt
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served
from attnrewrite.support.limits import MOST_TOKENS


class Offer:
    """The `tools` that the model is shown, and those of them that it is `allowed` to call."""

    def __init__(self, body: ChatBody) -> None:
        choice, by_name = body.tool_choice, {tool.function.name: tool for tool in body.tools}
        if len(by_name) < len(body.tools):
            raise Refusal("two tools have the same name", "tools")
        self.tools = [] if choice == "none" else body.tools
        if isinstance(choice, str):
            mode, names = choice, [tool.function.name for tool in self.tools]
        elif choice.function:
            mode, names = "named", [choice.function.name]
        else:
            mode, names = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        if unknown := [name for name in names if name not in by_name]:
            raise Refusal(f"tool_choice names {unknown[0]}, which is not among the tools", "tool_choice")
        if mode == "required" and not names:
            raise Refusal('tool_choice is "required", and there are no tools', "tool_choice")
        self.allowed = [by_name[name] for name in names]
        self.strict = [tool.function.name for tool in self.allowed if tool.function.strict]
        self.must_call = mode in ("required", "named")
        # Under a grammar, a weak model that may go on calling often never stops.
        several = mode == "auto" if body.parallel_tool_calls is None else body.parallel_tool_calls
        self.several_calls = several and mode != "named"

    def described(self) -> list[Json]:
        return [tool.model_dump() for tool in self.tools]

    def schemas(self) -> Json:
        schemas = {tool.function.name: tool.function.parameters for tool in self.allowed}
        checked_schema(schemas if self.must_call else {name: schemas[name] for name in self.strict})
        return schemas


def chat_settings(served: Served, body: ChatBody) -> tuple[Prompt, Json]:
    """The prompt, and the fields of the engine's request that only a chat has."""
    if body.top_logprobs and not body.logprobs:
        raise Refusal('top_logprobs needs "logprobs": true as well', "top_logprobs")
    offer = Offer(body)
    prompt = _prompt(served, body, offer, served.max_length)
    reading = _reading(served, body, offer, prompt)
    settings: Json = {"continues_text": False, "logprobs": body.top_logprobs if body.logprobs else None}
    return prompt, settings | ({"reading": reading, "schema": None} if reading else {})


def tokenize(served: Served, body: TokenizeBody) -> Json:
    """This and `detokenize` are as vLLM has them."""
    if (body.prompt is None) != bool(body.messages):
        raise Refusal("give either prompt or messages")
    vocabulary = served.engine.vocabulary
    if body.prompt is not None:
        tokens = vocabulary.encode(body.prompt, special=body.add_special_tokens is not False)
    elif body.add_special_tokens:
        raise Refusal("the chat template adds a chat's special tokens. Leave this out.", "add_special_tokens")
    else:
        prompt = _prompt(served, body, Offer(body), goes_on=body.add_generation_prompt)
        tokens = list(prompt.tokens) if isinstance(prompt, ImagePrompt) else prompt
    names = vocabulary.reader.convert_ids_to_tokens(tokens) if body.return_token_strs else None
    return {
        "count": len(tokens),
        "max_model_len": served.max_length,
        "tokens": tokens,
        "token_strs": names and [x.decode(errors="replace") if isinstance(x, bytes) else x for x in names],
    }


def detokenize(served: Served, body: DetokenizeBody) -> Json:
    count = len(served.engine.vocabulary.reader)
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < count:
        raise Refusal(f"each token must be an id from 0 to {count - 1:,}", "tokens")
    return {"prompt": served.engine.decode(body.tokens, special_tokens=True)}


def _prompt(
    served: Served, body: ChatBody, offer: Offer, most: int = MOST_TOKENS, goes_on: bool = True
) -> list[int] | ImagePrompt:
    if not served.chat_template:
        raise Refusal("the model has no chat template. Use /v1/completions, or serve it with another --tokenizer.")
    talk, variables = read_messages(body.messages), _variables(served, body)
    for place, turn in enumerate(talk):
        if isinstance(turn["content"], list) and not served.engine.takes_images:
            advice = 'the model reads only text, so each part must be {"type": "text", "text": ...}'
            raise Refusal(f"messages.{place}.content: {advice}", f"messages.{place}.content")
    vocabulary, markup = served.engine.vocabulary, served.markup
    vocabulary.check_chat(variables)
    talk, tools = arranged(markup, talk, offer.described(), variables)
    prompt = vocabulary.encode_chat(talk, tools or None, variables, most, goes_on)
    if body.reasoning_effort != "none" or not markup.reasoning or isinstance(prompt, ImagePrompt):
        return prompt
    if markup.stage_after(_text(served, prompt, END_TOKENS)) is Opening.REASONING:  # The template has no switch.
        prompt += vocabulary.encode(markup.reasoning.closing, special=False)
    return prompt


def _reading(served: Served, body: ChatBody, offer: Offer, prompt: list[int] | ImagePrompt) -> Reading | None:
    schema = None if offer.must_call else body.response_format.wanted_schema()
    is_free = not (offer.must_call or offer.strict or schema is not None) and len(offer.allowed) == len(offer.tools)
    if is_free and (template := served.response_template) and (not offer.tools or "tool_calls" in template["fields"]):
        arguments = template, _text(served, prompt, len(prompt)), offer.described(), offer.several_calls
        return Reading(partial(TemplateReader, *arguments))
    return reading_of(
        served.markup,
        _text(served, prompt, END_TOKENS),
        offer.schemas(),
        held=offer.strict,
        must_call=offer.must_call,
        schema=schema and checked_schema(schema),
        several_calls=offer.several_calls,
        streams=body.stream,
    )


def _text(served: Served, prompt: list[int] | ImagePrompt, last: int) -> str:
    tokens = prompt.tokens if isinstance(prompt, ImagePrompt) else prompt
    return served.engine.decode(tokens[-last:], special_tokens=True)


def _variables(served: Served, body: ChatBody) -> Json:
    if body.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise Refusal("messages and tools are fields of the request itself", "chat_template_kwargs")
    if (effort := body.reasoning_effort) is None:
        return body.chat_template_kwargs
    if effort != "none" and not served.markup.reasoning and "reasoning_effort" not in str(served.chat_template):
        raise Refusal('this model does not reason. Leave reasoning_effort out, or use "none".', "reasoning_effort")
    switches = dict.fromkeys(REASONING_SWITCHES, effort != "none")
    return {"reasoning_effort": effort, **switches, **body.chat_template_kwargs}

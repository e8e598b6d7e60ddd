"""From a request's messages and tools to the tokens of a prompt."""

import json
from contextlib import suppress
from itertools import groupby
from typing import Any

from attnrewrite.engine.engine import Engine
from attnrewrite.errors import InputError
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.hf.text import Message, message
from attnrewrite.serve import bodies
from attnrewrite.serve.refusals import Refusal
from attnrewrite.serve.served import Served
from attnrewrite.serve.tools import Offer

_SAMPLE_TOOL = bodies.Tool(function=bodies.Function(name="sample", description="A sample.")).model_dump()


def chat_prompt(served: Served, body: bodies.ChatBody, offer: Offer) -> list[int] | ImagePrompt:
    if not served.chat_template:
        raise Refusal("the model has no chat template. Use /v1/completions, or serve it with another --tokenizer.")
    for place, one in enumerate(body.messages):
        if isinstance(one.content, list) and not served.engine.takes_images:
            advice = 'the model reads only text, so each part must be {"type": "text", "text": ...}'
            raise Refusal(f"messages.{place}.content: {advice}", f"messages.{place}.content")
    talk, tools = [_for_template(one) for one in body.messages], offer.described()
    if (tools or any(one.tool_calls or one.role == "tool" for one in body.messages)) and not _shows_tools(
        served.engine
    ):
        talk, tools = _in_plain_words(talk, offer), []
    return served.engine.encode_chat(talk, tools or None, **_variables(served, body))


def _for_template(given: bodies.Message) -> Message:
    result = given.model_dump(exclude_none=True, exclude=set() if given.tool_calls else {"tool_calls"})
    if isinstance(given.content, list):
        return result
    return result | message("system" if given.role == "developer" else given.role, given.content or "")


def _variables(served: Served, body: bodies.ChatBody) -> dict[str, Any]:
    if body.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise Refusal("messages and tools are fields of the request itself", "chat_template_kwargs")
    if body.reasoning_effort is None:
        return body.chat_template_kwargs
    if "reasoning_effort" not in str(served.chat_template):
        raise Refusal("this model's chat template has no reasoning_effort. Leave it out.", "reasoning_effort")
    return {"reasoning_effort": body.reasoning_effort, **body.chat_template_kwargs}


def _shows_tools(engine: Engine) -> bool:
    talk = [message("user", "Hello")]
    with suppress(InputError):
        return engine.encode_chat(talk, [_SAMPLE_TOOL]) != engine.encode_chat(talk)
    return True  # The request's own talk will show what the template objects to.


def _in_plain_words(talk: list[Message], offer: Offer) -> list[Message]:
    """For a template that knows no tools, and would drop them and their calls in silence."""
    result = []
    for are_results, turns in groupby(talk, lambda turn: turn["role"] == "tool"):
        if are_results:  # As one turn, since many templates want the two sides to alternate.
            result.append(message("user", "\n".join(f"The function returned: {turn['content']}" for turn in turns)))
        else:
            result += map(_with_calls, turns)
    if offer.tools:
        lines = ["You can call these functions:", *(_json(tool["function"]) for tool in offer.described())]
        lines += ['Write a call as {"name": ..., "arguments": {...}}.'] if offer.forced else []
        opening, content = "\n".join([*lines, "", ""]), result[0]["content"]
        parts = isinstance(content, list)
        result[0]["content"] = [{"type": "text", "text": opening}, *content] if parts else opening + content
    return result


def _with_calls(turn: Message) -> Message:
    calls = [_json(call["function"]) for call in turn.pop("tool_calls", ())]
    if isinstance(turn["content"], list):
        return turn
    return turn | {"content": "\n".join(filter(None, [turn["content"], *calls]))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

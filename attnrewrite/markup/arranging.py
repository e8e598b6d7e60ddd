"""Puts a talk in a form in which the chat template shows all of it. Many drop in silence what they do not expect."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, product
from typing import Any

from attnrewrite.errors import InputError
from attnrewrite.hf.text import Message, message
from attnrewrite.markup.formats import PLAIN_CALLS, Markup
from attnrewrite.markup.messages import with_reasoning
from attnrewrite.markup.reader import MarkupReader, Patterns
from attnrewrite.markup.replies import read_whole
from attnrewrite.markup.samples import TOOLS

Talk = list[Message]
Tools = list[dict[str, Any]]
Arrangement = Callable[[Talk], Talk]

_LABEL = re.compile(r"zq\d+x\d*z")


def arranged(
    markup: Markup, talk: Talk, tools: Tools | None = None, variables: Mapping[str, Any] | None = None
) -> tuple[Talk, Tools]:
    """The messages and the tools to give to the template. `talk` is as `read_messages` gives it."""
    tools = tools or []
    shown = tools if markup.shows_tools else []
    arrange = _arrangement(markup, talk, TOOLS if shown else [], variables or {})
    result = arrange([_with_reasoning_apart(markup, turn) for turn in talk])
    if tools and (not shown or markup.calls is PLAIN_CALLS):
        lines = [] if shown else ["You can call these functions:", *(_json(tool["function"]) for tool in tools)]
        result[0] = _after(
            result[0], "\n".join([*lines, f"Answer in words, or write a call as {markup.calls.example()}"])
        )
    return result, shown


def _arrangement(markup: Markup, talk: Talk, tools: Tools, variables: Mapping[str, Any]) -> Arrangement:
    """The first under which the template shows every system message, call and result, and the text beside calls."""

    def finished(turns: Talk) -> Talk:
        return [_for_template(markup, turn) for turn in turns]

    has_tools = any(turn["role"] == "tool" or "tool_calls" in turn for turn in talk)
    systems = [place for place, turn in enumerate(talk) if turn["role"] == "system"]
    if not has_tools and not systems:
        return finished
    labelled, wanted = _labelled(talk[:2] if systems == [0] and not has_tools else talk)
    cause = "the chat template leaves out a call, a result or a system message of this talk"
    for_calls: list[Arrangement] = [list, _one_call_a_turn, _text_apart, _text_later, _in_plain_words]
    for_system: list[Arrangement] = [list, _system_first, _without_system]
    for calls, system in product(for_calls if has_tools else for_calls[:1], for_system):
        try:
            text = markup.render(finished(system(calls(labelled))), tools, **variables)
        except InputError as error:
            cause = str(error) if calls is system else cause
            continue
        if wanted <= set(_LABEL.findall(text)):
            return lambda turns: finished(system(calls(turns)))
    if has_tools:
        raise InputError(cause)
    return finished


def _labelled(talk: Talk) -> tuple[Talk, set[str]]:
    """The talk with a label in place of each text, and the labels that must be shown."""
    labelled, wanted = [], set()
    for number, turn in enumerate(talk):
        copy: Message = turn | {"content": f"zq{number}xz" if turn["content"] or turn["role"] == "tool" else ""}
        if "reasoning_content" in turn:
            copy["reasoning_content"] = "Hm."
        if turn["role"] in ("system", "tool") or "tool_calls" in turn:
            wanted.add(copy["content"])
        for index, call in enumerate(turn.get("tool_calls", ())):
            wanted.add(label := f"zq{number}x{index}z")
            name, arguments = call["function"]["name"], dict.fromkeys(call["function"]["arguments"], label)
            function = {"name": name if arguments else label, "arguments": arguments}
            copy["tool_calls"] = copy["tool_calls"] if index else []
            copy["tool_calls"].append(call | {"function": function})
        labelled.append(copy)
    return labelled, wanted - {""}


def _with_reasoning_apart(markup: Markup, turn: Message) -> Message:
    """A client may send reasoning back inside the content, where its marks would now be plain text."""
    if turn["role"] != "assistant" or not markup.reasoning or markup.reasoning.closing not in turn["content"]:
        return turn
    reply = read_whole(MarkupReader(Patterns(markup, {}), markup.stage_after("")), [turn["content"]])
    return {"reasoning_content": reply.reasoning} | turn | {"content": reply.content}


def _for_template(markup: Markup, turn: Message) -> Message:
    def own_id(given: str) -> str:
        is_taken = markup.takes_any_id or (len(given) == 9 and given.isalnum())
        return given if is_taken else hashlib.sha256(given.encode()).hexdigest()[:9]

    def own_call(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if markup.takes_arguments_as_text:
            function = function | {"arguments": _json(function["arguments"])}
        return call | {"id": own_id(call["id"]), "function": function}

    if "tool_call_id" in turn:
        turn = turn | {"tool_call_id": own_id(turn["tool_call_id"])}
    if "tool_calls" in turn:
        calls = list(map(own_call, turn["tool_calls"]))
        turn = turn | {"content": turn["content"] or markup.no_content, "tool_calls": calls}
    if turn["role"] == "assistant" and turn.get("reasoning_content") and markup.reasoning and markup.reasoning.key:
        turn = with_reasoning(turn, turn["reasoning_content"], markup.reasoning.key)
    return turn


def _one_call_a_turn(talk: Talk) -> Talk:
    """Each call is followed by its result."""
    result: Talk = []
    later: dict[str, Message] = {}
    for turn in talk:
        if turn["role"] != "tool":
            result += later.values()
            later = {}
        if "tool_calls" in turn:
            for index, call in enumerate(turn["tool_calls"]):
                key = f"{call['id']} {index}" if call["id"] in later else call["id"]
                later[key] = (message("assistant", "") if index else turn) | {"tool_calls": [call]}
        else:
            called = later.pop(turn.get("tool_call_id", ""), None)
            result += [called, turn] if called else [turn]
    return [*result, *later.values()]


def _text_apart(talk: Talk) -> Talk:
    """Text beside a call gets a turn of its own."""

    def parts(turn: Message) -> Talk:
        has_both = "tool_calls" in turn and turn["content"]
        return [message("assistant", turn["content"]), turn | {"content": ""}] if has_both else [turn]

    return [part for turn in _one_call_a_turn(talk) for part in parts(turn)]


def _text_later(talk: Talk) -> Talk:
    """For a template that takes one text of the assistant's for each of the user's. It comes after the calls."""
    result: Talk = []
    for is_answer, group in groupby(talk, lambda turn: turn["role"] in ("assistant", "tool")):
        turns = list(group)
        said = [turn["content"] for turn in turns if turn["role"] == "assistant" and turn["content"]]
        if not is_answer or not said:
            result += turns
            continue
        rest = [
            x if x["role"] == "tool" else x | {"content": ""} for x in turns if x["role"] == "tool" or "tool_calls" in x
        ]
        text = [message("assistant", "\n\n".join(said))]
        result += text + rest if turns[-1]["role"] == "tool" else rest + text
    return result


def _in_plain_words(talk: Talk) -> Talk:
    """Calls are JSON in the assistant's text, and results are the user's."""

    def plain(turn: Message) -> Message:
        if turn["role"] == "tool":
            return message("user", f"The function returned: {turn['content']}")
        if "tool_calls" not in turn:
            return turn
        calls = [_json(call["function"]) for call in turn["tool_calls"]]
        return message("assistant", "\n".join(filter(None, [turn["content"], *calls])))

    return list(_alternating(list(map(plain, talk))))


def _system_first(talk: Talk) -> Talk:
    texts = [turn["content"] for turn in talk if turn["role"] == "system"]
    return [message("system", "\n\n".join(texts))] * bool(texts) + [x for x in talk if x["role"] != "system"]


def _without_system(talk: Talk) -> Talk:
    return list(_alternating([turn | {"role": "user"} if turn["role"] == "system" else turn for turn in talk]))


def _alternating(talk: Sequence[Message]) -> Iterator[Message]:
    """Joins neighbouring turns of the user, since many templates want the two sides to alternate."""
    for is_user, group in groupby(talk, lambda turn: turn["role"] == "user"):
        turns = list(group)
        if not is_user or len(turns) == 1:
            yield from turns
        elif all(isinstance(turn["content"], str) for turn in turns):
            yield message("user", "\n\n".join(turn["content"] for turn in turns))
        else:
            yield {"role": "user", "content": [part for turn in turns for part in _parts(turn["content"], "\n\n")]}


def _after(turn: Message, text: str) -> Message:
    content = turn["content"] or ""
    return turn | {
        "content": [*_parts(text, "\n\n"), *content] if isinstance(content, list) else f"{text}\n\n{content}"
    }


def _parts(content: Any, after: str) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content + after}]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)

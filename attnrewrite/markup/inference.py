"""Works out a model's markup by rendering sample turns with its chat template, and comparing them."""

import json
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import regex

from attnrewrite.errors import InputError
from attnrewrite.hf.control_tokens import added_tokens, special_ids
from attnrewrite.hf.text import Message, message, render_chat
from attnrewrite.markup.formats import (
    ANY_NUMBER,
    ANY_WORD,
    CallFormat,
    Markup,
    Opening,
    Parameters,
    Reasoning,
    common_start,
    pattern,
    words,
)
from attnrewrite.markup.messages import with_reasoning
from attnrewrite.markup.reader import MarkupReader, Patterns
from attnrewrite.markup.replies import read_whole
from attnrewrite.markup.samples import (
    ANSWER,
    IDS,
    KEYS,
    NAMES,
    NUMBER,
    QUESTION,
    STRING,
    THOUGHT,
    TOOLS,
    Samples,
    calling,
    result,
    tool,
)

REASONING_SWITCHES = ("enable_thinking", "thinking")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "content")
_CLOSING_TAG = regex.compile(r"[<\[◁]/[\w:]{0,20}(?:think|thought|reason)\w{0,8}[>\]▷]", regex.IGNORECASE)
_TRIAL = {KEYS[0]: "A b, c", "zqkeyc": 3, "zqkeyd": {"a": [1.5, "x", True]}}
_TRIAL_TOOL = tool(NAMES[0], **{KEYS[0]: "string", "zqkeyc": "integer", "zqkeyd": "object"})
_VARYING = regex.compile("|".join([*IDS, *NAMES]))


def infer_markup(tokenizer: Any, template: str | None = None) -> Markup:
    """All but how tools are offered and called, which `with_tools` adds."""

    def render(talk: Sequence[Message], tools: Any, /, **variables: Any) -> str:
        return render_chat(tokenizer, talk, template, tools=tools or None, **variables)

    markup, samples = Markup(render, added_tokens(tokenizer), special_ids(tokenizer)), Samples(render)
    if not (source := template or getattr(tokenizer, "chat_template", None)):
        return markup
    markup = _with_way_of_calling(markup, samples)
    rendered, named = _rendered_reasoning(markup), _named_reasoning(" ".join([str(source), *markup.tokens]))
    opening = _answer_opening(samples, rendered or named)
    reasoning = rendered or _other_channels(markup, samples, opening) or named
    return replace(markup, reasoning=reasoning, answer_opening=opening)


def with_tools(markup: Markup, tokenizer: Any, ends: Collection[int] = ()) -> Markup:
    """`ends` are tokens that are known to end a reply."""
    if not getattr(tokenizer, "chat_template", None):
        return markup
    with suppress(InputError):
        markup = replace(markup, shows_tools=NAMES[0] in markup.render([message("user", QUESTION)], TOOLS))
    end_texts = [text for text, token in markup.tokens.items() if token in (*ends, tokenizer.eos_token_id)]
    return replace(markup, calls=_call_format(markup, end_texts) or markup.calls)


def _with_way_of_calling(markup: Markup, samples: Samples) -> Markup:
    arguments = {KEYS[0]: STRING}
    for as_text, content in product((False, True), ("", None)):
        given = json.dumps(arguments) if as_text else arguments
        text = samples.after_question(calling(given, content=content))
        if STRING in text and repr(arguments) not in text:
            markup = replace(markup, takes_arguments_as_text=as_text, no_content=content)
            break
    else:
        given, content = arguments, ""
    long = "call_" + "0" * 24
    takes_any_id = bool(samples.after_question(calling(given, content=content, ids=(long,)), result(long)))
    return replace(markup, takes_any_id=takes_any_id)


def _rendered_reasoning(markup: Markup) -> Reasoning | None:
    """From a template that writes the reasoning of a message. Some do so only before a call."""
    samples = Samples(markup.render, dict.fromkeys(REASONING_SWITCHES, True))
    prompt = samples.prompt()
    call = calling("{}" if markup.takes_arguments_as_text else {}, content=markup.no_content)
    for key in _REASONING_KEYS:
        found = []
        for turn, follower in ((message("assistant", ANSWER), ANSWER), (call, NAMES[0])):
            text = samples.after_question(with_reasoning(turn, THOUGHT, key))
            before, _, after = text.partition(THOUGHT)
            if follower in after and "'type'" not in before:  # That is a list of parts, printed as it is.
                unreasoned = samples.after_question(turn).partition(follower)[0]
                found.append((before, after.partition(follower)[0], unreasoned))
        if not found:
            continue
        before, between, unreasoned = found[0]
        start = prompt if before.startswith(prompt) else common_start(unreasoned, before)
        opening = before.removeprefix(start).strip() or "".join(words(before.rstrip())[-1:])
        if len(found) == 2:
            closing = common_start(between, found[1][1])
        else:
            closing = between.rstrip().removesuffix(unreasoned.removeprefix(start).strip()).strip() or between
        if opening and closing.strip():
            return Reasoning(opening, closing.strip(), key)
    return None


def _named_reasoning(text: str) -> Reasoning | None:
    """From a pair of tags such as <think> and </think>, which the template mentions or the tokenizer has."""
    closings = (found for found in _CLOSING_TAG.findall(text) if found.replace("/", "") in text)
    return next((Reasoning(closing.replace("/", ""), closing) for closing in closings), None)


def _answer_opening(samples: Samples, reasoning: Reasoning | None) -> str:
    prompt, (before, answer, _) = samples.prompt(), samples.answer().partition(ANSWER)
    if not (answer and prompt and before.startswith(prompt)):
        return ""
    opening = before.removeprefix(prompt)
    return (reasoning.without_empty_block(opening) if reasoning else opening).lstrip()


def _other_channels(markup: Markup, samples: Samples, opening: str) -> Reasoning | None:
    """Where an answer is in a channel that a word between two tokens names, the other channels are not the answer."""
    match words(opening.strip()):
        case [first, name, last] if name.isalpha() and {first, last} <= markup.tokens.keys():
            both = samples.after_question(message("assistant", THOUGHT), message("assistant", ANSWER))
            closing = both.partition(THOUGHT)[2].partition(opening)[0].strip()
            return Reasoning(first + ANY_WORD + last, closing) if closing and ANSWER not in closing else None
    return None


class _Unreadable(Exception):
    pass


def _call_format(markup: Markup, ends: Sequence[str]) -> CallFormat | None:
    """None unless a call that the template writes is read back as it was given. `ends` end a reply."""
    replies = _Replies(markup, ends)
    try:
        found = _with_ends(replies, _as_json(replies) or _as_parameters(replies))
    except _Unreadable:
        return None
    patterns = Patterns(replace(markup, calls=found), {NAMES[0]: _TRIAL_TOOL["function"]["parameters"]})
    reply = read_whole(MarkupReader(patterns, Opening.ANSWER), replies.of(_TRIAL).removesuffix(found.end_token or ""))
    return found if not reply.content and reply.calls == [(NAMES[0], _TRIAL)] else None


class _Replies:
    """What a model would have to write for the template to make the same text of its calls."""

    def __init__(self, markup: Markup, ends: Sequence[str]) -> None:
        self.markup, self.samples = markup, Samples(markup.render)
        self._prompt, (self._before_answer, _, closing) = self.samples.prompt(), self.samples.answer().partition(ANSWER)
        tokens = [word for word in words(closing) if word in markup.tokens]
        self._end = regex.compile("|".join(map(regex.escape, [*ends, *tokens[:2], closing.strip() or "\2"])))

    def turn(self, *arguments: Any, content: str | None = None) -> dict[str, Any]:
        given = map(json.dumps, arguments) if self.markup.takes_arguments_as_text else arguments
        return calling(*given, content=content or self.markup.no_content)

    def unended(self, *arguments: Any) -> str:
        text = self.samples.after_question(self.turn(*arguments))
        is_prompted = text.startswith(self._prompt) and self._before_answer.startswith(self._prompt)
        text = text.removeprefix(self._prompt if is_prompted else common_start(self._before_answer, text))
        return self.markup.reasoning.without_empty_block(text) if self.markup.reasoning else text

    def of(self, *arguments: Any) -> str:
        text = self.unended(*arguments)
        end = self._end.search(text, max(text.find(NAMES[0]), 0))
        return text[: end.start() if end else None].strip()


def _around(text: str, *parts: Any) -> list[str]:
    """The marks before, between and after the parts."""
    marks = []
    for part in parts:
        mark, found, text = text.partition(str(part))
        if not found:
            raise _Unreadable
        marks.append(mark)
    return [regex.sub(r"(?<![\w|▁])\d(?![\w|▁])", ANY_NUMBER, _VARYING.sub(ANY_WORD, x)) for x in (*marks, text)]


def _separator(text: str, *parts: Any) -> str | None:
    """What follows the parts of a first call, up to the second's name."""
    return _around(text, *parts, NAMES[1])[-2] if NAMES[1] in text else None


def _as_json(replies: _Replies) -> CallFormat | None:
    arguments = {KEYS[0]: STRING}
    if not (found := regex.search(pattern(json.dumps(arguments)), one := replies.of(arguments))):
        return None
    opening, middle, closing = _around(one, NAMES[0], found[0])
    return CallFormat(opening, middle, _separator(replies.of(arguments, arguments), NAMES[0], found[0]), closing)


def _as_parameters(replies: _Replies) -> CallFormat:
    name, (key, other) = NAMES[0], KEYS
    numbers = dict.fromkeys(KEYS, NUMBER)
    opening, first, to_value, between, _, rest = _around(replies.of(numbers), name, key, NUMBER, other, NUMBER)
    *_, to_string, after_string, _ = _around(replies.of({key: STRING, other: NUMBER}), name, key, STRING, other)
    following = _separator(replies.of(numbers, numbers), name, other, NUMBER)
    quote = after_string.removesuffix(between)
    end = rest[:1] if quote else common_start(rest, rest if following is None else following).rstrip()
    closing = rest.removeprefix(end)
    none = _around(replies.of({}), name)[1].removesuffix(closing)
    if not end.strip() or not between.strip():
        raise _Unreadable
    parameters = Parameters(first, to_value, to_string, quote, between, end, none)
    return CallFormat(opening, "", following and following.removeprefix(end), closing, parameters)


def _with_ends(replies: _Replies, found: CallFormat) -> CallFormat:
    """Adds what opens a call after text, and the token that ends the reply if it is not the usual one."""
    markup, arguments = replies.markup, {KEYS[0]: STRING}
    with_text = replies.samples.after_question(replies.turn(arguments, content=ANSWER)).partition(ANSWER)[2]
    if NAMES[0] in with_text and (other := _around(with_text, NAMES[0])[0].strip()) not in ("", found.opening):
        found = replace(found, other_openings=(other,))
    whole = replies.unended(arguments).strip()
    if whole != replies.of(arguments):
        return found
    last = "".join(words(found.closing)[-1:])
    if markup.tokens.get(last) in markup.special and last not in (found.separator or ""):
        return replace(found, closing=found.closing.removesuffix(last), end_token=last)
    before_result = replies.samples.after_question(replies.turn(arguments), result()).partition(whole)[2]
    first = "".join(words(before_result.lstrip())[:1])
    return replace(found, end_token=first) if markup.tokens.get(first) in markup.special else found

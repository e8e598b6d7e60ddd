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
from attnrewrite.hf.text import Message, apply_template, message
from attnrewrite.markup.call_inference import infer_calls
from attnrewrite.markup.formats import ANY_WORD, Markup, Reasoning, common_start, words
from attnrewrite.markup.messages import with_reasoning
from attnrewrite.markup.samples import ANSWER, KEYS, NAMES, QUESTION, STRING, THOUGHT, TOOLS, Samples, calling, result

REASONING_SWITCHES = ("enable_thinking", "thinking")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "content")
_CLOSING_TAG = regex.compile(r"[<\[◁]/[\w:]{0,20}(?:think|thought|reason)\w{0,8}[>\]▷]", regex.IGNORECASE)


def infer_markup(tokenizer: Any, template: str | None = None) -> Markup:
    """All but how tools are offered and called, which `with_tools` adds."""

    def render(talk: Sequence[Message], tools: Any, /, goes_on: bool = True, **variables: Any) -> str:
        options = variables | {"tools": tools or None, "add_generation_prompt": goes_on, "tokenize": False}
        return str(apply_template(tokenizer, talk, template, **options))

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
    return replace(markup, calls=infer_calls(markup, end_texts) or markup.calls)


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

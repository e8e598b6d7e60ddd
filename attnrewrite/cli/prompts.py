"""`generate --prompts`: from a file of JSON lines to a line of JSON for each."""

import json
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnrewrite.cli.console import note, progress, stderr, write
from attnrewrite.engine.requests import Answer, Request
from attnrewrite.errors import ContextOverflow, Error, InputError
from attnrewrite.hf.control_tokens import ControlTokens
from attnrewrite.hf.text import Message, encode, encode_chat, message
from attnrewrite.markup.arranging import arranged
from attnrewrite.markup.inference import infer_markup
from attnrewrite.markup.messages import read_messages
from attnrewrite.markup.reading import reading_after
from attnrewrite.support.files import parse_object, read_text
from attnrewrite.support.image_files import has_only_text
from attnrewrite.support.limits import MOST_PROMPT_LENGTH

if TYPE_CHECKING:
    from attnrewrite.engine.answering import Prepared
    from attnrewrite.engine.engine import Engine

_VERSION = 1
_KEYS = ("prompt", "messages", "id")


@dataclass(frozen=True)
class Line:
    place: str
    number: int
    content: dict[str, Any]
    talk: list[Message]
    """Its messages, or its prompt as the user's."""


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise InputError(f"{place}: {error}") from None


def read_prompts(path: Path, raw: bool) -> list[Line]:
    lines = []
    # Not splitlines, which also splits at characters that JSON may hold as they are.
    for number, text in enumerate(read_text(path, "the prompts file").split("\n"), 1):
        # Files that were joined have a byte-order mark at the start of each.
        if text := text.removeprefix("\ufeff").rstrip():
            content = parse_object(text, place := f"{path}, line {number}")
            with _blaming(place):
                lines.append(Line(place, number, content, _talk_of(content, raw)))
    if not lines:
        raise InputError(f'{path} holds no prompts. Write one on each line, as in {{"prompt": "Hello"}}.')
    return lines


def _talk_of(content: dict[str, Any], raw: bool) -> list[Message]:
    for key in content:
        if key not in _KEYS:
            raise InputError(f'the key {key[:50]!r} is not known. A line takes "prompt" or "messages", and an "id".')
    if ("prompt" in content) == ("messages" in content):
        raise InputError('give either "prompt" or "messages"')
    if type(content.get("id", "")) not in (str, int):
        raise InputError('"id" must be a string or a whole number')
    if "messages" in content:
        if raw:
            raise InputError(
                '"messages" need the chat template, which --raw turns off. Drop --raw, or give a "prompt".'
            )
        if not has_only_text(talk := read_messages(content["messages"])):
            raise InputError("the messages of a prompts file can hold only text")
    elif not isinstance(content["prompt"], str) or not content["prompt"].strip():
        raise InputError('"prompt" must be a string that is not empty')
    else:
        talk = [message("user", content["prompt"])]
    if (length := sum(len(turn["content"]) for turn in talk)) > MOST_PROMPT_LENGTH:
        raise InputError(f"the prompt has {length:,} characters; use at most {MOST_PROMPT_LENGTH:,}")
    return talk


def encoded(lines: list[Line], tokenizer: Any, raw: bool) -> list[Request]:
    """As for a single prompt, the text goes through the chat template if there is one."""
    is_chat = not raw and getattr(tokenizer, "chat_template", None)
    control, markup = (ControlTokens(tokenizer), infer_markup(tokenizer)) if is_chat else (None, None)

    def request(line: Line) -> Request:
        with _blaming(line.place):
            if control and markup:
                tokens = encode_chat(control, arranged(markup, line.talk)[0])
                return Request(tokens, continues_text=False, reading=reading_after(markup, tokenizer, tokens))
            if "messages" in line.content:
                raise InputError('this model has no chat template. Give a "prompt" in place of "messages".')
            return Request(encode(tokenizer, line.content["prompt"]))

    return list(map(request, lines))


def answer_lines(engine: "Engine", lines: list[Line], requests: list[Request]) -> None:
    """Checks every line, and then writes a line of JSON for each. One that fails on the way stops no other."""
    prepared = [_prepared(engine, line, request) for line, request in zip(lines, requests, strict=True)]
    failures = []
    with progress() as update, closing(engine.try_generate(prepared)) as outcomes:
        update("Answering", 0, len(lines))
        for done, (line, outcome) in enumerate(zip(lines, outcomes, strict=True), 1):
            if isinstance(outcome, Exception):
                if not engine.alive:
                    raise outcome
                failures.append(f"line {line.number}: {outcome}")
            _write(_record(line, outcome))
            update("Answering", done, len(lines))
    if failures:
        raise Error(f"{len(failures):,} of {len(lines):,} prompts failed. The first was {failures[0]}")


def _prepared(engine: "Engine", line: Line, request: Request) -> "Prepared":
    with _blaming(line.place):
        try:
            return engine.prepare(request)
        except ContextOverflow as error:
            sizes = f"the prompt has {len(request.prompt):,} tokens, and --max-new-tokens is {request.max_tokens:,}"
            raise ContextOverflow(f"{sizes}: {error}") from None


def _record(line: Line, outcome: Answer | Exception) -> dict[str, Any]:
    record = {"version": _VERSION, "line": line.number} | ({"id": line.content["id"]} if "id" in line.content else {})
    if isinstance(outcome, Exception):
        return record | {"error": str(outcome)}
    return record | {
        "text": outcome.text,
        "finish_reason": outcome.finish_reason,
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": len(outcome.tokens),
        "cached_tokens": outcome.cached_tokens,
        **({"reasoning_content": outcome.reasoning} if outcome.reasoning else {}),
    }


def _write(record: dict[str, Any]) -> None:
    if sys.stdout.isatty() and stderr.is_terminal:  # Only the bar's own console can write above it.
        note(json.dumps(record, ensure_ascii=False), style="none")
    else:
        write(json.dumps(record) + "\n")

"""How the reply to one request is read, and what it is held to."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from attnrewrite.markup.formats import Markup
from attnrewrite.markup.grammar import call_grammar, reply_grammar, split_at_tokens
from attnrewrite.markup.reader import MarkupReader, Patterns
from attnrewrite.markup.replies import Reader
from attnrewrite.markup.response_templates import TemplateReader
from attnrewrite.markup.schemas import Schema

END_TOKENS = 64
"""The end of a prompt that tells whether it has opened the reasoning."""


@dataclass(frozen=True)
class Reading:
    reader: Callable[..., Reader]
    """Makes one. If there are `strict` tools, it takes `admits`."""
    dropped: frozenset[int] = frozenset()
    """The special tokens that the reader does not get."""
    ends: tuple[int, ...] = ()
    """Further tokens that end the reply."""
    grammar: str | None = None
    strict: Collection[str] = ()
    """If there are any, the grammar holds only from the name of one of these tools to the end of its call."""
    pieces: Callable[[str], list[str | int]] = lambda text: [text]
    """Gives a text with its added tokens as ids."""


def reading_of(
    markup: Markup,
    prompt: str,
    tools: Mapping[str, Schema] | None = None,
    *,
    held: Collection[str] = (),
    must_call: bool = False,
    schema: Schema | None = None,
    several_calls: bool = True,
    streams: bool = False,
) -> Reading | None:
    """None if the reply is plain text. `prompt` is the prompt's end, and `held` names the tools that are strict."""
    if not (tools := tools or {}) and not markup.marks_answers:
        return None
    stage, grammar, strict = markup.stage_after(prompt), None, held
    if must_call or schema is not None:
        # A schema that nobody asked to enforce may have keywords that cannot be.
        is_loose = not must_call and markup.calls.parameters is None
        schemas = {name: {} if is_loose and name not in held else own for name, own in tools.items()}
        grammar, held, strict = reply_grammar(markup, stage, schema, schemas, several_calls), tools, ()
    elif held:
        grammar = call_grammar(markup, {name: tools[name] for name in held})
    options = {"streams": streams, "several_calls": several_calls, "is_verbatim": schema is not None, "held": held}
    marks = [markup.answer_opening, markup.reasoning and astuple(markup.reasoning), tools and astuple(markup.calls)]
    kept = {token for text, token in markup.tokens.items() if _is_among(text, marks)}
    ends = (markup.tokens[markup.calls.end_token],) if tools and markup.calls.end_token else ()
    reader = partial(MarkupReader, Patterns(markup, tools), stage, **options)  # type: ignore[arg-type]
    return Reading(reader, markup.special - kept, ends, grammar, strict, partial(_pieces, markup))


def reading_after(markup: Markup, tokenizer: Any, prompt: Sequence[int]) -> Reading | None:
    """For a reply with no tools and no schema. A tokenizer's response template comes first."""
    if template := getattr(tokenizer, "response_template", None):
        return Reading(partial(TemplateReader, template, tokenizer.decode(prompt), []))
    return reading_of(markup, tokenizer.decode(prompt[-END_TOKENS:]))


def _is_among(text: str, marks: object) -> bool:
    if isinstance(marks, list | tuple):
        return any(_is_among(text, mark) for mark in marks)
    return isinstance(marks, str) and text in marks


def _pieces(markup: Markup, text: str) -> list[str | int]:
    return [markup.tokens.get(piece, piece) for piece in split_at_tokens(markup, text) if piece]

"""What is known of a model's markup, as marks: the text that its chat template writes around each part of a reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import regex

from attnrewrite.hf.text import shared_start

ANY_WORD, ANY_NUMBER = "\0", "\1"
"""In a mark, these stand for what varies, such as a call's id and its number."""

SPACE = r"\s{0,32}"
_WORDS = regex.compile(r"\s+|<[^<>\s]*>|\[/?[A-Z_]+\]|\w+|.", regex.DOTALL)
_WILDCARDS = {ANY_WORD: r"[\w.:-]{1,128}", ANY_NUMBER: r"\d{1,4}"}


def words(mark: str) -> list[str]:
    """A tag is one word, and so is a run of white space."""
    return list(_WORDS.findall(mark))


def common_start(first: str, second: str) -> str:
    """In whole words."""
    return "".join(words(first)[: shared_start(words(first), words(second))])


def word_patterns(mark: str) -> list[str]:
    return [_WILDCARDS.get(word) or regex.escape(word) for word in words(mark) if word.strip()]


def pattern(mark: str) -> str:
    """Matches the mark however it is spaced, since models are not as regular as their templates."""
    return SPACE.join(word_patterns(mark))


def any_part(patterns: list[str]) -> str:
    """Matches those of the words that are there, in their order."""
    return "".join(f"(?:{SPACE}{word})?+" for word in patterns)


@dataclass(frozen=True)
class Parameters:
    """The marks of arguments that are not JSON: `first KEY to_value VALUE between KEY to_string STRING quote end`."""

    first: str
    to_value: str
    to_string: str
    quote: str
    """What closes a string, if values are literals as in `f(a="x", b=1)`. If they are bare text between tags, ""."""
    between: str
    end: str
    none: str
    """Stands for all of them in a call with no arguments."""

    @property
    def after_value(self) -> str:
        return common_start(self.between, self.end).rstrip()


@dataclass(frozen=True)
class CallFormat:
    """`opening NAME middle ARGUMENTS separator NAME middle ARGUMENTS closing`."""

    opening: str
    middle: str
    separator: str | None
    """None if a reply has one call at most."""
    closing: str
    parameters: Parameters | None = None
    """None if the arguments are a JSON object."""
    other_openings: tuple[str, ...] = ()
    end_token: str | None = None
    """Ends a reply that has calls, where the usual tokens do not."""

    def example(self) -> str:
        tags = self.parameters
        arguments = f"{tags.first}KEY{tags.to_string}VALUE{tags.quote}{tags.end}" if tags else "{...}"
        text = f"{self.opening}NAME{self.middle}{arguments}{self.closing}".strip()
        return text.replace(ANY_WORD, "ID").replace(ANY_NUMBER, "0")


PLAIN_CALLS = CallFormat(
    '{"name":"',
    '","arguments":',
    '}\n{"name":"',
    "}",
    other_openings=tuple(f'{tag}{bracket}{{"name":"' for tag in ("", "<tool_call>") for bracket in ("", "[")),
)
"""For a model whose template writes no calls that we can read. The prompt asks for it in words."""


@dataclass(frozen=True)
class Reasoning:
    opening: str
    closing: str
    key: str | None = None
    """Where the template takes it in a message. "content" is a part of type `thinking`."""

    def without_empty_block(self, reply: str) -> str:
        """Some templates start every reply with one. The prompt may have opened it."""
        return str(regex.sub(rf"\A\s*(?:{pattern(self.opening)})?\s*{pattern(self.closing)}", "", reply))


class Opening(Enum):
    """Where a prompt leaves the reply."""

    MAY_REASON = auto()
    REASONING = auto()
    ANSWER = auto()


@dataclass(frozen=True)
class Markup:
    render: Callable[..., str]
    """From messages, tools and the template's variables to the text of a prompt."""
    tokens: Mapping[str, int] = field(default_factory=dict)
    """The tokenizer's added tokens."""
    special: frozenset[int] = frozenset()
    reasoning: Reasoning | None = None
    answer_opening: str = ""
    calls: CallFormat = PLAIN_CALLS
    shows_tools: bool = False
    takes_arguments_as_text: bool = False
    takes_any_id: bool = True
    no_content: str | None = ""
    """What the template takes as the content of a message that only has calls."""

    @property
    def marks_answers(self) -> bool:
        return bool(self.reasoning or self.answer_opening)

    def stage_after(self, prompt: str) -> Opening:
        def ends_with(mark: str) -> bool:
            return bool(mark and regex.search(rf"{pattern(mark)}\s*\Z", prompt[-256:]))

        # The closing mark alone says nothing, since it may be the very text that prompts a reply.
        if not (marks := self.reasoning) or ends_with(marks.opening + marks.closing) or ends_with(self.answer_opening):
            return Opening.ANSWER
        return Opening.REASONING if ends_with(marks.opening) else Opening.MAY_REASON

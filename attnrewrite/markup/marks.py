"""A mark is the text that a chat template writes around a part of a reply."""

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

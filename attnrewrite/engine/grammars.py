"""Keeps an answer within a JSON schema, through llguidance."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnrewrite.errors import Error, InputError

_LONGEST_CAUSE = 300


class Grammar:
    """How far one answer has come in its schema."""

    def __init__(self, matcher: Any, width: int) -> None:
        self._matcher = matcher
        self._width = width

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._width)

    @property
    def is_finished(self) -> bool:
        """Whether nothing can follow."""
        return bool(self._matcher.is_stopped())

    def allowed(self, ends: Sequence[int]) -> NDArray[np.bool_]:
        """For each token, whether it may come next. The `ends` may once the JSON is whole."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._width, bitorder="little").view(np.bool_)
        allowed[list(ends)] = self._matcher.is_accepting()
        return allowed

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise Error(f"the schema could not be followed: {_cause(self._matcher)}. Try a simpler one.")


class Grammars:
    """Compiles schemas for one tokenizer, and logits of one width."""

    def __init__(self, tokenizer: Any, width: int) -> None:
        self._tokenizer = tokenizer
        self._width = width
        self._tokens: Any = None
        self._indexing = threading.Lock()

    def compile(self, schema: Mapping[str, Any]) -> Grammar:
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise InputError("a schema needs the extra `serve`: pip install 'attnrewrite[serve]'") from None
        tokens = self._indexed_tokens()
        try:
            # Given free white space, a small model may write nothing else.
            source = LLMatcher.grammar_from_json_schema(dict(schema), overrides={"whitespace_flexible": False})
        except ValueError as error:
            raise InputError(f"the schema is not usable: {error}") from None
        matcher = LLMatcher(tokens, source, log_level=0)
        matcher.compute_bitmask()  # Some schemas fail only here.
        if matcher.is_error():
            raise InputError(f"the schema is not usable: {_cause(matcher)}")
        return Grammar(matcher, self._width)

    def _indexed_tokens(self) -> Any:
        """This takes about a second, so it waits for the first schema."""
        from llguidance.hf import from_tokenizer

        with self._indexing:
            if self._tokens is None:
                try:
                    self._tokens = from_tokenizer(self._tokenizer, max(self._width, len(self._tokenizer)))
                except ValueError as error:
                    raise InputError(f"a schema cannot be used with this model's tokenizer: {error}") from None
            return self._tokens


def _cause(matcher: Any) -> str:
    return " ".join(matcher.get_error().partition("<state>")[0].split())[:_LONGEST_CAUSE].rstrip(".")

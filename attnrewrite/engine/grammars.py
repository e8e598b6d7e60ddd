"""Keeps an answer within a grammar, such as a JSON schema's, through llguidance."""

import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attnrewrite.errors import Error, InputError
from attnrewrite.support.limits import MOST_SCHEMA_SECONDS

_LONGEST_CAUSE = 300
_TRIAL = Path(__file__).with_name("grammar_trial.py")
_TRIAL_PATIENCE = 30 * MOST_SCHEMA_SECONDS
"""By the clock. The trial limits its own processor time, which a busy machine does not change."""


class Grammar:
    """How far one answer has come in its grammar."""

    def __init__(self, matcher: Any, tokens: Any, width: int) -> None:
        self._matcher, self._tokens, self._width = matcher, tokens, width

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._tokens, self._width)

    @property
    def is_whole(self) -> bool:
        return bool(self._matcher.is_accepting())

    @property
    def is_finished(self) -> bool:
        """Whether nothing can follow."""
        return bool(self._matcher.is_stopped())

    def allowed(self, ends: list[int], stops: list[int]) -> NDArray[np.bool_]:
        """For each token, whether it may come next.

        The `ends` may once the text is whole. Until then, those that are also `stops` are text like any other.
        """
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        allowed = np.unpackbits(bits, count=self._width, bitorder="little").view(np.bool_)
        fitting = allowed[stops]
        allowed[ends] = self.is_whole
        allowed[stops] |= fitting
        return allowed

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def takes(self, pieces: Sequence[str | int]) -> bool:
        """Adds text and tokens that were written without it, and says whether they fit."""
        tokens = [
            x for piece in pieces for x in (self._tokens.greedy_tokenize(piece) if isinstance(piece, str) else [piece])
        ]
        return bool(self._matcher.consume_tokens(tokens))

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(
                f"the schema could not be followed: {_cause(self._matcher.get_error())}. Try a simpler one."
            )


class Grammars:
    """Compiles grammars for one tokenizer, and logits of one width."""

    def __init__(self, tokenizer: Any, width: int) -> None:
        self._tokenizer = tokenizer
        self._width = width
        self._tokens: Any = None
        self._indexing = threading.Lock()
        self._latest: tuple[str, Grammar] | None = None
        """The prompts of one request, and the turns of an agent, have the same grammar."""

    def compile(self, source: str) -> Grammar:
        """Answers use copies of the result."""
        if (latest := self._latest) is None or latest[0] != source:
            latest = self._latest = source, self._compile(source)
        return latest[1]

    def _compile(self, source: str) -> Grammar:
        try:
            from llguidance import LLMatcher
        except ImportError:
            raise InputError("a schema needs the extra `serve`: pip install 'attnrewrite[serve]'") from None
        tokens = self._indexed_tokens()
        if fault := _fault_of(source, tokens.vocab_size):
            raise InputError(f"the schema is not usable: {fault}")
        matcher = LLMatcher(tokens, source, log_level=0)
        matcher.compute_bitmask()  # Some schemas fail only here.
        if matcher.is_error():
            raise InputError(f"the schema is not usable: {_cause(matcher.get_error())}")
        return Grammar(matcher, tokens, self._width)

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


@lru_cache(256)
def _fault_of(source: str, vocabulary: int) -> str:
    """What goes wrong with the grammar in a process that can be lost, or ""."""
    command = [sys.executable, "-P", str(_TRIAL), str(MOST_SCHEMA_SECONDS), str(vocabulary)]
    # In a group of its own, a Ctrl-C that is meant for us does not end it.
    options: dict[str, Any] = {"process_group": 0, "env": os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}}
    try:
        done = subprocess.run(command, input=source.encode(), capture_output=True, timeout=_TRIAL_PATIENCE, **options)
    except subprocess.TimeoutExpired:
        raise InputError("the schema could not be compiled in time. Try again, or try a simpler one.") from None
    if done.returncode == 1:  # Python's own failure, before the trial began.
        raise Error(f"schemas cannot be checked here: {done.stderr.decode(errors='replace').strip()[-_LONGEST_CAUSE:]}")
    if done.returncode:
        return "it is too wide or too deep to compile. Use fewer properties, or shorter chains of references."
    return _cause(done.stdout.decode())


def _cause(error: str) -> str:
    return " ".join(error.partition("<state>")[0].split())[:_LONGEST_CAUSE].rstrip(".")

"""Chooses one answer's tokens: the penalties, the biases and the schema first, and then the sampler."""

import numpy as np
import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from attnrewrite.engine.grammars import Grammar
from attnrewrite.engine.requests import Request
from attnrewrite.engine.sampling import Scores
from attnrewrite.engine.settings import Processor, Settings


class Chooser:
    def __init__(
        self, request: Request, prompt: list[int], max_tokens: int, settings: Settings, grammar: Grammar | None
    ) -> None:
        self._request = request
        self.grammar = grammar
        """That which holds now."""
        self.has_ended = False
        """Whether the latest token ends the answer, and so is no part of it."""
        self._ends = settings.ending(request).tokens
        self._stops = [token for token in request.stop_tokens if token in self._ends]
        self._random = np.random.default_rng(None if request.seed is None else request.seed % 2**64)
        self._history = _Tokens(prompt)
        self._said: set[int] = set()
        self._bias: Scores | None = None
        """What is added to the logits. It is made at the first token, since waiting requests are many."""
        self._fixed_bias = {**request.logit_bias, **dict.fromkeys(set(settings.unusable) - set(self._ends), -np.inf)}
        own: list[Processor] = []
        if self._fixed_bias or request.presence_penalty or request.frequency_penalty:
            own.append(self._biased)
        if grammar is not None or (request.reading and request.reading.strict):
            own.append(self._masked)
        self._processors, self._sampler = settings.choosing(request, self._history.tensor(), max_tokens, own)
        # A token is penalised once however often it has come, so that penalty is shown each token once.
        penalises = any(isinstance(each, RepetitionPenaltyLogitsProcessor) for each in self._processors)
        self._seen = set(prompt if penalises else ())
        self._distinct = _Tokens(list(self._seen))

    def choose(self, logits: Tensor) -> int:
        """The next token, after these logits [1, vocabulary], which are left as they are."""
        scores = logits.to("cpu", torch.float32, copy=bool(self._processors))
        for processor in self._processors:
            tokens = self._distinct if isinstance(processor, RepetitionPenaltyLogitsProcessor) else self._history
            scores = processor(tokens.tensor(), scores)
        token = self._sampler.choose(scores.numpy()[0], self._random)
        self._remember(token)
        return token

    def _biased(self, _: Tensor, scores: Tensor) -> Tensor:
        if self._bias is None:
            self._bias = np.zeros(scores.shape[1], np.float32)
            self._bias[list(self._fixed_bias)] = list(self._fixed_bias.values())
        return scores + torch.from_numpy(self._bias)

    def _remember(self, token: int) -> None:
        self._history.append(token)
        if token not in self._seen:
            self._seen.add(token)
            self._distinct.append(token)
        if self._bias is not None:
            presence = 0 if token in self._said else self._request.presence_penalty
            self._bias[token] -= presence + self._request.frequency_penalty
            self._said.add(token)
        self.has_ended = token in self._ends and (self.grammar is None or self.grammar.is_whole)
        if self.grammar is not None and not self.has_ended:
            self.grammar.add(token)

    def _masked(self, _: Tensor, scores: Tensor) -> Tensor:
        if self.grammar is None:
            return scores
        return scores.where(torch.from_numpy(self.grammar.allowed(self._ends, self._stops)), -torch.inf)


class _Tokens:
    """A list that is also a tensor, with no copy for each token."""

    def __init__(self, tokens: list[int]) -> None:
        self._room = np.array(tokens, np.int64)
        self._length = len(tokens)

    def append(self, token: int) -> None:
        if self._length == len(self._room):
            self._room = np.pad(self._room, (0, self._length + 64))
        self._room[self._length] = token
        self._length += 1

    def tensor(self) -> Tensor:
        return torch.from_numpy(self._room[None, : self._length])

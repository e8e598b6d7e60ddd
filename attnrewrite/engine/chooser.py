"""Chooses one answer's tokens: the penalties, the biases and the schema first, and then the sampler."""

from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor

from attnrewrite.engine import device_sampling
from attnrewrite.engine.device_sampling import Choice, Row, SampledRows
from attnrewrite.engine.grammars import Grammar
from attnrewrite.engine.requests import Logprob, Request
from attnrewrite.engine.sampling import Scores, check_logprob, check_peak, logprobs_of, noise_for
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
        self.chosen = deque[Choice]()
        """What a card has made of the latest `rows`."""
        self._ends = settings.ending(request).tokens
        self._stops = [token for token in request.stop_tokens if token in self._ends]
        self._random = np.random.default_rng(None if request.seed is None else request.seed % 2**64)
        self._noise = deque[Scores]()
        """For the next tokens. That of a rejected draft stays, so that drafts change no draw."""
        self._history = _Growing(prompt)
        self._said: set[int] = set()
        bias = {**request.logit_bias, **dict.fromkeys(set(settings.unusable) - set(self._ends), -np.inf)}
        self._biased_tokens, self._biases = _Growing(list(bias)), _Growing(list(bias.values()), np.float32)
        self._bias_places = {token: place for place, token in enumerate(bias)}
        self._counts_tokens = bool(request.presence_penalty or request.frequency_penalty)
        self._has_grammars = grammar is not None or bool(request.reading and request.reading.strict)
        own: list[Processor] = [self._biased] if bias or self._counts_tokens else []
        own += [self._masked] if self._has_grammars else []
        self._processors, self._sampler = settings.choosing(request, self._history.tensor(), max_tokens, own)
        first = self._processors[0] if self._processors else None
        self._penalty = first.penalty if isinstance(first, RepetitionPenaltyLogitsProcessor) else None
        self._needs_host = self._processors[self._penalty is not None :] != own
        """transformers' other processors run as they are, a row at a time."""
        # A token is penalised once however often it has come, so that penalty is shown each token once.
        penalises = any(isinstance(each, RepetitionPenaltyLogitsProcessor) for each in self._processors)
        self._seen = set(prompt if penalises else ())
        self._distinct = _Growing(list(self._seen))

    def rows(self, logits: Tensor) -> list[Row]:
        """For the next token and its drafts, as many as their card can choose before the first is known."""
        if self._needs_host or not device_sampling.samples_on(logits.device):
            return []
        has_memory = self._penalty is not None or self._counts_tokens or self._has_grammars
        count, size = min(len(logits), 1) if has_memory else len(logits), logits.shape[1]
        while len(self._noise) < count and not self._sampler.is_greedy:
            self._noise.append(noise_for(size, self._random))
        row = Row(self._sampler, alternatives=self._request.logprobs)
        if count and self._penalty is not None:
            tokens = self._distinct.array()
            row = row._replace(repetition=(tokens[tokens < size], self._penalty))
        if self._bias_places:
            row = row._replace(bias=(self._biased_tokens.array(), self._biases.array()))
        if count and self.grammar is not None:
            row = row._replace(allowed=self.grammar.allowed(self._ends, self._stops))
        return [row._replace(noise=self._noise[index]) if self._noise else row for index in range(count)]

    def choose(self, logits: Tensor) -> tuple[int, Logprob | None]:
        """The next token, after these logits [1, vocabulary], which are left as they are."""
        if not self.chosen and (rows := self.rows(logits)):
            self.chosen.extend(SampledRows(logits, rows).read())
        token, logprob = self._from_the_card() if self.chosen else self._on_the_host(logits)
        self._remember(token)
        return token, logprob

    def _from_the_card(self) -> tuple[int, Logprob | None]:
        token, peak, logprob = self.chosen.popleft()
        check_peak(peak)
        if logprob is not None:
            check_logprob(logprob.logprob)
        if self._noise:
            self._noise.popleft()
        return token, logprob

    def _on_the_host(self, logits: Tensor) -> tuple[int, Logprob | None]:
        scores = logits.to("cpu", torch.float32, copy=bool(self._processors))
        for processor in self._processors:
            tokens = self._distinct if isinstance(processor, RepetitionPenaltyLogitsProcessor) else self._history
            scores = processor(tokens.tensor(), scores)
        token, alternatives = self._sampler.choose(scores.numpy()[0], self._random), self._request.logprobs
        return token, None if alternatives is None else next(logprobs_of(logits, [token], alternatives))

    def _biased(self, _: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self._biased_tokens.tensor()[0], self._biases.tensor())

    def _masked(self, _: Tensor, scores: Tensor) -> Tensor:
        if self.grammar is None:
            return scores
        return scores.where(torch.from_numpy(self.grammar.allowed(self._ends, self._stops)), -torch.inf)

    def _remember(self, token: int) -> None:
        self._history.append(token)
        if token not in self._seen:
            self._seen.add(token)
            self._distinct.append(token)
        if self._counts_tokens:
            if token not in self._bias_places:
                self._bias_places[token] = len(self._bias_places)
                self._biased_tokens.append(token)
                self._biases.append(0)
            presence = 0 if token in self._said else self._request.presence_penalty
            self._biases.array()[self._bias_places[token]] -= presence + self._request.frequency_penalty
            self._said.add(token)
        self.has_ended = token in self._ends and (self.grammar is None or self.grammar.is_whole)
        if self.grammar is not None and not self.has_ended:
            self.grammar.add(token)


class _Growing:
    """A list that is also an array, with no copy for each entry."""

    def __init__(self, entries: list[Any], dtype: type = np.int64) -> None:
        self._room: NDArray[Any] = np.array(entries, dtype)
        self._length = len(entries)

    def append(self, entry: float) -> None:
        if self._length == len(self._room):
            self._room = np.pad(self._room, (0, self._length + 64))
        self._room[self._length] = entry
        self._length += 1

    def array(self) -> NDArray[Any]:
        return self._room[: self._length]

    def tensor(self) -> Tensor:
        return torch.from_numpy(self.array()[None])

"""Prompt lookup: drafts what followed a request's latest tokens when they last came, in its prompt or its answer."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from operator import itemgetter, mul
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from attnrewrite.engine.jobs import Job

_NGRAM = 3
_MOST_INDEXED = 2**18
"""Of a prompt's last tokens. Indexing so many takes about ten milliseconds."""
_USUAL_HIT_RATES = (0.4, 0.6, 0.8, 0.9)
"""How often a match of 3, from 4, from 8 and from 16 tokens goes on, until a request's own have shown."""
_LONG_MATCH = 16
_MEMORY = 8
"""About how many of the latest guesses make a hit rate."""

_USUAL_MOST = 15
_CPU_COSTS, _ACCELERATOR_COSTS = (16, 16), (256, 1024)
"""In what one more token costs: a step itself, and what it costs more with drafts, since then it is not replayed."""
_REPLAYED_COSTS = 256, 64
"""Where it is, the card still has to wait for the host to draft."""


class Drafter:
    """Sets the drafts of a step: up to `most` for each job, or with None, those that are likely to save time."""

    def __init__(self, most: int | None, device: torch.device, are_replayed: bool = False) -> None:
        self._most = most
        costs = _CPU_COSTS if device.type == "cpu" else _REPLAYED_COSTS if are_replayed else _ACCELERATOR_COSTS
        self._step_cost, self._surcharge = costs
        self._lookups: WeakKeyDictionary[Job, _Lookup] = WeakKeyDictionary()

    def draft(self, jobs: Sequence[Job], running: int) -> None:
        """For the jobs that have just got new tokens. `running` counts all that share the next step."""
        if self._most == 0 or not jobs:
            return
        for job in jobs:
            if job not in self._lookups:
                self._lookups[job] = _Lookup(job.tokens, job.most_tokens)
            self._lookups[job].catch_up()
        counts = self._paying(jobs, running) if self._most is None else dict.fromkeys(jobs, self._most)
        for job in jobs:
            job.drafts = self._lookups[job].guesses(counts[job])

    def _paying(self, jobs: Sequence[Job], running: int) -> Counter[Job]:
        """An accepted draft saves its job's part of a step, and any draft costs a token."""
        saving = (self._step_cost + running) / running
        if self._step_cost * (saving - 1) <= self._surcharge:  # Not even if all were accepted.
            return Counter()
        gains = [(chance * saving - 1, job) for job in jobs for chance in self._lookups[job].chances(_USUAL_MOST)]
        # A job's chances fall, so the best of them are its first. The scheduler takes no more than these.
        best = sorted((x for x in gains if x[0] > 0), key=itemgetter(0), reverse=True)[: self._step_cost]
        return Counter(job for _, job in best) if sum(gain for gain, _ in best) > self._surcharge else Counter()


class _Lookup:
    """Follows the earlier place that matches the end of a growing list of tokens.

    It scores its guess at every token, drafted or not, so it knows what drafts are worth before any has run.
    """

    def __init__(self, tokens: list[int], most_tokens: int) -> None:
        self._tokens, self._most_tokens, self._length = tokens, most_tokens, len(tokens) - 1
        self._place = self._matched = 0
        """Where the guess for the next token is, and how many tokens before it match. Both are 0 if there is none."""
        self._hit_rates = list(_USUAL_HIT_RATES)
        self._places = np.zeros(4 * min(most_tokens, _MOST_INDEXED) + 1, np.int32)
        """By the hash of an n-gram, the place after it. A collision only loses a draft."""
        first = max(self._length - _MOST_INDEXED, 0)
        known = np.array(tokens[first : self._length], np.int64)
        slots = self._slot(known[:-2], known[1:-1], known[2:])
        self._places[slots] = np.arange(len(slots)) + first + _NGRAM

    def catch_up(self) -> None:
        tokens = self._tokens
        for end in range(self._length + 1, len(tokens) + 1):
            if self._place:
                is_hit, kind = tokens[self._place] == tokens[end - 1], _kind_of(self._matched)
                self._hit_rates[kind] += (is_hit - self._hit_rates[kind]) / _MEMORY
                self._place, self._matched = (self._place + 1, self._matched + 1) if is_hit else (0, 0)
            if end >= _NGRAM:
                slot = self._slot(*tokens[end - _NGRAM : end])
                if not self._place:
                    self._try(int(self._places[slot]), end)
                self._places[slot] = end
        self._length = len(tokens)

    def guesses(self, most: int) -> list[int]:
        """A match that runs into the end is a text that repeats, so it goes round."""
        period = self._length - self._place
        return [self._tokens[self._place + index % period] for index in range(self._count(most))]

    def chances(self, most: int) -> list[float]:
        """For each guess, that it is right with all before it."""
        rates = (self._hit_rates[_kind_of(self._matched + index)] for index in range(self._count(most)))
        return list(accumulate(rates, mul))

    def _count(self, most: int) -> int:
        """An answer's last token is never run."""
        return min(most, self._most_tokens - self._length - 1) if self._place else 0

    def _try(self, place: int, end: int) -> None:
        tokens, most = self._tokens, min(place, _LONG_MATCH)
        matched = next((back for back in range(most) if tokens[place - back - 1] != tokens[end - back - 1]), most)
        if matched >= _NGRAM:
            self._place, self._matched = place, matched

    def _slot(self, first: Any, second: Any, third: Any) -> Any:
        """Of numbers, or of arrays of them."""
        return ((first * 40503 + second) * 40503 + third) % len(self._places)


def _kind_of(matched: int) -> int:
    return min(matched, _LONG_MATCH).bit_length() - _NGRAM.bit_length()

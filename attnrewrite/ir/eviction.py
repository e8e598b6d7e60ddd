"""What an eviction is: what a user's score function sees of a row, and which tokens its scores keep."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnrewrite.errors import PlanError
from attnrewrite.expr.expressions import SCORE, TRUE
from attnrewrite.expr.formula import Formula
from attnrewrite.ir.rotation import rotated
from attnrewrite.ir.specs import FULL, AttentionSpec, Retention


@dataclass(frozen=True)
class Eviction:
    """For the KV heads of one attention op, which have one budget."""

    score: Callable[["Seen"], Tensor]
    title: str
    keep: int
    every: int
    """0 for an eviction that runs only after a prompt."""
    first: int
    last: int
    queries: int
    is_rotated: bool = False
    """Attention's queries, keys and values are under a codec's rotation, which `score` must not see."""

    @property
    def retention(self) -> Retention:
        return Retention(0, min(self.keep + self.every, FULL) if self.every else FULL, self.keep, self.every)

    @property
    def query_retention(self) -> Retention:
        """A ring is sure to hold one token less than its reach, and after a prompt no token comes first."""
        return Retention(0, self.queries + (not self.every))

    def scores_of(self, seen: "Seen") -> Tensor:
        """float32 [KV heads, tokens]."""
        where, shape = f"in layer {seen.layer}, {self.title}", list(seen._positions.shape)
        try:
            scores = self.score(seen)
        except Exception as error:  # Its code can raise anything.
            raise PlanError(f"{where} raised {type(error).__name__}: {error}") from error
        if not isinstance(scores, Tensor) or list(scores.shape) != shape or scores.is_complex():
            found = f"the shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise PlanError(f"{where} returned {found}. It must return a real tensor [KV heads, tokens], here {shape}.")
        if scores.isnan().any():
            hint = "" if self.queries else " It has no weights to read unless Evict is given queries."
            raise PlanError(f"{where} returned NaN, by which no token can be kept.{hint}")
        return scores.detach().to(seen._positions.device, torch.float32)

    def kept(self, scores: NDArray[np.float32], positions: NDArray[np.int64], length: int) -> NDArray[np.bool_]:
        """Which of a row's tokens stay. They are in the order of their positions."""
        scores = np.where((positions < self.first) | (positions >= length - self.last), np.inf, scores)
        dropped = max(scores.shape[1] - self.keep, 0)
        least = np.partition(scores, dropped, 1)[:, dropped, None]
        above, ties = scores > least, scores == least
        stays: NDArray[np.bool_] = above | (ties & (ties.cumsum(1) <= self.keep - above.sum(1, keepdims=True)))
        return stays


EVICTIONS: dict[str, Eviction] = {}
"""An op cannot take a function, so a spec names its eviction by one of these keys."""


def key_of_eviction(eviction: Eviction) -> str:
    """It is good in this process alone."""
    return next(key for number in count() if EVICTIONS.setdefault(key := f"eviction_{number}", eviction) == eviction)


class Seen:
    """What a score function gets: one row's tokens in one layer, in the order of their positions.

    Each tensor is computed when it is first read, and is the function's own to change.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        length: int,
        positions: Tensor,
        scores: Tensor,
        read: Callable[[str], Tensor],
        sink_logits: Tensor | None,
    ) -> None:
        """`read` gives a copy of the keys, the values or the latest queries, as attention has them."""
        self.layer = spec.layer
        self.positions = positions.clone()
        """[KV heads, tokens]"""
        self.scores = scores
        """[KV heads, tokens]: what the function last gave each token, and 0 for a new one."""
        self._spec, self._length, self._positions = spec, length, positions
        self._read, self._sink_logits = read, sink_logits

    @cached_property
    def keys(self) -> Tensor:
        """[KV heads, tokens, size], after RoPE."""
        return self._vectors("k")

    @cached_property
    def values(self) -> Tensor:
        """[KV heads, tokens, size]"""
        return self._vectors("v")

    @cached_property
    def queries(self) -> Tensor:
        """[heads, queries, size]: the latest, after RoPE and not scaled."""
        return self._vectors("q")

    @cached_property
    def weights(self) -> Tensor:
        """[heads, queries, tokens]: the attention of those queries over these tokens."""
        spec, (heads, latest, size), device = self._spec, self.queries.shape, self._positions.device
        scores = (self.queries * spec.scale).reshape(spec.kv_heads, spec.group * latest, size) @ self.keys.mT
        scores = scores.view(heads, latest, self._positions.shape[1])
        queries = torch.arange(self._length - latest, self._length, device=device)[:, None]
        is_plain = spec.mask is TRUE and not spec.spans
        # Only the newest keys can follow one of these queries.
        examined = slice(max(scores.shape[2] - latest, 0) if is_plain and spec.score is SCORE else 0, None)
        keys = self._positions[:, None, examined].repeat_interleave(spec.group, 0)
        places = torch.arange(heads, device=device)[:, None, None], queries, keys
        if spec.score is not SCORE:
            scores = Formula(spec.for_all.score, device)(*places, scores).expand_as(scores).clone()
        hidden = keys > queries if is_plain else ~Formula(spec.for_all.mask, device)(*places)
        scores[..., examined].masked_fill_(hidden, -math.inf)
        if self._sink_logits is not None:
            sinks = self._sink_logits.float()[:, None, None].expand(heads, latest, 1)
            return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
        if is_plain and spec.score is SCORE and EVICTIONS[spec.eviction].every:  # Each query sees its own key.
            return torch.softmax(scores, -1, out=scores)
        return scores.softmax(-1).masked_fill_(scores.amax(-1, keepdim=True) == -math.inf, 0)

    def _vectors(self, name: str) -> Tensor:
        x = self._read(name).float()
        return rotated(x, back=True, are_queries=name == "q") if EVICTIONS[self._spec.eviction].is_rotated else x


@torch.no_grad()
def forgotten_at(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, sink_logits: Tensor | None) -> Tensor:
    """For one whole row [heads, N, size]: the first query that no longer sees each token, as [KV heads, N]."""
    eviction, length = EVICTIONS[spec.eviction], q.shape[1]
    ends = torch.full(k.shape[:2], FULL, device=k.device)
    scores = torch.zeros(k.shape[:2], dtype=torch.float32, device=k.device)
    for end in range(eviction.every, length, eviction.every) if eviction.every else ():
        held = (ends[:, :end] > end).nonzero()[:, 1].view(len(k), -1)

        def read(name: str, end: int = end, held: Tensor = held) -> Tensor:
            if name == "q":
                return q[:, end - eviction.queries : end].clone()
            return (k if name == "k" else v).take_along_dim(held[..., None], 1)

        given = eviction.scores_of(Seen(spec, end, held, scores.gather(1, held), read, sink_logits))
        scores.scatter_(1, held, given)
        stays = torch.from_numpy(eviction.kept(given.cpu().numpy(), held.cpu().numpy(), end))
        ends.scatter_(1, held, torch.where(stays, FULL, end).to(k.device))
    return ends

"""Each KV head forgets the tokens that a function scores lowest, and their memory is freed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, max_pool1d, normalize

from attnrewrite.analysis.latent import narrow_layers
from attnrewrite.analysis.layers import Layer
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.eviction import Eviction, Seen, key_of_eviction
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.passes.base import Pass, Phase, Planning, Section
from attnrewrite.passes.choosing import Choosing, layer_numbers, named
from attnrewrite.passes.fingerprints import plain_value
from attnrewrite.passes.window import Sizes, checked_sizes, split_heads
from attnrewrite.plan import keys
from attnrewrite.plan.spans import Spans, spans_by_head

PROMPT = "prompt"


def h2o(seen: Seen) -> Tensor:
    """All the attention that a token has drawn so far (Zhang et al., arXiv 2306.14048)."""
    return seen.scores + torch.unflatten(seen.weights, 0, (len(seen.scores), -1)).sum((1, 2))


def snapkv(seen: Seen) -> Tensor:
    """The latest queries' attention, spread over each token's neighbours (Li et al., arXiv 2404.14469)."""
    return max_pool1d(torch.unflatten(seen.weights, 0, (len(seen.scores), -1)).mean((1, 2)), 7, 1, 3)


def tova(seen: Seen) -> Tensor:
    """The last query's attention, averaged over all heads (Oren et al., arXiv 2401.06104)."""
    return seen.weights[:, -1].mean(0).expand_as(seen.scores)


def keydiff(seen: Seen) -> Tensor:
    """How unlike the others a key is (Park et al., arXiv 2504.15364)."""
    return torch.neg(cosine_similarity(seen.keys, normalize(seen.keys, dim=-1).mean(1, keepdim=True), dim=-1))


_POLICIES = {score.__name__: score for score in (h2o, snapkv, tova, keydiff)}


def _every(key: str, value: Any) -> int | str:
    return PROMPT if str(value).lower() == PROMPT else keys.tokens(key, value, alternative=', or "prompt"')


def _least(keep: Any) -> int:
    return min(map(_least, keep)) if isinstance(keep, tuple) else FULL if keep == "full" else int(keep)


@dataclass(frozen=True)
class EvictSection(Section, section="evict", phase=Phase.CHOICE):
    policy: str
    keep: Sizes
    every: int | str | None = None
    first: int | None = None
    last: int | None = None
    queries: int | None = None
    layers: tuple[int, ...] | None = None

    needs_attention = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "policy", keys.choice("evict.policy", self.policy, _POLICIES))
        object.__setattr__(self, "keep", checked_sizes("evict.keep", self.keep))
        self._check("every", _every)
        self._check("first", keys.tokens, 0)
        self._check("last", keys.tokens, 0)
        self._check("queries", keys.tokens, int(self.policy != "keydiff"))
        self._check("layers", layer_numbers)
        self._as_pass()

    def choose_passes(self, planning: Planning) -> list[Pass]:
        return [self._as_pass().for_model(planning)]

    def _as_pass(self) -> "Evict":
        is_h2o, half = self.policy == "h2o", _least(self.keep) // 2
        every = self.every or (64 if is_h2o else 128)  # H2O must hold every query since the last eviction.
        period = every if isinstance(every, int) else 128
        usual = {
            "first": min(4, half),
            "last": half if is_h2o else min(32, half),
            "queries": {"h2o": period, "snapkv": min(32, period), "tova": 1, "keydiff": 0}[self.policy],
        }
        first, last, queries = (x if getattr(self, name) is None else getattr(self, name) for name, x in usual.items())
        return Evict(_POLICIES[self.policy], self.keep, every, first, last, queries, self.layers, _policy=self.policy)


@dataclass(frozen=True, eq=False)
class Evict(Choosing, name="evict"):
    """After each `every` tokens, each KV head keeps `keep`: its `first` first, its `last` latest, and the highest.

    Args:
        score: From a `Seen` to scores [KV heads, tokens]. It is ordinary torch code, and runs between steps.
        keep: One budget, or a list with a budget or a list of them for each layer.
        every: Or "prompt", to evict only in `cache.evict()`, which generation calls after the prompt.
        queries: How many of the latest queries `score` gets.
    """

    score: Callable[[Seen], Tensor]
    keep: Sizes | Sequence[Any]
    every: int | str = 128
    first: int = 4
    last: int = 32
    queries: int = 0
    layers: Sequence[int] | None = None
    _policy: str = field(default="", repr=False, kw_only=True)
    _budgets: Spans = field(default=(), repr=False, kw_only=True)
    """For each layer and query head."""

    def __post_init__(self) -> None:
        self._check_callable("score", self.score)
        object.__setattr__(self, "keep", checked_sizes(self._key("keep"), self.keep))
        object.__setattr__(self, "every", _every(self._key("every"), self.every))
        self._check_counts(first=0, last=0, queries=0)
        self._check_pinned(_least(self.keep))
        if self.queries > (self._period or FULL):
            raise PlanError(
                f"{self._key('queries')} is {self.queries}, and only {self.every} tokens come between two evictions. "
                "Lower it, or raise every."
            )

    def for_model(self, planning: Planning) -> "Evict":
        layers = self._checked_layers(planning)
        budgets = spans_by_head(self.keep, planning.layers, self._key("keep"))
        for layer in planning.layers:
            own, group = budgets[layer.spec.layer], layer.spec.heads // layer.kv_heads
            if any(budget != own[head - head % group] for head, budget in enumerate(own)):
                raise PlanError(
                    f"{self._key('keep')} gives different budgets to query heads of layer {layer.spec.layer} that "
                    f"share their keys. Give one for each of its {layer.kv_heads} KV heads."
                )
        if any(ops.spec_of(node).layer in layers for node in narrow_layers(planning.found)):
            planning.needs_heads.append("an eviction for each head")
        budgets = tuple(own if index in layers else (FULL,) * len(own) for index, own in enumerate(budgets))
        return replace(self, layers=layers, _budgets=budgets)

    @property
    def _period(self) -> int:
        return 0 if isinstance(self.every, str) else self.every

    @property
    def exact_tokens(self) -> int:
        return min(map(min, self._budgets))

    def report(self, layer: Layer) -> str:
        budgets = sorted(set(self._budgets[layer.spec.layer]) - {FULL})
        if not budgets:
            return ""
        kept = f"{budgets[0]} to {budgets[-1]}" if len(budgets) > 1 else budgets[0]
        when = f"every {self.every}" if self._period else "after the prompt"
        return f"keep {kept} by {self._policy or named(self.score)} {when}"

    def fingerprint(self) -> Any:
        return [self._policy or plain_value(self.score), self._budgets, self.every, self.first, self.last, self.queries]

    @property
    def watched_tensors(self) -> list[Tensor]:
        return []  # The function runs as it is, and reads its tensors each time.

    def apply(self, program: Program) -> None:
        title = f"the policy {self._policy}" if self._policy else f"the score {named(self.score)} of Evict"
        for node in self._attentions(program):
            spec = ops.spec_of(node)
            budgets = [self._budgets[spec.layer][head] for head in spec.model_heads[:: spec.group]]
            for keep, part in split_heads(program, node, budgets).items():
                if keep < FULL:
                    eviction = Eviction(self.score, title, keep, self._period, self.first, self.last, self.queries)
                    ops.update_spec(part, eviction=key_of_eviction(eviction))

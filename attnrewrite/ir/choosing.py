"""Plain definitions of the ops with which each query chooses its keys.

The tokens form *pages*. A query ranks the pages before it by their *summaries*, and sees the best. The definitions are
for one row with no cache. With `start` and `count`, the operands that hold earlier tokens are stores.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir.specs import ChoiceSpec

_MOST_RANKS = 2**23
"""Of all heads, for the queries that are ranked at once."""


class TracedFunction(NamedTuple):
    call: torch.fx.GraphModule
    """It takes the function's own arguments, and then the tensors that the function read."""
    title: str


FUNCTIONS: dict[str, TracedFunction] = {}
"""An op cannot take a function, so a graph names each by a digest of its trace."""


def refuse_stores(start: Tensor | None) -> None:
    if start is not None:
        raise BackendUnavailable("only the torch and triton backends can choose keys from a cache")


def groups(x: Tensor, size: int, span: int, start: Tensor | None = None, count: Tensor | None = None) -> list[Tensor]:
    """For each group of `size` tokens of [1, heads, N, C], the `span` tokens up to its end, and the group's number.

    The first is [1, heads, groups, span, C], with zeros for tokens before the first and after the last. With a cache,
    the groups are those that the step adds a token to.
    """
    refuse_stores(start)
    padded = pad(x, (0, 0, span - size, -x.shape[2] % size))
    spans = padded.unfold(2, span, size).mT.contiguous()
    return [spans, torch.arange(spans.shape[2], device=x.device)]


def summarize(pages: Tensor, function: str, constants: Sequence[Tensor]) -> Tensor:
    """A user's summaries [1, heads, pages, width] of keys [1, heads, pages, page, size]."""
    summaries: Tensor = FUNCTIONS[function].call.forward(pages[0].contiguous(), *constants)
    return summaries[None].clone(memory_format=torch.contiguous_format)


def token_numbers(k: Tensor, start: Tensor | None = None, count: Tensor | None = None) -> Tensor:
    """Each token's number in its row, as int32 [1, heads, N, 1]."""
    refuse_stores(start)
    return torch.arange(k.shape[2], dtype=torch.int32, device=k.device)[:, None].repeat(1, k.shape[1], 1, 1)


def choose(
    q: Tensor,
    summaries: Tensor,
    spec: str,
    constants: Sequence[Tensor],
    weights: Tensor | None = None,
    start: Tensor | None = None,
    count: Tensor | None = None,
) -> Tensor:
    """The pages [1, choosers, N, some] that each query of [1, heads, N, size] sees, in rising order.

    The list ends with pages that the query has not passed, of which causality hides all but its own.
    """
    refuse_stores(start)
    choice, tokens = ChoiceSpec.loads(spec), torch.arange(q.shape[2], device=q.device)
    ranks = ranker(choice, summaries[0], constants)
    pieces = [
        best_pages(ranks(q[0, :, own], None if weights is None else weights[0, :, own]), tokens[own], choice)
        for own in blocks_of_queries(q.shape[1], q.shape[2], summaries.shape[2])
    ]
    return torch.cat(pieces, 1)[None]


def blocks_of_queries(heads: int, queries: int, summaries: int) -> list[slice]:
    """So that a prompt's ranks never take memory in proportion to the square of its length."""
    size = max(_MOST_RANKS // (heads * summaries), 1)
    return [slice(first, min(first + size, queries)) for first in range(0, queries, size)]


def ranker(
    spec: ChoiceSpec, summaries: Tensor, constants: Sequence[Tensor]
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """From queries [heads, n, size] and their weights [heads, n, 1], to ranks [choosers, n, pages]."""
    summaries = summaries.float() if summaries.is_floating_point() else summaries
    if spec.function:
        repeated = summaries.repeat_interleave(spec.heads // len(summaries), 0)
        return lambda q, _: FUNCTIONS[spec.function].call.forward(q.float().contiguous(), repeated, *constants)

    def by_indexer(q: Tensor, weights: Tensor | None) -> Tensor:
        dots = q.float().transpose(0, 1) @ summaries[0].T
        dots = dots.relu_() if spec.relu else dots
        if weights is not None:
            dots = weights.float().permute(1, 2, 0) @ dots
        elif spec.choosers < spec.heads:
            dots = dots.sum(1, keepdim=True)
        return _by_page(dots.transpose(0, 1), spec)

    return by_indexer


def _by_page(ranks: Tensor, spec: ChoiceSpec) -> Tensor:
    if not spec.by_best_token:
        return ranks
    return torch.unflatten(pad(ranks, (0, -ranks.shape[-1] % spec.page)), -1, (-1, spec.page)).amax(-1)


def best_pages(ranks: Tensor, tokens: Tensor, spec: ChoiceSpec) -> Tensor:
    """What `choose` gives for these tokens. A rank that is NaN counts as the lowest."""
    pages, passed = torch.arange(ranks.shape[-1], device=ranks.device), spec.passed(tokens)[:, None]
    ranks = ranks.float().nan_to_num(-math.inf, math.inf, -math.inf)
    ranks = ranks.masked_fill((pages < spec.first) | (pages >= passed - spec.last), math.inf)
    # One integer orders by the rank and then by the page, since topk breaks ties as it likes. Adding 0 removes -0.
    bits = (ranks.masked_fill(pages >= passed, -math.inf) + 0.0).view(torch.int32).long()
    order: Tensor = (torch.where(bits < 0, bits ^ 0x7FFFFFFF, bits) << 32) - pages
    best = order.topk(min(spec.keep, len(pages)), sorted=False).indices.sort().values
    return torch.cat([best, passed.clamp(min=best.shape[-1]).expand(*best.shape[:-1], 1)], -1)


def is_among(chosen: Tensor, pages: Tensor) -> Tensor:
    """Whether each of the pages [..., some] is in its sorted list [..., others]."""
    pages = pages.expand(*chosen.shape[:-1], -1).contiguous()
    return chosen.gather(-1, torch.searchsorted(chosen.contiguous(), pages).clamp(max=chosen.shape[-1] - 1)) == pages


def top_keys(scores: Tensor, spec: str) -> Tensor:
    """The keys that a model's own indexer takes by its scores [..., N, summaries], with -1 for none.

    It stands in for the model's code in a trace, and the attention rules turn it into `choose`.
    """
    choice, tokens = ChoiceSpec.loads(spec), torch.arange(scores.shape[-2], device=scores.device)
    pages = best_pages(_by_page(scores, choice), tokens, choice)
    if choice.of_pooled:
        return pages.masked_fill(pages >= choice.passed(tokens)[:, None], -1)
    keys = (pages[..., None] * choice.page + torch.arange(choice.page, device=scores.device)).flatten(-2)
    return keys.masked_fill(keys > tokens[:, None], -1)

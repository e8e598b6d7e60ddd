"""The helper functions of indexers that we know, by the calling conventions of transformers.

Their traces are of no use, since they squeeze out padding and have axes that are no multiple of the length. Each takes
an `attention_mask` that holds how many real tokens lie before each column, and after the last.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from attnrewrite.capture.indexers import check_counts, counts_of, has_top_k
from attnrewrite.capture.mixers import CatalogueEntry
from attnrewrite.errors import UnsupportedModel
from attnrewrite.ir import ops
from attnrewrite.ir.specs import ChoiceSpec
from attnrewrite.patterns.mixers import CatalogueRule


def _entry(
    hides_from: Callable[[Mapping[str, Any]], int] = lambda _: 0,
) -> Callable[[Callable[..., Any]], CatalogueRule]:
    """Their parameters' names are common ones, so these stand in only beside a function that takes the top keys."""
    return lambda function: CatalogueRule.of(
        CatalogueEntry(function, {"attention_mask": counts_of}, has_top_k, hides_from)
    )


def _top(scores: Tensor, counts: Tensor, page: int, keep: int, of_pooled: bool = False) -> Tensor:
    check_counts(counts)
    indices: Tensor = ops.top_keys(scores, ChoiceSpec(page, keep, ranks_own=True, of_pooled=of_pooled).dumps())
    return indices


@_entry()
def top_groups(scores: Tensor, attention_mask: Tensor, budget: int, group_size: int, include_tail: bool) -> Tensor:
    """The tokens of the best whole groups, and those of the open group."""
    if not include_tail:
        raise UnsupportedModel("a query that does not see its own open group may see no key at all")
    return _top(scores, attention_mask, group_size, budget // group_size)


@_entry(lambda given: given["budget"] * given["group_size"])
def top_pooled_keys(scores: Tensor, attention_mask: Tensor, budget: int, group_size: int) -> Tensor:
    """The numbers of the best whole groups, as in DeepSeek-V4."""
    return _top(scores, attention_mask, group_size, budget, of_pooled=True)


@_entry()
def top_tokens(scores: Tensor, attention_mask: Tensor, budget: int) -> Tensor:
    """DeepSeek-V3.2's sparse attention, arXiv 2512.02556."""
    return _top(scores, attention_mask, 1, budget)


@_entry()
def token_groups(
    states: Tensor, attention_mask: Tensor, group_size: int, overlap_groups: int = 0
) -> tuple[Tensor, None]:
    """Each group of tokens, after the groups before it that it overlaps."""
    check_counts(attention_mask)
    return ops.groups(states[:, None], group_size, group_size * (1 + overlap_groups))[0][:, 0], None


@_entry()
def real_keys(keys: Tensor, attention_mask: Tensor) -> Tensor:
    """Padding never reaches our graph."""
    check_counts(attention_mask)
    return keys


ENTRIES = (top_groups, top_pooled_keys, top_tokens, token_groups, real_keys)

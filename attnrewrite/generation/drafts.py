"""Keeps the drafts of assisted decoding to the tokens that plain decoding would feed."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from attnrewrite.cache.undo import LONGEST_CROP
from attnrewrite.errors import ContextOverflow


def cut_drafts(drafter: Any, longest: int, stops: Callable[[Tensor, None], Tensor] | None, samples: bool) -> None:
    """Changes a candidate generator so that no draft passes `longest` columns, or holds the end of a stop string.

    Nor is any longer than a crop can undo. transformers checks every draft in full, even one that passes the last token
    wanted. It looks for a stop string only at the end of what it has accepted.
    """
    draft = type(drafter).get_candidates
    own = weakref.proxy(drafter)  # A cycle would keep the assistant's cache alive after the call.
    drafter_is_full = False

    def get_candidates(input_ids: Tensor, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        nonlocal drafter_is_full
        known = input_ids.shape[1]
        if drafter_is_full or known >= longest:
            return input_ids, None
        try:
            ids, logits = draft(own, input_ids, **kwargs)
        except ContextOverflow:  # A compiled assistant may hold fewer tokens than the model that it helps.
            drafter_is_full = True
            return input_ids, None
        end = min(ids.shape[1], longest, known + LONGEST_CROP)
        if stops is not None:
            end = next((last for last in range(known, end) if stops(ids[:, : last + 1], None).all()), end)
        # Dropping a token for its value would bias speculative sampling. Without logits, a draft is only a guess.
        if logits is None or end == known or (samples and stops is not None):
            return ids[:, :end], None
        return ids[:, :end], logits[:, : end - known]

    drafter.get_candidates = get_candidates

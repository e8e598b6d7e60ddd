"""Checks the tokens, the mask and the wanted columns of a call."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.pages import Numbers
from attnrewrite.errors import InputError


def checked_tokens(input_ids: Any, inputs_embeds: Any) -> Tensor:
    if (input_ids is None) == (inputs_embeds is None):
        raise InputError("pass either input_ids or inputs_embeds")
    tokens, rank = (inputs_embeds, 3) if input_ids is None else (input_ids, 2)
    if not isinstance(tokens, Tensor) or tokens.dim() != rank or tokens.is_floating_point() != (rank == 3):
        raise InputError("input_ids must be integers [batch, tokens], and inputs_embeds floats [batch, tokens, size]")
    if not tokens.numel():
        raise InputError("the input is empty. Give at least one token, such as the tokenizer's BOS.")
    return tokens if rank == 3 else tokens.long()


def wanted_columns(keep: int | Tensor, columns: int) -> Numbers:
    if isinstance(keep, Tensor) and keep.dim() == 1 and not keep.is_floating_point():
        try:
            return torch.arange(columns)[keep.cpu()].numpy()
        except IndexError:
            raise InputError(f"logits_to_keep names a column outside the input's {columns}") from None
    if not isinstance(keep, int) or keep < 0:
        raise InputError(f"logits_to_keep is {keep!r}; give a count of last columns (0 for all) or a tensor of columns")
    return np.arange(max(columns - keep, 0) if keep else 0, columns)


def real_tokens(mask: Tensor | None, batch: int, columns: int) -> Tensor | None:
    """The mask's last columns on the host, or None if they hide nothing."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2 or len(mask) != batch or mask.shape[1] < columns:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"attention_mask is {found}; it must be [{batch}, {columns} or more], with 1 for real tokens")
    own = mask[:, -columns:].cpu()
    real = own == 1
    if real.all():
        return None
    if not (real | (own == 0)).all():
        raise InputError("attention_mask must hold only 1 for real tokens and 0 for padding")
    return real


def check_absent(token: int, ids: Tensor, real: Tensor | None) -> None:
    """For a token that has no position, such as RoBERTa's padding. `real` is None if no column is masked."""
    found = ids == token
    if real is not None:
        found &= real.to(ids.device)
    if found.any():
        raise _uncounted(token, "is in the input", "Hide it with attention_mask, or leave it out.")


def check_only_trailing(token: int, generated: Tensor) -> None:
    """`generate` feeds it to rows that have ended, whose logits nobody reads."""
    found = generated == token
    if (found[:, :-1] & ~found[:, 1:]).any():
        raise _uncounted(token, "was generated", f"Pass suppress_tokens=[{token}].")


def _uncounted(token: int, where: str, advice: str) -> InputError:
    return InputError(
        f"token {token} {where}. The model gives it no position of its own, and a cache numbers every token. {advice}"
    )

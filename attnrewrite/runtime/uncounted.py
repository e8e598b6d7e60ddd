"""Keeps from the graph a token that the model leaves out when it counts positions, as RoBERTa does its padding."""

from torch import Tensor

from attnrewrite.errors import InputError


def check_absent(token: int, ids: Tensor, real: Tensor | None) -> None:
    """`real` is None if no column is masked."""
    found = ids == token
    if real is not None:
        found &= real.to(ids.device)
    if found.any():
        raise _error(token, "is in the input", "Hide it with attention_mask, or leave it out.")


def check_only_trailing(token: int, generated: Tensor) -> None:
    """`generate` feeds it to rows that have ended, whose logits nobody reads."""
    found = generated == token
    if (found[:, :-1] & ~found[:, 1:]).any():
        raise _error(token, "was generated", f"Pass suppress_tokens=[{token}].")


def _error(token: int, where: str, advice: str) -> InputError:
    return InputError(
        f"token {token} {where}. The model gives it no position of its own, and a cache numbers every token. {advice}"
    )

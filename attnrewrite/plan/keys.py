"""Checks for the keys of a plan's sections. Each takes the key's full name, and returns its value in normal form."""

import difflib
import os
from collections.abc import Collection, Sequence
from typing import Any

from attnrewrite.errors import PlanError
from attnrewrite.support.limits import MOST_TOKENS, check_count, expanded_length


def choice(key: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in allowed:
        raise PlanError(f"{key} is {value!r}; choose one of {', '.join(allowed)}")
    return value.lower()


def tokens(key: str, value: Any, least: int = 1, alternative: str = "") -> int:
    return check_count(key, expanded_length(value), MOST_TOKENS, least, PlanError, alternative)


def flag(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise PlanError(f"{key} is {value!r}; use true or false")
    return value


def path(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise PlanError(f"{key} is {value!r}; give a path")
    return str(value)


def known(key: Any, names: Sequence[str], prefix: str) -> None:
    if key in ("alphas", "betas") and key not in names:
        raise PlanError("this is a MoA plan. Name it in a plan of ours, as window.file with window.length.")
    if key not in names:
        close = difflib.get_close_matches(str(key).lower(), names, n=1)
        advice = f"Did you mean {prefix}{close[0]}?" if close else f"The keys are {', '.join(names)}."
        raise PlanError(f"the plan has no key {prefix}{key}. {advice}")

"""Checks a plan's keys, and reads the files that a plan names."""

from importlib import import_module
from typing import Any

_RELEASED = ("Plan", "PlanLike", "PRESETS", "Gqa", "Window", "Buckets", "Fp8", "Parallel")


def __getattr__(name: str) -> Any:
    """The first release had the plan's classes here."""
    if name not in _RELEASED:
        raise AttributeError(f"module 'attnrewrite.plan' has no attribute {name!r}")
    return getattr(import_module("attnrewrite.planning"), name)

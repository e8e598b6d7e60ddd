"""Plans that have names, and changes to a plan as `--set` takes them. The command line reads both without torch."""

import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from attnrewrite.errors import PlanError

PRESETS: dict[str, dict[str, Any]] = {
    "exact": {},
    "streaming": {"window": {"size": 1020, "sinks": 4}},
    "fp8": {"fp8": {"kv": True}},
    "streaming-fp8": {"window": {"size": 1020, "sinks": 4}, "fp8": {"kv": True}},
    "int8": {"kv": {"format": "int8"}},
    "int4": {"kv": {"format": "int4"}},
    "streaming-int8": {"window": {"size": 1020, "sinks": 4}, "kv": {"format": "int8"}},
    "streaming-int4": {"window": {"size": 1020, "sinks": 4}, "kv": {"format": "int4"}},
}


def with_settings(content: Mapping[str, Any], settings: Iterable[str]) -> dict[str, Any]:
    """A plan's keys with these changes, in order. An empty value removes a key or a section."""
    changed = dict(content)
    for setting in settings:
        key, equals, text = (part.strip() for part in setting.partition("="))
        if not equals or not key:
            raise PlanError(f"--set takes KEY=VALUE, such as window.size=2044, and not {setting!r:.200}")
        section, dot, inner = key.partition(".")
        table = changed
        if dot:
            table = changed[section] = dict(changed[section]) if isinstance(changed.get(section), Mapping) else {}
        name = inner if dot else key
        if text:
            table[name] = _value(text)
        elif name in table:
            del table[name]
        else:
            raise PlanError(f"--set {key}= would remove {key}, but the plan does not have it. Give it a value.")
    return changed


def _value(text: str) -> Any:
    """As TOML reads it, but a string needs no quotes."""
    try:
        [value] = tomllib.loads(f"value = {text.lower() if text.lower() in ('true', 'false') else text}").values()
    except (ValueError, RecursionError):
        return text
    return value

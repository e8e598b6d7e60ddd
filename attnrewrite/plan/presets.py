"""Plans that have names. The command line lists them without importing torch."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "exact": {},
    "streaming": {"window": {"size": 1020, "sinks": 4}},
    "fp8": {"fp8": {"kv": True}},
    "streaming-fp8": {"window": {"size": 1020, "sinks": 4}, "fp8": {"kv": True}},
}

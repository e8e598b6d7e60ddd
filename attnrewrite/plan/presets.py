"""Plans that have names. The command line lists them without importing torch."""

from typing import Any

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

"""The stand-in's state."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Card:
    chip: str
    compilations: int = 0
    calls: Counter = field(default_factory=Counter)
    attended: list = field(default_factory=list)
    """The shape of the keys in each call of a fused kernel."""

    @property
    def fp8_max(self):
        require(self.chip in ("GAUDI2", "GAUDI3"), "this chip has no FP8")
        return 240 if self.chip == "GAUDI2" else 448


cards = []
"""The last is the one installed."""


def require(condition, message, error=RuntimeError):
    if not condition:
        raise error(message)

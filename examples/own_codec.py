"""A cache format of your own, with its section of the plan: 4 bits a channel, on the quantiles of a bell curve.

    attnrewrite generate HuggingFaceTB/SmolLM2-135M-Instruct --passes examples/own_codec.py --set bell.exact=32 ...

In Python, import this file, and then call `attnrewrite.compile(model, {"bell": {"exact": 32}})`.
"""

from dataclasses import dataclass

import torch

from attnrewrite import PlanError
from attnrewrite.passes import Codec, Encode, Section

# Quantiles of a bell curve, spread so that the outermost lie at 2.7 times the size of a vector.
LEVELS = torch.special.ndtri((torch.arange(16) + 0.5) / 16) * 1.45
EDGES = (LEVELS[1:] + LEVELS[:-1]) / 2


class Bell(Codec):
    """A vector becomes its size, and for each channel the number of the nearest level. Two numbers share a byte."""

    def encode(self, x):
        size = x.square().mean(-1, keepdim=True).sqrt().clamp(min=1e-20)
        codes = ((x / size)[..., None] > EDGES.to(x.device)).sum(-1)
        low, high = codes.chunk(2, -1)
        return (low + 16 * high).to(torch.uint8), size

    def decode(self, packed, size):
        packed = packed.long()
        return LEVELS.to(packed.device)[torch.cat([packed % 16, packed // 16], -1)] * size


@dataclass(frozen=True)
class BellSection(Section, section="bell"):
    exact: int = 32
    """How many recent tokens a query reads unrounded."""

    excludes = ("kv", "fp8")

    def __post_init__(self):
        if type(self.exact) is not int or self.exact < 0:
            raise PlanError(f"bell.exact is {self.exact!r}; give a number of tokens")

    def choose_passes(self, planning):
        # After a rotation, the channels of a vector lie on a bell curve.
        return [Encode(Bell(), recent=self.exact, rotate=True)]

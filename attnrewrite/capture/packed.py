"""Gives a module a weight that is stored packed, and unpacked whenever the module's own code reads it.

Such a model runs as it is, if slowly. In its graph the weight is the result of `unpack_weight`.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from attnrewrite.ir import ops
from attnrewrite.ir.packed import Packed


class Unpacking(nn.Module):
    def __init__(self, packed: Packed, dtype: torch.dtype, is_transposed: bool = False) -> None:
        super().__init__()
        self.codes = nn.Parameter(packed.codes, requires_grad=False)
        self.scales = nn.Parameter(packed.scales, requires_grad=False)
        self.zeros = None if packed.zeros is None else nn.Parameter(packed.zeros, requires_grad=False)
        self.bits = packed.bits
        self.dtype = dtype
        self.is_transposed = is_transposed

    def forward(self, _: Tensor) -> Tensor:
        weight: Tensor = ops.unpack_weight(self.codes, self.scales, self.bits, self.dtype, self.zeros)
        return weight.mT.contiguous() if self.is_transposed else weight

    def stand_for(self, module: nn.Module, name: str) -> None:
        nothing = torch.empty(0, dtype=self.dtype, device=self.codes.device)
        setattr(module, name, nn.Parameter(nothing, requires_grad=False))
        parametrize.register_parametrization(module, name, self, unsafe=True)

"""The causal convolution, as one shifted product for each tap."""

from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.mixers.mixing import Mixing
from attnrewrite.ir.reference import at_least_float


class Convolution(Mixing):
    def blank(self, *operands: Any) -> Tensor:
        x: Tensor = operands[0]
        return x.new_empty(x.shape)

    def dense(self, state: Tensor, *operands: Any) -> Tensor:
        x, weight, dilation = operands
        seen, taps, count = torch.cat([state, x], 1), at_least_float(weight).T.contiguous(), x.shape[1]
        state.copy_(seen[:, count:])
        out = seen[:, :count] * taps[0]
        for index in range(1, len(taps)):
            out.addcmul_(seen.narrow(1, index * dilation, count), taps[index])
        return out.to(x.dtype)

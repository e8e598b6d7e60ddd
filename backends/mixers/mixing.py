"""What the lowerings of both mixers share, and the convolution. Rows with equally many tokens run as one batch."""

from typing import Any

import torch
from torch import Tensor

from attnrewrite.backends.base import Step
from attnrewrite.backends.state_rows import StateRows
from attnrewrite.ir.reference import at_least_float


class Mixing:
    values: int
    """The place of the operand whose shape the result has."""

    def __call__(self, step: Step, state: Tensor, *operands: Any) -> Tensor:
        if step.replays is not None:
            step.replays[id(state)] = lambda rows, into: self.run(rows, into, *operands)
        return self.run(step.state_rows, state, *operands)

    def run(self, state_rows: StateRows, state: Tensor, *operands: Any) -> Tensor:
        """The packed result. It is defined for the tokens that `state_rows` names, and their rows' states move on."""
        out = self.blank(*operands)
        for count, rows in state_rows.by_count.items():
            self.run_alike(rows, count, state, out, *operands)
        return out

    def run_alike(self, rows: StateRows, count: int, state: Tensor, out: Tensor, *operands: Any) -> None:
        """For rows of `count` tokens each."""
        dense = (x[0, rows.tokens].unflatten(0, (-1, count)) if _is_packed(x) else x for x in operands)
        own = rows.read(state)
        out[0, rows.tokens] = self.dense(own, *dense).flatten(0, 1)
        rows.write(state, own)

    def blank(self, *operands: Any) -> Tensor:
        """Room for the result."""
        x: Tensor = operands[self.values]
        return x.new_empty(x.shape)

    def dense(self, state: Tensor, *operands: Any) -> Tensor:
        """The op on [rows, tokens, ...]. It changes `state` [rows, ...] in place."""
        raise NotImplementedError


def _is_packed(operand: Any) -> bool:
    """The other tensors are matrices of weights."""
    return isinstance(operand, Tensor) and operand.dim() > 2


class Convolution(Mixing):
    values = 0

    def dense(self, state: Tensor, *operands: Any) -> Tensor:
        x, weight, dilation = operands
        seen, taps, count = torch.cat([state, x], 1), at_least_float(weight).T.contiguous(), x.shape[1]
        state.copy_(seen[:, count:])
        out = seen[:, :count] * taps[0]
        for index in range(1, len(taps)):
            out.addcmul_(seen.narrow(1, index * dilation, count), taps[index])
        return out.to(x.dtype)

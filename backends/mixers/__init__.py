"""The mixers of hybrid models in torch's own ops, for any device. The torch and Triton backends share them."""

from collections.abc import Callable
from typing import Any

from torch.fx import Node

from attnrewrite.backends.lowering import Lowering, Lowers, Table
from attnrewrite.backends.mixers.fla import FlaScan, has_fla
from attnrewrite.backends.mixers.mixing import Convolution, Mixing
from attnrewrite.backends.mixers.scans import Scan
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, arguments, dtype_of

_CARRIED = ("state", "start", "count")


def mixer_table(convolution: type[Mixing] = Convolution, scan: type[Mixing] = Scan) -> Table:
    def lower(lowering: Lowering, node: Node) -> None:
        program = lowering.program
        if node.target is ops.causal_conv:
            mixing = convolution()
        else:
            uses_fla = Operands(node).rates is None and has_fla(program.device)
            mixing = FlaScan(dtype_of(program.logits)) if uses_fla else scan()
        lowering.call(node, mixing, lowering.step, *mixer_operands(node))

    return mixers_by(lower)


def mixers_by(lower: Callable[[Lowering, Node], None]) -> Table:
    """The entries of a backend that lowers both ops with this function."""
    return dict.fromkeys(ops.MIXERS, Lowers(lower, " ".join(("beta", "rates", *_CARRIED))))


def mixer_operands(node: Node) -> list[Any]:
    """The state, and then the others that a step does not stand for."""
    return [Operands(node).state, *(value for name, value in arguments(node).items() if name not in _CARRIED)]

"""The mixers of hybrid models in torch's own ops, for any device. The torch and Triton backends share them."""

from functools import partial

from torch.fx import Node

from attnrewrite.backends.lowering import Lowering, Table
from attnrewrite.backends.mixers.convolution import Convolution
from attnrewrite.backends.mixers.fla import FlaScan, has_fla
from attnrewrite.backends.mixers.mixing import Mixing
from attnrewrite.backends.mixers.scans import Scan
from attnrewrite.backends.table import Lowers
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, arguments, dtype_of

_CARRIED = ("state", "start", "count")


def mixer_table(convolution: type[Mixing] = Convolution, scan: type[Mixing] = Scan) -> Table:
    return {
        ops.causal_conv: Lowers(partial(_convolution, convolution), " ".join(_CARRIED)),
        ops.scan: Lowers(partial(_scan, scan), " ".join(("beta", "rates", *_CARRIED))),
    }


def _convolution(kind: type[Mixing], lowering: Lowering, node: Node) -> None:
    _call(lowering, node, kind())


def _scan(kind: type[Mixing], lowering: Lowering, node: Node) -> None:
    uses_fla = Operands(node).rates is None and has_fla(lowering.program.device)
    _call(lowering, node, FlaScan(dtype_of(lowering.program.logits)) if uses_fla else kind())


def _call(lowering: Lowering, node: Node, mixing: Mixing) -> None:
    operands = [value for name, value in arguments(node).items() if name not in _CARRIED]
    lowering.call(node, mixing, lowering.step, Operands(node).state, *operands)

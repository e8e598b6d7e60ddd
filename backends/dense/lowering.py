"""The entries of a backend's table that touch the stores, which they leave to the step's frame."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from attnrewrite.backends.dense.attention import Arithmetic, DenseAttention
from attnrewrite.backends.dense.frame import Frame, T
from attnrewrite.backends.lowering import EVERY_ATTENTION, Lowering, Lowers, Table, as_defined, operands
from attnrewrite.ir import codecs, ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, dtype_of, shape_of, value_of
from attnrewrite.ir.specs import AttentionSpec, Retention


class DenseLowerer:
    """It serves one program."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        self.arithmetic = arithmetic
        self.functions: dict[Any, Any] = {}
        self.decoded: dict[Node, Retention] = {}
        """The spec of the stores behind each node that decodes some."""

    def table(self) -> Table:
        return {
            ops.attention: Lowers(self._attention, EVERY_ATTENTION, native_codecs=(codecs.ScaledFp8,)),
            ops.append: Lowers(self._append),
            ops.encode: Lowers(as_defined),
            ops.decode: Lowers(self._decode),
        }

    def attention(self, node: Node, spec: AttentionSpec, store: Retention, given: dict[str, Any]) -> DenseAttention:
        """What computes this node. It may change the operands that the call gets."""
        return self.shared(DenseAttention, spec, store, self.arithmetic, dtype_of(node))

    def shared(self, make: Callable[..., T], *arguments: Any) -> T:
        """Layers share their masks, and their compiled code, only if they call the very same functions."""
        if (key := (make, *arguments)) not in self.functions:
            self.functions[key] = make(*arguments)
        function: T = self.functions[key]
        return function

    def call(self, lowering: Lowering, node: Node, function: Any, **given: Any) -> None:
        """The function gets the frame first, and for each store the slots that the frame reads."""
        reads: dict[Node, Node] = {}

        def read(x: Node) -> Node:
            if x in lowering.store_specs and x not in reads:
                reader = self.shared(_reader, shape_of(x)[1], lowering.store_specs[x])
                reads[x] = Editor(lowering.program, node).emit_known(value_of(x), reader, lowering.step, x)
                lowering.from_python.add(reads[x])
            return reads.get(x, x)

        lowering.call(node, function, lowering.step, **map_arg(given, read))

    def _attention(self, lowering: Lowering, node: Node) -> None:
        given, spec = operands(node), replace(ops.spec_of(node), layer=0)
        store = lowering.store_specs.get(given["k"]) or self.decoded[given["k"]]
        function = self.attention(node, spec, store, given)
        self.call(lowering, node, function, **given)

    def _append(self, lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        append = self.shared(_appender, Retention.loads(given.spec))
        lowering.call(node, append, lowering.step, given.stores, given.chunks)

    def _decode(self, lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        if store := lowering.store_specs.get(given.parts[0]):
            self.decoded[node] = store
            self.call(lowering, node, self.shared(_decoder, given.codec, store), parts=given.parts)
        else:
            as_defined(lowering, node)


def _reader(heads: int, spec: Retention) -> Callable[..., Tensor]:
    def read(frame: Frame, store: Any) -> Tensor:
        return frame.read(store, heads, spec)

    return read


def _appender(spec: Retention) -> Callable[..., None]:
    def append(frame: Frame, stores: Sequence[Any], chunks: Sequence[Tensor]) -> None:
        frame.append(stores, chunks, spec)

    return append


def _decoder(codec: str, spec: Retention) -> Callable[..., Tensor]:
    is_built_in = codecs.CODECS[codec].is_built_in

    def decode(frame: Frame, parts: Sequence[Tensor]) -> Tensor:
        vectors = codecs.decode(parts, codec)
        if is_built_in:
            return vectors
        # A user's codec may make NaN of an empty slot's zeros, which a weight of 0 would not remove.
        return torch.where(frame.is_read(vectors.shape[2], spec)[:, None, :, None], vectors, 0.0)

    return decode

"""The Gaudi backend's table: a function of Habana's operators for each of our ops."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx import Node, map_arg

from attnrewrite.backends.base import Executable
from attnrewrite.backends.hpu import fp8
from attnrewrite.backends.hpu.angles import angle_tables, angles
from attnrewrite.backends.hpu.attention import Sdpa, SdpaFp8
from attnrewrite.backends.hpu.bridge import Bridge
from attnrewrite.backends.hpu.compiling import Region
from attnrewrite.backends.hpu.latent import LatentAttention
from attnrewrite.backends.hpu.masks import Masks
from attnrewrite.backends.hpu.matmul import ByMatmul, Observer
from attnrewrite.backends.hpu.obstacles import why_not_sdpa
from attnrewrite.backends.hpu.paged import PagedOrNot, can_page
from attnrewrite.backends.hpu.slots import Append, shaped
from attnrewrite.backends.hpu.weights import Products
from attnrewrite.backends.lowering import COMMON, Lowering, Table
from attnrewrite.backends.table import Lowers
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, aten, describe, dtype_of, is_tensor, operand, shape_of, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.reference import FP8
from attnrewrite.ir.specs import StoreSpec

_VARIANT = "sink_query sink_logits mask score sinks spans cache_positions head_ids"
_FP8 = "q_scale k_scale v_scale clipped fp8_scores fp8_values shared_scales probability_scale"
_LATENT = "key_weight value_weight latent_size shared_keys"


class Lowered(NamedTuple):
    graph: Executable
    """It takes a Placement as its step, and `flat` stores."""
    regions: list[Region]
    kinds: list[StoreSpec]
    """Of its stores, in the order of `Placement.blocks`."""


def lower_ops(program: Program, bridge: Bridge) -> Lowered:
    _refuse_unsupported(program)
    lowering, regions = Lowering(program), list[Region]()
    lowerer = _Lowerer(lowering.program, bridge)

    def compile_region(module: fx.GraphModule, inputs: list[Node]) -> Callable[..., Any]:
        regions.append(Region(module, inputs))
        return regions[-1].run

    return Lowered(lowering.apply(lowerer.table(), "hpu").finish(compile_region), regions, lowerer.kinds)


class _Lowerer:
    """The table's entries, with what they share within one program."""

    def __init__(self, program: Program, bridge: Bridge) -> None:
        self.bridge = bridge
        self.masks = Masks(program.device)
        self.numbers = _shared_scales(program)
        self.products = Products(program, bridge.fp8_max)
        self.kinds = list(dict.fromkeys(store.spec for store in program.stores))
        self.functions: dict[Any, Any] = {}
        """Layers share a region only if they call the very same functions."""

    def table(self) -> Table:
        return {
            **COMMON,
            **self.products.table(),
            ops.attention: Lowers(self._attention, f"start count {_VARIANT} {_FP8} {_LATENT}"),
            ops.observe: Lowers(self._observe, _VARIANT),
            ops.append: Lowers(self._append),
            ops.angles: Lowers(_angles),
            ops.absmax_scale: Lowers(self._absmax_scale),
            ops.quantize: Lowers(self._quantize, "clipped"),
            aten.to.dtype: Lowers(_cast),
        }

    def _shared(self, function: Any, *key: Any) -> Any:
        return self.functions.setdefault((type(function), *key), function)

    def _attention(self, lowering: Lowering, node: Node) -> None:
        spec = replace(ops.spec_of(node), layer=0)
        given = Operands(node)
        extras, scales = self._extras(node), {}
        function: Any
        if obstacles := why_not_sdpa(node):
            function = ByMatmul(spec, self.bridge, self.masks(spec))
        elif spec.fp8_scores:
            scales = {name: extras.pop(name) for name in spec.shared_scales}
            function = SdpaFp8(spec, self.bridge, self.masks(spec), lowering.program.device, **scales)
        else:
            function = Sdpa(spec, self.bridge, self.masks(spec))
        if spec.latent_size:
            function = LatentAttention(function)
        elif can_page(node):
            function = PagedOrNot(function, self.kinds.index(lowering.store_specs[given.k]))
        function = self._shared(function, spec, *obstacles, *scales.values())
        k, v, extras = _with_shapes(lowering, node, (given.k, given.v, extras))
        lowering.call(node, function, given.q, k, v, lowering.step, **extras)

    def _observe(self, lowering: Lowering, node: Node) -> None:
        spec = replace(ops.spec_of(node), layer=0)
        given = Operands(node)
        observer = self._shared(Observer(spec, self.bridge, self.masks(spec)), spec)
        keys = _with_shapes(lowering, node, given.keys)
        lowering.call(node, observer, given.largest, given.chunks, keys, lowering.step, **self._extras(node))

    def _append(self, lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        spec = StoreSpec.loads(given.spec)
        append = self._shared(Append(spec, self.kinds.index(spec)), spec)
        lowering.call(node, append, given.stores, given.chunks, lowering.step)

    def _absmax_scale(self, lowering: Lowering, node: Node) -> None:
        lowering.inline(node, fp8.absmax_scale, Operands(node).x, self.bridge.fp8_max)

    def _quantize(self, lowering: Lowering, node: Node) -> None:
        given = Operands(node)
        scale = self.numbers.get(given.scale, given.scale)
        if given.clipped is None:
            lowering.inline(node, fp8.quantize, given.x, scale)
        else:
            largest = self.bridge.fp8_max
            lowering.call(node, fp8.quantize_counting, given.x, scale, given.clipped, largest, lowering.step)

    def _extras(self, node: Node) -> dict[str, Any]:
        """The optional operands that the frame does not stand for."""
        given: dict[str, Any] = {name: x for name, x in node.kwargs.items() if name not in ("start", "count")}
        return {name: self.numbers.get(x, x) for name, x in given.items() if x is not None}


def _shared_scales(program: Program) -> dict[Node, float]:
    """The static scales that all heads share, as numbers."""
    nodes = (getattr(Operands(node), name) for node in program.attentions() for name in ops.spec_of(node).shared_scales)
    return {node: float(program.attributes[node.target].flatten()[0]) for node in nodes}


def _angles(lowering: Lowering, node: Node) -> None:
    given = Operands(node)
    tables = angle_tables(lowering.program.attributes[given.frequencies.target])
    lowering.inline(node, angles, given.positions, Editor(lowering.program, node).constant("angles", tables))


def _with_shapes(lowering: Lowering, reader: Node, operands: Any) -> Any:
    """The operands, with each store seen in its rows and heads."""

    def viewed(node: Node) -> Node:
        if node not in lowering.store_specs:
            return node
        view = Editor(lowering.program, reader).emit_known(
            value_of(node), shaped, node, shape_of(node)[1], lowering.step
        )
        lowering.from_python.add(view)
        return view

    return map_arg(operands, viewed)


def _cast(lowering: Lowering, node: Node) -> None:
    if dtype_of(operand(node)) == FP8:
        lowering.inline(node, fp8.widen, operand(node), None, dtype_of(node))


def _refuse_unsupported(program: Program) -> None:
    for node in program.attentions():
        if dtype_of(node) not in (torch.float32, torch.bfloat16):
            raise BackendUnavailable(
                f"the hpu backend computes in bfloat16 or float32, and the model is in {dtype_of(node)}. "
                "Load it with dtype=torch.bfloat16."
            )
    for node in program.graph.nodes:
        if node.op == "call_module" and node.users:  # One with no result only looks on, as those of `verify` do.
            raise BackendUnavailable(
                f"the hpu backend compiles all of a step, and {node.target} runs as the model's own Python. "
                'Use backend = "torch".'
            )
        is_float64 = is_tensor(node) and dtype_of(node) in (torch.float64, torch.complex128)
        if is_float64 and (users := [user for user in node.users if user.target is not ops.angles]):
            raise BackendUnavailable(
                f"the hpu backend uses no float64, and {describe(users[0])} does. "
                'Use backend = "torch" on another device.'
            )

"""Tensor parallelism as in Megatron-LM (Shoeybi et al., arXiv 1909.08053), found from the graph's structure.

A block ends in a projection. Each rank takes some of that projection's input channels and computes only what feeds
them, which is some heads of an attention or some columns of an MLP, and one all-reduce adds up the results.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from attnrewrite.analysis.sharding import PROJECTIONS, Part, Region, find_region
from attnrewrite.capture.packed import Unpacking
from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import (
    Varies,
    aten,
    describe,
    dtype_of,
    is_cast,
    is_pointwise,
    op_name,
    operand,
    shape_of,
    value_of,
    varies,
)
from attnrewrite.ir.packed import Packed
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Pass, Phase, Planning, Section, Silent, Unreported
from attnrewrite.passes.weights import add_packed
from attnrewrite.support.limits import MOST_RANKS, check_count


@dataclass(frozen=True)
class Parallel(Section, section="parallel", phase=Phase.RANKS):
    tensor: int = 1

    def __post_init__(self) -> None:
        self._check("tensor", check_count, MOST_RANKS, 1, PlanError)

    def choose_passes(self, planning: Planning) -> list[Pass]:
        if self.tensor == 1:
            return []
        if mixers := planning.found.mixer_calls():
            raise PlanError(f"the state of {describe(mixers[0])} cannot be split among ranks. Remove parallel.tensor.")
        planning.notes.append(f"KV heads and cache sizes are those of one rank in {self.tensor}.")
        return [Shard(self.tensor, planning.rank)]


@dataclass(frozen=True)
class Shard(Unreported, name="parallel", phase=Phase.RANKS):
    ranks: int
    rank: int

    exact = True
    makes = (ops.all_reduce,)

    def fingerprint(self) -> Any:
        return [[self.ranks, self.rank]]

    def apply(self, program: Program) -> None:
        for spec in map(ops.spec_of, program.attentions()):
            if spec.chooses:
                raise PlanError(
                    f"layer {spec.layer} chooses its keys by scores that may join all its heads, and a rank has only "
                    "some of those. Leave out [parallel]."
                )
            divisors = (n for n in range(1, spec.heads + 1) if spec.heads % n == 0)
            fitting = [n for n in divisors if spec.kv_heads % n == 0 or n % spec.kv_heads == 0]
            if self.ranks not in fitting:
                raise PlanError(
                    f"layer {spec.layer} has {spec.heads} query and {spec.kv_heads} KV heads, which do not divide "
                    f"among {self.ranks} ranks. Set parallel.tensor to one of {fitting}."
                )
        sharded: set[Node] = set()
        projections = filter(_is_projection, list(program.graph.nodes))
        partial = {node for node in projections if self._shard_block(program, node, sharded)}
        for node in program.attentions():
            if node not in sharded:
                raise PlanError(
                    f"{describe(node)} cannot be split by heads: its output does not reach a plain projection head "
                    "by head. Norms across heads and quantised weights prevent that. Remove parallel.tensor."
                )
        _sum_partials(program, partial)

    def _shard_block(self, program: Program, closing: Node, sharded: set[Node]) -> bool:
        at_input, at_weight, at_bias, outputs = PROJECTIONS[closing.target]
        source, weight = operand(closing, at_input), operand(closing, at_weight)
        channels = shape_of(source)[-1]
        own = Part(-1, tuple(range(channels * self.rank // self.ranks, channels * (self.rank + 1) // self.ranks)))
        if channels < self.ranks or not _is_block(region := find_region(closing, source, own, sharded)):
            return False
        columns = find_region(closing, weight, own.along(-3 - outputs), sharded)
        region.needs[closing] |= columns.needs.pop(closing)
        region.parts |= columns.parts
        region.needs |= columns.needs
        _rewrite(program, region)
        sharded.update(region.needs)
        # The bias must be added once.
        if self.rank and at_bias is not None and at_bias < len(closing.args) and closing.args[at_bias] is not None:
            bias = operand(closing, at_bias)
            zeros = torch.zeros(shape_of(bias), dtype=dtype_of(bias))
            closing.update_arg(at_bias, Editor(program, closing).constant("no_bias", zeros))
        return True


@dataclass(frozen=True, eq=False)
class BindShard(Silent, name="shard", phase=Phase.RANKS):
    """Gives a graph that was planned without weights those that this rank has loaded, and their device."""

    weights: Mapping[str, Tensor | Unpacking]
    device: torch.device

    exact = True
    makes = (ops.unpack_weight,)

    @property
    def watched_tensors(self) -> list[Tensor]:
        """They are the model's, and are watched as such."""
        return []

    def apply(self, program: Program) -> None:
        program.device = self.device
        for node in list(program.graph.nodes):
            if "device" in node.kwargs:
                node.update_kwarg("device", self.device)
            if node.op == "get_attr":
                self._bind(program, node, str(node.target))

    def _bind(self, program: Program, node: Node, name: str) -> None:
        blank = program.attributes[name]
        held = self.weights[name] if blank.is_meta else blank.to(self.device)
        if isinstance(held, Tensor):
            # A weight that the loader set by another road arrives whole.
            program.attributes[name] = held if held.shape == blank.shape else take(held, Part(*program.parts[name]))
            return
        packed, editor = Packed(held.codes, held.scales, held.bits, held.zeros), Editor(program, node)
        unpacked = add_packed(program, node, packed, held.is_transposed)
        editor.replace(editor.transpose(unpacked) if held.is_transposed else unpacked)


def _is_projection(node: Node) -> bool:
    if node.target not in PROJECTIONS:
        return False
    source, weight = (operand(node, index) for index in PROJECTIONS[node.target][:2])
    return varies(source) is Varies.WITH_TOKENS and varies(weight) <= Varies.WITH_WEIGHTS and len(shape_of(weight)) > 1


def _is_block(region: Region) -> bool:
    """An attention, or projections and an activation between them that nothing else reads."""
    if any(node.target is ops.attention for node in region.parts):
        return True
    by_token = (node for node in region.parts if varies(node) is Varies.WITH_TOKENS)
    activates = any(is_pointwise(node) and not is_cast(node) for node in by_token)
    is_closed = all(varies(node) is not Varies.WITH_TOKENS for node in region.cut)
    return activates and is_closed and any(map(_is_projection, region.parts))


def take(tensor: Tensor, part: Part) -> Tensor:
    """A copy, so that the whole can be freed."""
    taken = tensor.detach().index_select(part.axis, torch.tensor(part.kept, device=tensor.device))
    return nn.Parameter(taken, requires_grad=False) if isinstance(tensor, nn.Parameter) else taken


def _rewrite(program: Program, region: Region) -> None:
    for node in sorted(region.needs):
        editor, part = Editor(program, node), region.parts.get(node)
        for used, needed in region.needs[node].items():
            if needed:
                node.replace_input_with(used, _narrowed(editor, used, region.parts.get(used), needed))
        if part is None:
            continue
        shape = [*shape_of(node)]
        shape[part.axis] = len(part.kept)
        node.meta["val"] = value_of(node).new_empty(shape)
        if node.op == "get_attr":
            program.attributes[str(node.target)] = take(program.attributes[str(node.target)], part)
            program.parts[str(node.target)] = (part.axis, part.kept)
        elif op_name(node) == "reshape":
            node.update_arg(1, editor.reshape_sizes(shape))
        elif op_name(node) == "expand":
            node.update_arg(1, editor.sizes(shape))
        elif op_name(node) == "slice" and shape_of(operand(node)) == tuple(shape):
            node.target, node.args = aten.alias.default, node.args[:1]
        elif node.target is ops.expand_heads:
            node.update_arg(1, shape[1] // shape_of(operand(node))[1])
        elif node.target is ops.attention:
            ops.update_spec(node, heads=shape[1], kv_heads=shape_of(operand(node, 1))[1], head_ids=part.kept)


def _narrowed(editor: Editor, node: Node, held: Part | None, needed: Part) -> Node:
    """`needed`, out of a node that holds `held`, or else everything."""
    places = {index: place for place, index in enumerate(held.kept if held else range(shape_of(node)[needed.axis]))}
    chosen = [places[index] for index in needed.kept]
    step = chosen[1] - chosen[0] if len(chosen) > 1 else 1
    if chosen == list(range(chosen[0], chosen[-1] + 1, step)):
        return editor.emit(aten.slice.Tensor, node, needed.axis, chosen[0], chosen[-1] + 1, step)
    return editor.emit(aten.index_select.default, node, needed.axis, editor.constant("channels", torch.tensor(chosen)))


def _sum_partials(program: Program, partial: set[Node]) -> None:
    """Each sum comes as late as linear ops allow: experts are mixed first, and parallel blocks share one all-reduce."""
    for node in list(program.graph.nodes):
        taken = [used for used in node.all_input_nodes if used in partial]
        if taken and _commutes_with_the_sum(node, taken):
            partial.add(node)
            continue
        for used in taken:
            Editor(program, used).replace(Editor(program, node).emit(ops.all_reduce, used))


def _commutes_with_the_sum(node: Node, taken: list[Node]) -> bool:
    if node.op != "call_function" or any(len(used.users) > 1 for used in taken):
        return False
    terms = sum(argument in taken for argument in node.args if isinstance(argument, Node))
    linear = terms == {"reshape": 1, "permute": 1, "sum": 1, "mul": 1, "add": 2}.get(op_name(node))
    return linear and value_of(node).numel() <= value_of(taken[0]).numel()

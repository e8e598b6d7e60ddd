"""Attention over chosen keys, and the ops that choose them. The torch and Triton backends share all but the kernels."""

from collections.abc import Callable
from functools import partial
from operator import getitem
from typing import NamedTuple

from torch.fx import Node

from attnrewrite.backends.base import Step
from attnrewrite.backends.choosing.attention import ChosenAttention
from attnrewrite.backends.choosing.gather import Gather, GatherSpec, TorchGather
from attnrewrite.backends.choosing.ranking import AppendGroups, Choose, Groups, SlotCopier, numbered
from attnrewrite.backends.lowering import Lowering, Lowers, Table, as_defined, operands
from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, dtype_of, shape_of
from attnrewrite.ir.specs import ChoiceSpec, Retention

Lower = Callable[[Lowering, Node], None]
_OF_A_CHOICE = ("chosen", "key_positions", "k_pooled", "v_pooled")


class ChoosingKernels(NamedTuple):
    gather: Callable[[GatherSpec], Gather] = TorchGather
    choose: Callable[[ChoiceSpec], Choose] = Choose
    copier: SlotCopier = SlotCopier()


def with_choosing(table: Table, kernels: ChoosingKernels) -> Table:
    """A backend's table, with all that it lacks for choosing keys."""
    attention, append = table[ops.attention], table[ops.append]
    honours = " ".join((attention.honours, *_OF_A_CHOICE, "page pooled eviction"))
    return {
        **table,
        ops.attention: attention._replace(lower=partial(_attention, attention.lower, kernels), honours=honours),
        ops.append: Lowers(partial(_append, append.lower, kernels.copier), "group"),
        ops.groups: Lowers(partial(_groups, kernels.copier), "start count"),
        ops.summarize: Lowers(as_defined),
        ops.choose: Lowers(partial(_choose, kernels.choose), "weights start count"),
        ops.token_numbers: Lowers(_token_numbers, "start count"),
    }


def _append(usual: Lower, copier: SlotCopier, lowering: Lowering, node: Node) -> None:
    given = Operands(node)
    if given.group == 1:
        return usual(lowering, node)
    lowering.call(node, AppendGroups(given.group, copier), lowering.step, given.stores, given.chunks)


def _groups(copier: SlotCopier, lowering: Lowering, node: Node) -> None:
    given = Operands(node)
    lowering.call(node, Groups(lowering.store_specs[given.x], given.size, given.span, copier), lowering.step, given.x)


def _choose(kind: Callable[[ChoiceSpec], Choose], lowering: Lowering, node: Node) -> None:
    lowering.call(node, kind(ops.choice_of(node)), lowering.step, **operands(node))


def _token_numbers(lowering: Lowering, node: Node) -> None:
    lowering.call(node, numbered, lowering.step, shape_of(node)[1])


def _attention(usual: Lower, kernels: ChoosingKernels, lowering: Lowering, node: Node) -> None:
    spec = ops.spec_of(node)
    if not spec.chooses:
        return usual(lowering, node)
    given = operands(node)
    parts = {side: ops.stored(given[side]) for side in "kv"}
    retention = lowering.store_specs[parts["k"].parts[0]]
    node.kwargs = {name: x for name, x in node.kwargs.items() if name not in _OF_A_CHOICE}
    if spec.eviction and spec.ignores_positions:
        return _over_slots(usual, retention, lowering, node)
    if spec.fp8_scores or spec.fp8_values:
        raise BackendUnavailable(
            f"layer {spec.layer} gathers the keys that it chooses, and no such kernel multiplies in FP8. "
            "Leave out fp8.attention; fp8.kv alone works."
        )
    # A user's codec decodes the few vectors that were gathered, which no kernel of ours can do.
    is_foreign = parts["k"].codec is not None
    codec = parts["k"].codec or lowering.codecs.get(node)
    for side in "kv":
        given[side] = parts[side].parts + ([given.pop(f"{side}_scale")] if f"{side}_scale" in given else [])
    spread = shape_of(given["k_pooled"])[-1] if spec.pooled else 0
    gather = TorchGather if is_foreign else kernels.gather
    attend = ChosenAttention(spec, retention, codec, dtype_of(node), spread, gather, kernels.copier)
    dense = None
    if spec.page and not spec.pooled and not is_foreign:
        usual(lowering, node)
        attend.dense, dense = node.target, (node.args, node.kwargs)
    lowering.call(node, attend, lowering.step, dense, **given)


def _over_slots(usual: Lower, retention: Retention, lowering: Lowering, node: Node) -> None:
    """New tokens follow the kept ones in the store, so plain causal attention can take slots for positions."""
    step = lowering.step
    lowering.step = Editor(lowering.program, node).emit_known((), getitem, step)
    lowering.call(lowering.step, partial(Step.over_slots, spec=retention), step)
    usual(lowering, node)
    lowering.step = step

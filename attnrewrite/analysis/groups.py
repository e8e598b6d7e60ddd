"""Moves what a model computes for each group of tokens onto an axis of groups.

In the trace, group j has the place of token j. From here on, only the groups that a step adds to are computed, so
whatever that part reads of the positions or the length must come from those groups.
"""

import operator

from torch.fx import Node, map_arg

from attnrewrite.capture.convert import Unexplained
from attnrewrite.ir import ops
from attnrewrite.ir.editor import Editor
from attnrewrite.ir.nodes import Operands, ancestors, aten, descendants, inputs_of, is_activation, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import simplify


def lift_groups(program: Program) -> None:
    readers = {node: _grouped_operands(node) for node in program.attentions() + program.calls(ops.choose)}
    explained: set[Node] = set()
    for groups in program.calls(ops.groups):
        region = descendants([groups], stop=readers.__contains__)
        for node in sorted(region - {groups}):
            if node.op == "output" or any(is_activation(x) and x not in region for x in node.all_input_nodes):
                raise Unexplained(groups if node.op == "output" else node, "it mixes groups of tokens with single ones")
        for reader, operands in readers.items():
            if any(x in region and operands.get(x) != Operands(groups).size for x in reader.all_input_nodes):
                raise Unexplained(reader, f"it does not take groups of {Operands(groups).size} tokens as such")
        explained |= region
        _count_by_groups(program, groups, region - {groups})
    for reader, operands in readers.items():
        if any(size > 1 and x not in explained for x, size in operands.items()):
            raise Unexplained(reader, "it takes tokens for groups of them")
    for choice in program.calls(ops.choose):
        if any(user.kwargs.get("chosen") is not choice for user in choice.users):
            raise Unexplained(choice, "its keys are used outside attention")
    if explained:
        simplify(program)


def _grouped_operands(node: Node) -> dict[Node, int]:
    given = Operands(node)
    if node.target is ops.choose:
        return {given.summaries: ops.choice_of(node).group}
    return dict.fromkeys((given.k_pooled, given.v_pooled), size) if (size := ops.spec_of(node).pooled) else {}


def _count_by_groups(program: Program, groups: Node, region: set[Node]) -> None:
    editor, counted = Editor(program, groups.next), [program.input("positions"), program.length]
    numbers = editor.emit(operator.getitem, groups, 1)
    copies = dict(zip(counted, (numbers, editor.emit(aten.sym_size.int, numbers, 0)), strict=True))
    tables = ancestors(inputs_of(region), stop=is_activation) & descendants(counted, stop=is_activation)
    for node in sorted(tables - set(counted)):
        args, kwargs = map_arg((node.args, node.kwargs), lambda used: copies.get(used, used))
        copies[node] = editor.emit_known(value_of(node), node.target, *args, **kwargs)
    for node in region:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda used: copies.get(used, used))

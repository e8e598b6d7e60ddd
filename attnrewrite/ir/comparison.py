"""Whether two traces of a model compute the same."""

import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from attnrewrite.expr.expressions import TRUE
from attnrewrite.expr.intervals import Intervals
from attnrewrite.ir import ops
from attnrewrite.ir.evaluate import at_positions
from attnrewrite.ir.nodes import ancestors, is_activation
from attnrewrite.ir.program import Program


class Comparison:
    """What depends on the tokens must be the same ops in the same order. Its other inputs must have equal values."""

    def __init__(
        self, old: Program, new: Program, positions: Tensor, same_module: Callable[[Any, Any], bool] = operator.is_
    ) -> None:
        """For inputs that end at the last of `positions`, at which tables that are built differently are compared."""
        self.old, self.new, self.length, self.same_module = old, new, int(positions.max()) + 1, same_module
        self.fixed: list[Tensor] = []
        """Tensors of the old graph for which the two agree only while they keep their present values."""
        self._known: dict[tuple[Node, Node], bool] = {(old.length, new.length): True}
        self._old_value, self._new_value = at_positions(old, positions), at_positions(new, positions)

    def agrees(self) -> bool:
        old, new = (
            [node for node in program.graph.nodes if node.op == "output" or is_activation(node)]
            for program in (self.old, self.new)
        )
        if len(old) != len(new) or self.old.padding_id != self.new.padding_id:
            return False
        partners = dict(zip(old, new, strict=True))

        def same_input(a: Node, b: Node) -> bool:
            if a in partners:
                return partners[a] is b
            return not is_activation(b) and (self._same_code(a, b) or self._same_value(a, b))

        return all(self._same_step(a, b, same_input) for a, b in partners.items())

    def _same_step(self, a: Node, b: Node, same_input: Callable[[Node, Node], bool]) -> bool:
        (old_arguments, old_inputs), (new_arguments, new_inputs) = _split(a, self.length), _split(b, self.length)
        if a.op != b.op or old_arguments != new_arguments:
            return False
        if a.op in ("get_attr", "call_module"):
            same = self.same_attribute(self.old.attributes[str(a.target)], self.new.attributes[str(b.target)])
        else:
            same = a.target == b.target
        return same and all(map(same_input, old_inputs, new_inputs))

    def _same_code(self, a: Node, b: Node) -> bool:
        if (a, b) not in self._known:
            self._known[a, b] = self._same_step(a, b, self._same_code)
        return self._known[a, b]

    def _same_value(self, a: Node, b: Node) -> bool:
        """For a table that has grown since, or a weight that the model has normalised in place."""
        self.fixed += self.old.read_by(ancestors([a])).values()
        old, new = self._old_value(a), self._new_value(b)
        if not _are_tensors(old, new) or (old.shape, old.dtype) != (new.shape, new.dtype):
            return False
        if not (old.is_floating_point() or old.is_complex()):
            return torch.equal(old, new)
        return torch.allclose(old, new, rtol=4 * torch.finfo(old.dtype).eps, atol=0)

    def same_attribute(self, old: Any, new: Any) -> bool:
        if isinstance(old, nn.Module) and isinstance(new, nn.Module):
            return self.same_module(old, new)
        if old is new:
            return True
        if not _are_tensors(old, new) or (old.device, old.dtype) != (new.device, new.dtype):
            return False
        if old.is_set_to(new):
            return True
        self.fixed.append(old)
        return torch.equal(old, new)


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(value, Tensor) for value in values)


def _split(node: Node, length: int) -> tuple[str, list[Node]]:
    """A node's arguments without its inputs, and those."""
    args = list(node.args)
    if node.target is ops.attention:
        # A window or a block as long as the input hides nothing.
        spec = ops.spec_of(node)
        hides_nothing = Intervals(spec.heads, length)(spec.mask)[0] == 1
        args[3] = replace(spec, mask=TRUE if hides_nothing else spec.mask).dumps()
    inputs: list[Node] = []
    return repr(map_arg((args, node.kwargs), inputs.append)), inputs

"""Decides whether a model whose attributes have changed still computes the graph that was compiled from it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from attnrewrite.backends.base import without_autocast
from attnrewrite.capture.opaque import quantised_modules
from attnrewrite.capture.trace import Request
from attnrewrite.capture.twin import make_twin, plain_logits
from attnrewrite.ir.evaluate import at_positions
from attnrewrite.ir.nodes import Varies, ancestors, varies
from attnrewrite.ir.program import Program
from attnrewrite.patterns.recognize import recognize
from attnrewrite.planning.planner import Planned
from attnrewrite.runtime.snapshot import Held, Snapshot

_MOST_TRACES = 3
_EVERY_POSITION_UP_TO = 4096
_FURTHER_POSITIONS = 256


def trace_again(planned: Planned) -> list[Tensor] | None:
    """None if the model now computes something else. Otherwise the tensors that must keep their values for that."""
    model, device, old = planned.model, planned.program.device, planned.stages["rules"]
    twin = make_twin(model, [model.get_submodule(path) for path in quantised_modules(model)])
    horizon, fixed = planned.horizon, []
    with torch.no_grad(), without_autocast(device):
        # A short run undoes what long inputs leave behind, as in dynamic NTK.
        plain_logits(twin, torch.ones(1, 2, dtype=torch.long, device=device))
        for _ in range(_MOST_TRACES):
            new = recognize(Request(twin, horizon=horizon), planned.rules)
            comparison = Comparison(old, new)
            if not comparison.agrees():
                return None
            fixed += comparison.fixed
            if new.limit.tokens >= (planned.horizon or planned.found.limit.tokens):
                return fixed
            if not new.limit.movable:
                return None
            horizon = new.limit.tokens + 1  # Past the end of a table that it has kept, the model builds another.
    return None


class Comparison:
    """What depends on the tokens must be the same ops in the same order. Its other inputs must have equal values."""

    def __init__(self, old: Program, new: Program) -> None:
        self.old, self.new = old, new
        self.fixed: list[Tensor] = []
        """Tensors of the old graph for which the two agree only while they keep their present values."""
        self._known: dict[tuple[Node, Node], bool] = {(old.length, new.length): True}
        positions = _positions(min(old.limit.tokens, new.limit.tokens))
        self._old_value, self._new_value = at_positions(old, positions), at_positions(new, positions)

    def agrees(self) -> bool:
        old, new = (
            [node for node in program.graph.nodes if node.op == "output" or varies(node) is Varies.WITH_TOKENS]
            for program in (self.old, self.new)
        )
        if len(old) != len(new):
            return False
        partners = dict(zip(old, new, strict=True))

        def same_input(a: Node, b: Node) -> bool:
            if a in partners:
                return partners[a] is b
            return varies(b) is not Varies.WITH_TOKENS and (self._same_code(a, b) or self._same_value(a, b))

        return all(self._same_step(a, b, same_input) for a, b in partners.items())

    def _same_step(self, a: Node, b: Node, same_input: Callable[[Node, Node], bool]) -> bool:
        (old_arguments, old_inputs), (new_arguments, new_inputs) = _split(a), _split(b)
        if a.op != b.op or old_arguments != new_arguments:
            return False
        if a.op in ("get_attr", "call_module"):
            same = self._same_attribute(self.old.attributes[str(a.target)], self.new.attributes[str(b.target)])
        else:
            same = a.target == b.target
        return same and all(map(same_input, old_inputs, new_inputs))

    def _same_code(self, a: Node, b: Node) -> bool:
        if (a, b) not in self._known:
            self._known[a, b] = self._same_step(a, b, self._same_code)
        return self._known[a, b]

    def _same_value(self, a: Node, b: Node) -> bool:
        """For a table that has grown since, or a weight that the model has normalised in place."""
        read = (node for node in ancestors([a]) if node.op == "get_attr")
        self.fixed += [self.old.attributes[str(node.target)] for node in read]
        old, new = self._old_value(a), self._new_value(b)
        if (
            not isinstance(old, Tensor)
            or not isinstance(new, Tensor)
            or (old.shape, old.dtype) != (new.shape, new.dtype)
        ):
            return False
        if not (old.is_floating_point() or old.is_complex()):
            return torch.equal(old, new)
        return torch.allclose(old, new, rtol=4 * torch.finfo(old.dtype).eps, atol=0)

    def _same_attribute(self, old: Any, new: Any) -> bool:
        if isinstance(old, nn.Module) and isinstance(new, nn.Module):
            weights = {id(weight) for module in (old, new) for weight in module.parameters()}
            return all(
                isinstance(a, Held) and isinstance(b, Held) and self._same_attribute(a.tensor, b.tensor)
                for _, a, b in Snapshot(old, weights).differences(Snapshot(new, weights))
            )
        if old is new:
            return True
        if (
            not isinstance(old, Tensor)
            or not isinstance(new, Tensor)
            or (old.device, old.dtype) != (new.device, new.dtype)
        ):
            return False
        if old.is_set_to(new):
            return True
        self.fixed.append(old)
        return torch.equal(old, new)


def _split(node: Node) -> tuple[str, list[Node]]:
    """A node's arguments without its inputs, and those."""
    inputs: list[Node] = []
    return repr(map_arg((node.args, node.kwargs), inputs.append)), inputs


def _positions(limit: int) -> Tensor:
    near = torch.arange(min(limit, _EVERY_POSITION_UP_TO))
    far = limit ** torch.linspace(0, 1, _FURTHER_POSITIONS, dtype=torch.float64)
    return torch.cat([near, far.round().long() - 1])

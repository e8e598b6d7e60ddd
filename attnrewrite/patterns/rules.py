"""A rule is a pattern and a function that builds its replacement."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from attnrewrite.ir.editor import Editor
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import is_activation, is_tensor, op_name
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import simplify
from attnrewrite.patterns.matcher import Bindings, Pattern, Progress, look_through

PROBE_LENGTH = 3
_EVERYWHERE = ("add", "mul", "cat")
"""Matching one of these alone is no near miss."""


class Mismatch(Exception):
    """Raised by a rule that declines a match. The message appears in the refusal if no other rule takes over."""


class Match(Editor):
    """What a rule's function receives: `match["x"]` is a capture, and `match.emit(op, ...)` adds a node."""

    def __init__(self, program: Program, root: Node, state: Bindings, memo: dict[Any, Any]) -> None:
        super().__init__(program, root)
        self.captures = state.captures
        self.memo = memo
        """Lasts while one rule runs over the graph, so that layers can share a proof."""

    def __getitem__(self, name: str) -> Any:
        return self.captures[name]

    def __contains__(self, name: str) -> bool:
        return name in self.captures

    def number(self, value: Node | float) -> float:
        """The value of a `scalar` capture."""
        return float(self.probe(value) if isinstance(value, Node) else value)

    def probe(self, node: Node) -> Any:
        """The value, for a sequence of PROBE_LENGTH tokens, of a node that does not depend on the tokens."""
        self.program.consult([node])
        return self.memo.setdefault(Evaluator, Evaluator(self.program, PROBE_LENGTH))(node)


@dataclass(frozen=True)
class Rule:
    name: str
    pattern: Pattern
    rewrite: Callable[[Match], Node]


def rule(pattern: Pattern) -> Callable[[Callable[[Match], Node]], Rule]:
    """Make a rule of a function that returns the node to use in place of the pattern's result."""
    return lambda rewrite: Rule(rewrite.__name__, pattern, rewrite)


@dataclass(frozen=True)
class Miss:
    rule: str
    ops: int
    reason: str
    declined: bool
    """The whole pattern matched, and then the rule said no."""


def apply_rules(program: Program, rules: Iterable[Rule]) -> int:
    """Run each rule over the graph in turn, and count the rewrites. Misses stay on nodes until `forget_matching`."""
    rewrites = 0
    for current in rules:
        memo: dict[Any, Any] = {}
        candidates = [node for node in program.graph.nodes if _can_be_root(node)]
        outcomes = [_apply(program, current, node, memo) for node in candidates]
        if any(outcomes):
            simplify(program)
        rewrites += sum(outcomes)
    program.prune()
    return rewrites


def forget_matching(program: Program) -> tuple[dict[Node, str], list[Miss]]:
    """Take out of the graph what `apply_rules` noted in it: the rule that made each node, and the misses."""
    made = {node: node.meta.pop("rule") for node in program.graph.nodes if "rule" in node.meta}
    return made, [miss for node in program.graph.nodes for miss in node.meta.pop("misses", ())]


def _can_be_root(node: Node) -> bool:
    is_result = node.op == "call_function" and is_tensor(node) and look_through(node) is node
    return is_result and is_activation(node)


def _apply(program: Program, current: Rule, root: Node, memo: dict[Any, Any]) -> bool:
    progress, miss = Progress(), None
    for state in current.pattern.match(root, Bindings(), progress):
        match = Match(program, root, state, memo)
        try:
            result = current.rewrite(match)
        except Mismatch as declined:
            miss = miss or Miss(current.name, state.ops, str(declined), declined=True)
        else:
            result.meta["rule"] = current.name
            match.replace(match.like(result, root))
            return True
    if miss or progress.ops > 1 or (progress.ops == 1 and op_name(root) not in _EVERYWHERE):
        root.meta.setdefault("misses", []).append(
            miss or Miss(current.name, progress.ops, str(progress), declined=False)
        )
    return False

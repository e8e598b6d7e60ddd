"""What a pass is, and the pipeline that orders passes and checks the graph after each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import networkx

from attnrewrite.ir.check import check
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import simplify


@dataclass(frozen=True)
class Pass:
    name: ClassVar[str]
    follows: ClassVar[tuple[str, ...]] = ()
    makes: ClassVar[tuple[Any, ...]] = ()
    """The ops of ours that it may add."""

    def apply(self, program: Program) -> None:
        raise NotImplementedError


def run_passes(program: Program, passes: Iterable[Pass]) -> Iterator[tuple[str, Program]]:
    """Each pass's name and result, in order. `program` is left as it was."""
    by_name = {current.name: current for current in passes}
    order = networkx.DiGraph((earlier, name) for name, current in by_name.items() for earlier in current.follows)
    order.add_nodes_from(by_name)
    for name in networkx.lexicographical_topological_sort(order):
        if current := by_name.get(name):
            allowed = {node.target for node in program.graph.nodes} | set(current.makes)
            program = program.copy()
            current.apply(program)
            simplify(program)
            check(program, allowed, f"the {name} pass")
            yield name, program

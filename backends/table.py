"""A backend is a table from op to lowering. It refuses an op, an operand or a spec's field that it has not listed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch.fx import Node

from attnrewrite.errors import BackendUnavailable, PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import describe, op_name
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import schema_of

Context = TypeVar("Context")


@dataclass(frozen=True)
class Lowers(Generic[Context]):
    """How a backend lowers one op."""

    lower: Callable[[Context, Node], Any]
    honours: str = ""
    """The names of the op's optional operands, and of its spec's optional fields, that `lower` takes into account."""


def refuse_the_unlisted(program: Program, table: Mapping[Any, Lowers[Any]], backend: str) -> None:
    for node in filter(ops.is_ours, program.graph.nodes):
        if node.target not in table:
            if key := ops.TRAITS[node.target].asked_for_by:
                raise PlanError(f"the {backend} backend has no {key}. Remove that key, or run on torch or triton.")
            raise BackendUnavailable(f"the {backend} backend cannot lower {describe(node)}. Use another backend.")
        if unknown := sorted(_options(node) - set(table[node.target].honours.split())):
            raise BackendUnavailable(
                f"the {backend} backend cannot lower {op_name(node)} with {' and '.join(unknown)}. Use another backend."
            )


def _options(node: Node) -> set[str]:
    """The optional operands that the node has, and the fields of its spec that differ from their defaults."""
    schema = schema_of(node.target)
    given = dict(zip((argument.name for argument in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    found = {x.name for x in schema.arguments if x.has_default_value() and given.get(x.name) is not None}
    if node.target in (ops.attention, ops.observe):
        found |= ops.spec_of(node).options
    return found

"""A backend is a table from op to lowering. It refuses an op, an operand or a spec's field that it has not listed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from torch.fx import Node

from attnrewrite.errors import BackendUnavailable
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import Codec
from attnrewrite.ir.nodes import describe, op_name
from attnrewrite.ir.program import Program
from attnrewrite.support.torch_private import schema_of

Context = TypeVar("Context")

EVERY_ATTENTION = """
    start count sink_query sink_logits mask score sinks spans cache_positions head_ids
    q_scale v_scale clipped fp8_scores fp8_values shared_scales probability_scale
    key_weight value_weight latent_size shared_keys values_in_keys exact k_exact v_exact
"""
"""Spelled out, so that a new operand or field is refused until someone has looked at each backend."""


@dataclass(frozen=True)
class Lowers(Generic[Context]):
    """How a backend lowers one op."""

    lower: Callable[[Context, Node], Any]
    honours: str = ""
    """The names of the op's optional operands, and of its spec's optional fields, that `lower` takes into account."""
    native_codecs: tuple[type[Codec], ...] = ()
    """For attention: those whose parts it reads itself. Any other is decoded first."""


def refuse_the_unlisted(program: Program, table: Mapping[Any, Lowers[Any]], backend: str) -> None:
    for node in filter(ops.is_ours, program.graph.nodes):
        if node.target not in table:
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

"""Runs passes in the order of their phases, and checks the graph after each."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import map_arg

from attnrewrite.analysis.tokenwise import check_tokenwise
from attnrewrite.capture.convert import Unexplained
from attnrewrite.errors import Error, PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, Varies, describe, dtype_of, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import simplify
from attnrewrite.passes.base import Pass, Phase
from attnrewrite.support.torch_private import TorchDispatchMode, schema_of, tree_leaves

FIRST_STAGE = "rules"
"""The name of the graph before any pass."""
_OPEN_PHASES = (Phase.GRAPH, Phase.MASK, Phase.SCORE)
"""Only before there is a cache can we prove that a pass has left each token to itself."""


def checked_passes(given: Any) -> list[Pass]:
    """A user's `passes` argument as a list, or an error that says what is wrong with it."""
    if not isinstance(given, list | tuple):
        raise PlanError(f"passes is a {type(given).__name__}. Give a list, as in passes=[MaskMod(...)].")
    taken = {kind.name: kind for kind in _subclasses(Pass) if kind.__module__.startswith(f"{__package__}.")}
    for current in given:
        if not isinstance(current, Pass):
            advice = "Give an instance of it" if isinstance(current, type) else "Wrap a function in MaskMod or ScoreMod"
            raise PlanError(f"{current!r} is not a pass. {advice}.")
        if current.name == FIRST_STAGE or taken.setdefault(current.name, type(current)) is not type(current):
            raise PlanError(f'the name {current.name} is taken. Choose another, as in class Own(Pass, name="own").')
        if current.phase not in _OPEN_PHASES and not current.is_built_in:
            allowed = ", ".join(phase.name for phase in _OPEN_PHASES)
            raise PlanError(f"the pass {current.name} is in the phase {current.phase.name}. Use one of {allowed}.")
    return list(given)


def _subclasses(kind: type[Pass]) -> list[type[Pass]]:
    return [found for child in kind.__subclasses__() for found in (child, *_subclasses(child))]


def run_passes(program: Program, passes: Iterable[Pass]) -> Iterator[tuple[str, Program]]:
    """Each pass's name, numbered if it comes again, and its result. `program` is left as it was."""
    uses = Counter[str]()
    for current in sorted(passes, key=lambda current: current.phase):
        uses[current.name] += 1
        program = _run(current, program) if current.is_built_in else _run_guarded(current, program)
        yield current.name + (f" {uses[current.name]}" if uses[current.name] > 1 else ""), program


def apply_passes(program: Program, passes: Sequence[Pass]) -> Program:
    *_, (_, result) = run_passes(program, passes)
    return result


def _run(current: Pass, before: Program) -> Program:
    allowed = {node.target for node in before.graph.nodes} | set(current.makes)
    program = before.copy()
    if current.is_built_in:
        current.apply(program)
        check(program, allowed, f"the pass {current.name}")
    else:
        with torch.no_grad(), WeightUse(before, current.watched_tensors) as use:
            current.apply(program)
        program.consulted += tuple(use.read.values())
        check(program, allowed, "it")
    simplify(program)
    return program


def _run_guarded(current: Pass, before: Program) -> Program:
    """A user's pass is also held to what the rest of the compiler has proved of the model."""
    try:
        program = _run(current, before)
        for kind in (Varies.WITH_TOKENS, Varies.WITH_POSITION):
            check_tokenwise(program, kind)
    except Unexplained as error:
        raise PlanError(
            f"the pass {current.name} added {describe(error.node)}, and {error.reason}. "
            "Outside attention each token must be treated by itself, or a cache would change the result."
        ) from None
    except Exception as error:  # Its code can raise anything.
        cause = error if isinstance(error, Error | AssertionError) else f"{type(error).__name__}: {error}"
        raise PlanError(f"the pass {current.name} failed: {cause}") from error
    if _outline(program) != _outline(before):
        raise PlanError(f"the pass {current.name} changed the graph's inputs, its layers or the shape of its logits")
    if any(ops.spec_of(node).cache_positions for node in before.attentions()) and _code(program) != _code(before):
        raise PlanError(
            f"the pass {current.name} changes the graph after the window has given it cache positions, which rest on "
            'the graph as it was. Put the pass in Phase.GRAPH, or set window.positions = "absolute".'
        )
    return program


def _code(program: Program) -> list[Any]:
    """Every call and its operands, by their places in the graph."""
    places = {node: place for place, node in enumerate(program.graph.nodes)}
    return [(node.target, map_arg((node.args, node.kwargs), places.__getitem__)) for node in places]


def _outline(program: Program) -> Any:
    inputs = [node.target for node in program.graph.find_nodes(op="placeholder")]
    return inputs, list(dict.fromkeys(program.layers_in_order())), shape_of(program.logits), dtype_of(program.logits)


def check(program: Program, allowed_ops: Collection[Any], culprit: str) -> None:
    program.graph.lint()
    for node in program.graph.nodes:
        if node.op != "output" and "val" not in node.meta:
            raise AssertionError(f"{culprit} added {node.name} without its shape. Add nodes with an Editor.")
        if ops.is_ours(node) and node.target not in allowed_ops:
            raise AssertionError(f"{culprit} added {node.target} without declaring it in `makes`")
    for node in program.attentions():
        spec, given = ops.spec_of(node), Operands(node)
        found = [shape_of(x)[1::2] for x in (given.q, given.k, given.v)]
        expected = [(spec.heads, spec.key_size), (spec.kv_heads, spec.held_key_size), (spec.kv_heads, spec.value_size)]
        if spec.latent_size:
            expected[1:] = [(1, spec.absorbed.key_size)] * 2
        per_head = {len(values) for values in (spec.spans, spec.head_ids) if values}
        if found != expected or spec.heads % spec.kv_heads or per_head - {spec.heads}:
            raise AssertionError(
                f"{culprit} left layer {spec.layer} with q, k and v of (heads, size) {found}, "
                f"which do not fit {expected}"
            )


class WeightUse(TorchDispatchMode):
    """Stops a write before it happens, and records each weight whose values the pass has read."""

    def __init__(self, program: Program, own: Iterable[Tensor]) -> None:
        """`own` are the pass's tensors."""
        super().__init__()
        self.own = {_memory(x): x for x in own if isinstance(x, nn.Parameter) and _memory(x)}

        self.tensors = {_memory(x): (name, x) for name, x in program.attributes.items() if _memory(x)}
        self.read: dict[str | int, Tensor] = {}

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(schema_of(func).arguments):
            given = args[index] if index < len(args) else kwargs.get(argument.name)
            self.read |= {at: self.own[at] for at in map(_memory, tree_leaves(given)) if at in self.own}
            for name, tensor in filter(None, (self.tensors.get(_memory(x)) for x in tree_leaves(given))):
                if argument.is_write:
                    raise PlanError(f"it writes to {name}, which is the model's own. Use a copy, with Editor.constant.")
                if isinstance(tensor, nn.Parameter):
                    self.read[name] = tensor
        return func(*args, **kwargs)


def _memory(value: Any) -> int:
    """0 for anything that has no memory of its own."""
    return value.untyped_storage().data_ptr() if type(value) in (Tensor, nn.Parameter) and not value.is_sparse else 0

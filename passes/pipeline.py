"""Runs passes in the order of their phases, and checks the graph after each."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import map_arg

from attnrewrite.analysis.tokenwise import check_tokenwise
from attnrewrite.capture.convert import Unexplained
from attnrewrite.errors import Error, PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.check import check
from attnrewrite.ir.nodes import Varies, describe, dtype_of, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.simplify import simplify
from attnrewrite.passes.base import Pass, Phase
from attnrewrite.passes.weight_use import WeightUse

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
        with torch.no_grad(), WeightUse(before) as use:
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
    return inputs, program.layers_in_order(), shape_of(program.logits), dtype_of(program.logits)

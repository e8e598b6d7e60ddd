"""Exports a model for one sequence of any length."""

import contextlib
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Graph

from attnrewrite.capture.canonical import canonicalize, restore_all_logits
from attnrewrite.capture.convert import Converter, Unexplained
from attnrewrite.capture.functional import remove_mutations
from attnrewrite.capture.guards import Assumption
from attnrewrite.capture.habits import Branches, DataAssignments, symbolic_math
from attnrewrite.capture.indexers import InlineIndexers
from attnrewrite.capture.lengths import narrow_to_assumptions, narrow_to_steady
from attnrewrite.capture.mixers import CatalogueEntry, Swaps
from attnrewrite.capture.opaque import Stub, bind_calls
from attnrewrite.capture.shallow_copy import device_of, logits_in, plain_result, shallow_copy
from attnrewrite.capture.training import drop_idle_detaches, mark_dropouts, refuse_random_branch, set_training
from attnrewrite.capture.untouched import restored
from attnrewrite.errors import UnsupportedModel
from attnrewrite.hf.internals import choose_traceable_code, own_model
from attnrewrite.hf.own_code import failing_line, transformers_4_advice
from attnrewrite.ir.evaluate import Evaluator
from attnrewrite.ir.nodes import describe, is_activation, operand
from attnrewrite.ir.program import TRIAL_LENGTH, Program
from attnrewrite.ir.simplify import simplify
from attnrewrite.support.torch_private import ASSERT

TRACED_LENGTH = 20
LAST_STATE = "last_hidden_state"

_MOST_GUESSES = 8


class Untraceable(Exception):
    def __init__(self, module: str, reason: str) -> None:
        super().__init__(reason)
        self.module, self.reason = module, reason


@dataclass(frozen=True)
class TraceRequest:
    model: nn.Module
    length: int = TRACED_LENGTH
    fixed: bool = False
    """Make the choices that depend on the total length as the model makes them at this one, for all shorter ones."""
    trial_length: int = TRIAL_LENGTH
    embedded: Tensor | None = None
    """One token's embedding, if the graph should take embeddings instead of ids."""
    stubs: dict[str, Stub] = field(default_factory=dict)
    entries: tuple[CatalogueEntry, ...] = ()
    """The catalogue of scan functions."""
    training: bool = False
    outputs: frozenset[str] = frozenset()
    """The model's other results that the graph should mark, such as "hidden_states"."""


class _Results(nn.Module):
    def __init__(self, model: nn.Module, branches: Branches, outputs: frozenset[str], taps: list[str]) -> None:
        """A call fills `taps` with the names of what it returns before the logits."""
        super().__init__()
        self.model, self.branches, self.outputs, self.note = model, branches, outputs, taps.extend

    def forward(self, tokens: Tensor) -> tuple[Tensor, ...]:
        found: dict[str, Tensor] = {}
        listed, inner = sorted(self.outputs - {LAST_STATE}), own_model(self.model)

        def keep_state(module: nn.Module, args: Any, result: Any) -> None:
            found.update({LAST_STATE: result[LAST_STATE]} if isinstance(result, dict) and LAST_STATE in result else {})

        if LAST_STATE in self.outputs and hasattr(inner, "get_decoder"):
            for module in {inner.base_model, inner.get_decoder()}:  # Some heads call their decoder directly.
                module.register_forward_hook(keep_state)
        with self.branches, DataAssignments():
            result = plain_result(self.model, tokens, **{f"output_{name}": True for name in listed})
        for name in listed:
            found |= {f"{name}.{at}": x for at, x in enumerate(getattr(result, name, None) or ()) if x is not None}
        self.note(found)
        return *found.values(), logits_in(result)


def capture(request: TraceRequest) -> Program:
    """Trace until every branch on a tensor was taken as the model takes it."""
    length = request.length
    branches = Branches()
    flipped: set[str] = set()
    failure = None
    swaps, indexers = Swaps(request.model, request.entries), InlineIndexers(request.model)
    for _ in range(_MOST_GUESSES):
        try:
            with swaps.active():
                exported, taps = _export(request, branches, indexers)
        except Untraceable as error:
            if indexers.learn():
                continue
            # A wrong guess can run into the model's own assertion.
            if branches.latest is None or branches.latest in flipped:
                raise failure or error from error.__cause__
            failure, wrong = error, [branches.latest]
        else:
            program, assumptions = _to_program(request, exported, taps)

            assertions = [node for node in program.calls(ASSERT) if node.args[1] in branches.guesses]
            for node in assertions:
                if is_activation(node):
                    raise Unexplained(
                        operand(node), "Python branches on it, and it depends on the tokens", routing=True
                    )
                refuse_random_branch(program, operand(node))
            wrong = [str(node.args[1]) for node in assertions if not Evaluator(program, length)(operand(node))]
            if not wrong:
                swaps.check(program)
                indexers.limit(program)
                narrow_to_assumptions(program, assumptions)
                for node in assertions:
                    narrow_to_steady(program, operand(node), f"a branch ({describe(operand(node))})")
                for node in program.calls(ASSERT):
                    program.graph.erase_node(node)
                program.prune()
                return program
        branches.guesses[wrong[0]] = not branches.guesses[wrong[0]]
        flipped.add(wrong[0])
    raise UnsupportedModel(f"the model branches on tensors in too many ways; the last was at {wrong[0]}")


def _export(request: TraceRequest, branches: Branches, indexers: InlineIndexers) -> tuple[ExportedProgram, list[str]]:
    model, length = request.model, request.length
    clone = shallow_copy(model, stubs=request.stubs)
    if request.training:
        set_training(clone)
    choose_traceable_code(clone)
    indexers.install(clone)
    paths = {id(module): path for path, module in clone.named_modules()}
    tokens = torch.ones(1, length, dtype=torch.long, device=device_of(model))
    if request.embedded is not None:
        tokens = request.embedded.repeat(1, length, 1)
    branches.latest = None
    results = _Results(clone, branches, request.outputs, taps := list[str]())

    try:
        with torch.set_grad_enabled(request.training), _quiet(), restored(model), symbolic_math():
            return torch.export.export(results, (tokens,), dynamic_shapes=[{1: Dim.AUTO}], strict=False), taps
    except UnsupportedModel:
        raise
    except Exception as error:
        owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
        module = next((paths[owner] for owner in reversed(owners) if owner in paths), "")
        summary = str(error).strip().partition("\n")[0][:200]
        if advice := transformers_4_advice(error):
            notes = " ".join(filter(None, [failing_line(error), advice]))
            raise UnsupportedModel(f"{module or 'the model'} fails: {summary}. {notes}") from error
        raise Untraceable(module, f"it cannot be traced ({type(error).__name__}: {summary})") from error


def _to_program(request: TraceRequest, exported: ExportedProgram, taps: list[str]) -> tuple[Program, list[Assumption]]:
    facts: dict[str, Any] = {"fixed": request.fixed, "trial_length": request.trial_length}
    converter = Converter(request.model, Program(Graph(), {}, device_of(request.model), request.length, **facts))
    program = converter.convert(exported, taps)
    bind_calls(program, request.stubs)
    if request.training:
        mark_dropouts(program)
    canonicalize(program, request.training)
    program.classify()
    remove_mutations(program)
    drop_idle_detaches(program)

    simplify(program)
    restore_all_logits(program)
    return program, list(converter.assumptions.values())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints its partial graph, and we report the failure ourselves."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)

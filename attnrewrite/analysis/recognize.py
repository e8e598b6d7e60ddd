"""From a model to its attention graph: capture, rules, and the proofs that nothing else mixes tokens."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.metadata import entry_points

import torch
from torch.fx import Node

from attnrewrite.analysis.groups import lift_groups
from attnrewrite.analysis.positions import lift_positions
from attnrewrite.analysis.tokenwise import check_tokenwise
from attnrewrite.capture.convert import Unexplained
from attnrewrite.capture.opaque import Stub, make_stubs
from attnrewrite.capture.shallow_copy import device_of, plain_result, quantised_modules
from attnrewrite.capture.token_guard import NotTokenwise
from attnrewrite.capture.trace import TRACED_LENGTH, TraceRequest, Untraceable, capture
from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import InputError, UnsupportedModel
from attnrewrite.hf.kinds import refuse_other_inputs
from attnrewrite.hf.own_code import failing_line
from attnrewrite.ir import ops
from attnrewrite.ir.comparison import Comparison
from attnrewrite.ir.nodes import describe, module_of
from attnrewrite.ir.program import SHORTEST, Program
from attnrewrite.patterns import (
    attention,
    catalogue,
    delays,
    experts,
    indexer_catalogue,
    mixers,
    pooled,
    rope,
    spellings,
)
from attnrewrite.patterns.rules import Miss, Rule, apply_rules, forget_matching
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.torch_private import TRACING

ENTRY_POINTS = "attnrewrite.rules"
BUILT_IN = (
    *catalogue.ENTRIES,
    *indexer_catalogue.ENTRIES,
    mixers.causal_convolution,
    delays.stacked_convolutions,
    delays.token_shift,
    delays.token_windows,
    spellings.positions_from_padding,
    spellings.scaled_product,
    spellings.einsum_product,
    rope.turned_rope,
    rope.paired_rope,
    rope.complex_rope,
    experts.gathered_experts,
    experts.zeroed_experts,
    attention.fused_attention,
    attention.rescaled_attention,
    attention.softmax_attention,
    pooled.pooled_attention,
)
_SEARCH_DEPTH = 16

_MOST_TRACES = 5
"""In each direction."""
_LONGEST_TABLE = 2**18


def all_rules(given: Sequence[Rule]) -> list[Rule]:
    """The caller's rules, then those of installed packages, then ours, which finish what the others start."""
    loaded = [point.load() for point in entry_points(group=ENTRY_POINTS)]
    rules = [*given, *(rule for item in loaded for rule in (item if isinstance(item, Sequence) else [item]))]
    for rule in rules:
        if not isinstance(rule, Rule):
            raise InputError(f"{rule!r} is not a rule. Make one with the attnrewrite.patterns.rule decorator.")
    return [*rules, *BUILT_IN]


def recognize(request: TraceRequest, rules: Sequence[Rule]) -> Program:
    with TRACING, without_autocast(device_of(request.model)):
        program, request = _with_opaque_calls(request, partial(_recognize, rules=rules))
        if not request.fixed:
            program = widest(program, lambda length: _elsewhere(replace(request, length=length), rules))
    if request.stubs:
        program.notes.append(f"{len(request.stubs)} modules stay opaque calls, such as {min(request.stubs)}.")
    return program


def as_captured(request: TraceRequest, rules: Sequence[Rule]) -> Program:
    """The graph that the rules are given, whether or not they can explain it."""
    with TRACING, without_autocast(device_of(request.model)):
        return _with_opaque_calls(request, partial(_capture, rules=rules))[0]


def _elsewhere(request: TraceRequest, rules: Sequence[Rule]) -> Program | None:
    # Past the end of a stored table, the model itself would fail, and so may any part of its graph.
    with suppress(Untraceable, Unexplained, UnsupportedModel, RuntimeError, IndexError):
        return _recognize(request, rules)
    return None


def _with_opaque_calls(request: TraceRequest, make: Callable[[TraceRequest], Program]) -> tuple[Program, TraceRequest]:
    """The program, and the request with the stubs that it needed."""
    refuse_other_inputs(request.model)
    try:
        stubs = make_stubs(request.model, quantised_modules(request.model), request.trial_length)
    except NotTokenwise as error:
        raise UnsupportedModel(f"a module with quantised weights {error}") from None
    while True:
        request = replace(request, stubs=stubs)
        try:
            return make(request), request
        except Untraceable as error:
            stubs = _hide(request, error.module, f"{error.module or 'the top module'}: {error.reason}.", error)
        except Unexplained as error:
            if not error.routing:
                raise UnsupportedModel(_refusal(error)) from None
            stubs = _hide(request, module_of(error.node), _refusal(error), None)


def _capture(request: TraceRequest, rules: Sequence[Rule]) -> Program:
    return capture(replace(request, entries=tuple(x.entry for x in rules if isinstance(x, mixers.CatalogueRule))))


def _recognize(request: TraceRequest, rules: Sequence[Rule]) -> Program:
    program = _capture(request, rules)
    apply_rules(program, [rule for rule in rules if not isinstance(rule, mixers.CatalogueRule)])
    check_tokenwise(program)
    if not program.attentions() and not program.mixer_calls():
        raise UnsupportedModel("the model has no attention to rewrite, and no convolution or scan along the tokens")
    lift_positions(program)
    lift_groups(program)
    for layer, node in enumerate(program.attentions()):
        ops.update_spec(node, layer=layer)
    made_by, _ = forget_matching(program)
    program.rules = tuple(made_by[node] for node in program.attentions())
    return program


def _hide(request: TraceRequest, path: str, refusal: str, cause: Exception | None) -> dict[str, Stub]:
    """Make opaque the smallest token-wise module around `path`, along with all others of its type."""
    model, stubs, faults = request.model, request.stubs, []
    if any(weight.is_meta for weight in model.parameters()):
        raise UnsupportedModel(f"{refusal} With its weights, a module around it may stay opaque. Pass --weights.")
    while path:
        kind = type(dict(model.named_modules(remove_duplicate=False)).get(path))
        added = {name for name, module in model.named_modules() if type(module) is kind} - set(stubs)
        kept = {name for name in stubs if not name.startswith(tuple(f"{outer}." for outer in added))}
        try:
            if added and added & set(found := make_stubs(model, kept | added, request.trial_length)):
                return found
        except NotTokenwise as error:
            faults.append(f": {path} {error}")
        except Exception:  # Given a few tokens by themselves, a module's own code can raise anything.
            pass
        path = path.rpartition(".")[0]
    if cause is not None:
        _refuse_if_it_fails_untraced(request)
    raise UnsupportedModel(
        f"{refusal} No module around it treats each token by itself, so none can stay opaque{''.join(faults[:1])}."
    ) from cause


def _refuse_if_it_fails_untraced(request: TraceRequest) -> None:
    ids = torch.ones(1, TRACED_LENGTH, dtype=torch.long, device=device_of(request.model))
    with trial_copy(request.model) as clone:
        try:
            plain_result(clone, ids)
        except Exception as error:  # The model's own code can raise anything.
            cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
            refusal = f"the model does not run on token ids alone ({cause}). {failing_line(error)}"
            raise UnsupportedModel(refusal.rstrip()) from error


def _refusal(error: Unexplained) -> str:
    message = f"{describe(error.node)}: {error.reason}."
    if miss := _nearest_miss(error.node):
        message += f" The nearest rule was {miss.rule} ({miss.ops} ops matched): {miss.reason}."
    return f"{message} `inspect --captured` prints the graph, and docs/guides/adding-a-family.md helps with a rule."


def _nearest_miss(node: Node) -> Miss | None:
    """Patterns are matched from their result backwards, so their misses lie a little way downstream."""
    reached = frontier = {node}
    for _ in range(_SEARCH_DEPTH):
        frontier = {
            user for near in frontier for user in near.users if module_of(user).startswith(module_of(node))
        } - reached
        reached = reached | frontier
    misses = [
        miss
        for near in sorted(reached, reverse=True)
        for miss in near.meta.get("misses", ())
        if miss.rule not in _NOT_MIXING
    ]
    return max(
        misses, key=lambda miss: (miss.declined, miss.ops, miss.rule == attention.softmax_attention.name), default=None
    )


_NOT_MIXING = {rule.name for rule in BUILT_IN if rule.rewrite.__module__ in (rope.__name__, experts.__name__)}
"""These rules explain nothing that would otherwise be refused, so their misses teach nothing."""


def widest(program: Program, traced_at: Callable[[int], Program | None]) -> Program:
    """`program`, or one that equals it and holds for longer. Refuses unless it holds for the shortest inputs too.

    A table that is rebuilt when it runs out, or a mask that is built only past the window, ends the lengths for which
    one trace holds. The trace from beyond that point takes over if it equals the earlier one on all shorter inputs.
    """
    for _ in range(_MOST_TRACES):
        length = program.start.tokens - 1
        shorter = traced_at(length) if program.start > SHORTEST else None
        if shorter is None or shorter.limit.tokens < length or not _agree(shorter, program, length):
            break
        program.start = shorter.start
    if program.start > SHORTEST:
        raise UnsupportedModel(
            f"{program.start.reason} gives earlier tokens another result as the length grows, so no cache can hold them"
        )
    for _ in range(_MOST_TRACES):
        length = program.limit.tokens
        longer = traced_at(length + 1) if program.limit.movable and length <= _LONGEST_TABLE else None
        if longer is None or longer.limit <= program.limit or not _agree(program, longer, length):
            break
        program = replace(longer, start=SHORTEST)
    return program


def _agree(shorter: Program, longer: Program, length: int) -> bool:
    """If they do, `longer` now also rests on the weights that had a say in `shorter` or in the comparison."""
    comparison = Comparison(shorter, longer, torch.arange(length))
    if agrees := comparison.agrees():
        longer.consulted += (*shorter.consulted, *(x for x in comparison.fixed if isinstance(x, torch.nn.Parameter)))
    return agrees

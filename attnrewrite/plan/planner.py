"""Applies a plan to a model, as far as that goes without weights or a backend."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnrewrite.analysis.distance import why_positions_are_absolute
from attnrewrite.analysis.layers import find_layers
from attnrewrite.analysis.remembered import recall_or_recognize
from attnrewrite.backends.base import Backend
from attnrewrite.capture.shallow_copy import device_of
from attnrewrite.capture.trace import TraceRequest
from attnrewrite.errors import Error, PlanError, UnsupportedModel
from attnrewrite.hf.internals import trained_length
from attnrewrite.hf.kinds import refuse_other_kinds
from attnrewrite.ir import ops
from attnrewrite.ir.codecs import FP8_MAX
from attnrewrite.ir.program import LONGEST_TRIAL, TRIAL_LENGTH, Limit, Program
from attnrewrite.ir.specs import FULL
from attnrewrite.passes.base import Pass, Phase, Planning, Section
from attnrewrite.passes.pipeline import FIRST_STAGE, checked_passes, run_passes
from attnrewrite.patterns.rules import Rule
from attnrewrite.plan.plan import Plan
from attnrewrite.support.progress import Stage, reach

_LEAST_FUSED_BYTES = 2**25
"""Smaller weights stay in the processor's caches, and a step takes about a millisecond either way."""


class Fusion(NamedTuple):
    is_on: bool
    reason: str


@dataclass(kw_only=True)
class Planned(Planning):
    plan: Plan
    rules: Sequence[Rule]
    given: list[Pass] = field(default_factory=list)
    """Those of the passes that the user gave."""
    stages: dict[str, Program] = field(default_factory=dict)
    """The graph after the rules and after each pass."""
    fixed_length: int | None = None
    """The total length at which the plan fixed the model's arithmetic, if it did."""
    is_recalled: bool = False
    """Whether a graph came from the cache on disk."""
    fusion: Fusion | None = None
    """What became of the plan's `fuse`, once the model has been given to a backend."""
    whole_weights: Callable[[], AbstractContextManager[object]] = nullcontext
    """Under this, a model that holds one rank's share can run."""

    @property
    def program(self) -> Program:
        return next(reversed(self.stages.values()))

    @property
    def uncached(self) -> Program:
        """The last graph that takes one whole row and its positions."""
        return list(self.stages.values())[sum(current.phase < Phase.CACHE for current in self.passes)]

    @property
    def pass_parameters(self) -> list[nn.Parameter]:
        """Those that the passes read in place, and that are not the model's."""
        found: list[Any] = []
        for current, (before, after) in zip(self.passes, pairwise(self.stages.values()), strict=True):
            added = [x for name, x in after.attributes.items() if name not in before.attributes]
            found += current.table_parameters if current.is_built_in else added
        own = set(map(id, self.model.parameters()))
        return list({id(x): x for x in found if isinstance(x, nn.Parameter) and id(x) not in own}.values())

    @property
    def dtype(self) -> torch.dtype:
        """The one that attention computes in, or else that of the weights."""
        weights = (x.dtype for x in self.model.parameters() if x.is_floating_point())
        return self.layers[0].dtype if self.layers else next(weights)

    @property
    def is_exact(self) -> bool:
        return self.exact_tokens == FULL

    @property
    def exact_tokens(self) -> int:
        """For how many tokens the plan and the passes change nothing."""
        return 0 if self.fixed_length else min(current.exact_tokens for current in self.passes)

    @property
    def kept_tokens(self) -> int:
        """The same, leaving out the passes that change even the first token."""
        return min(current.exact_tokens or FULL for current in self.passes)

    @property
    def rounds(self) -> bool:
        """Whether some values are rounded to a few bits or chosen among near ties, so that results agree less."""
        has_indexer = any(layer.choice for layer in self.layers)
        return has_indexer or self.has_packed_weights or any(current.rounds for current in self.passes)

    @property
    def has_packed_weights(self) -> bool:
        """A kernel may round what those multiply."""
        return any(node.target in ops.PACKED_PRODUCTS for node in self.program.graph.nodes)

    @property
    def most_positions(self) -> int:
        """How many positions the model ever sees."""
        return min(current.most_positions for current in self.passes)

    @property
    def request(self) -> TraceRequest:
        """For another trace like the one that was planned."""
        request = TraceRequest(self.model, trial_length=self.found.trial_length)
        return replace(request, length=self.fixed_length, fixed=True) if self.fixed_length else request

    def share_weights_with(self, program: Program) -> None:
        """For the same passes on another trace, which have made their own packed weights, shards and parameters."""
        for name in program.attributes.keys() & self.program.attributes.keys():
            if isinstance(program.attributes[name], nn.Parameter):
                program.attributes[name] = self.program.attributes[name]

    @property
    def wanted_length(self) -> int:
        """The length at which the plan fixes the model's arithmetic, if that changes before."""
        return min(self.most_positions, self.plan.buckets.max_length or FULL)


def choose_fusion(plan: Plan, model: nn.Module, backend: Backend) -> Fusion:
    """By the machine and the model's size, and never by a timing."""
    if plan.fuse != "auto":
        return Fusion(bool(plan.fuse), "the plan says so")
    if reason := backend.why_unfused(device_of(model)):
        return Fusion(False, reason)
    if sum(weight.nbytes for weight in model.parameters()) < _LEAST_FUSED_BYTES:
        return Fusion(False, "the model is too small to gain")
    return Fusion(True, "this machine can build the kernels, and the model is large enough to gain")


def plan_model(
    model: nn.Module,
    plan: Plan,
    rules: Sequence[Rule],
    fp8_max: float = FP8_MAX,
    embedded: Tensor | None = None,
    rank: int = 0,
    passes: Sequence[Pass] = (),
    found: Program | None = None,
    afresh: bool = False,
) -> Planned:
    """`found` saves a trace. It must come from the same model, rules and `buckets.max_length`.

    With `afresh`, the model is traced even if the cache on disk has its graph.
    """
    given = checked_passes(passes)
    wanted = max(TRIAL_LENGTH, plan.buckets.max_length or 0)
    request = TraceRequest(model, embedded=embedded, trial_length=min(wanted, LONGEST_TRIAL))
    reach(Stage.TRACING)
    try:
        program, is_recalled = recall_or_recognize(request, rules, afresh) if found is None else (found, False)
    except UnsupportedModel:
        refuse_other_kinds(getattr(model, "config", None))
        raise
    reach(Stage.PLANNING)
    planned = Planned(
        model=model,
        found=program,
        layers=find_layers(program),
        fp8_max=fp8_max,
        rank=rank if plan.parallel.tensor > 1 else 0,
        trained_length=trained_length(model),
        notes=list(program.notes),
        plan=plan,
        rules=rules,
        is_recalled=is_recalled,
    )
    wishes: list[Section | Pass] = [*plan.sections, *given]
    for wish in sorted(wishes, key=lambda wish: wish.phase):
        if isinstance(wish, Section):
            planned.passes += _passes_of(wish, planned)
        elif wish.phase in (Phase.MASK, Phase.SCORE) and not planned.layers:
            raise PlanError(f"the pass {wish.name} changes attention, and this model has no attention. Remove it.")
        else:
            planned.given.append(wish.for_model(planned))
            planned.passes.append(planned.given[-1])
    planned.passes.sort(key=lambda current: current.phase)

    fixed_length = planned.wanted_length
    if program.limit.tokens < fixed_length < FULL and program.limit.movable:
        program = _at_fixed_length(planned, replace(request, length=fixed_length, fixed=True), afresh)
    planned.stages = {FIRST_STAGE: program, **dict(run_passes(program, planned.passes))}
    planned.notes += planned.program.notes[len(program.notes) :]
    if planned.most_positions <= planned.program.limit.tokens < FULL:
        planned.program.limit = Limit()
    return planned


def _passes_of(section: Section, planned: Planned) -> list[Pass]:
    if section.needs_attention and not planned.layers:
        planned.notes.append(f"The model has no attention, so [{section.section}] changes nothing.")
        return []
    if section.is_built_in:
        return list(section.choose_passes(planned))
    try:
        return [current.for_model(planned) for current in checked_passes(section.choose_passes(planned))]
    except Exception as error:  # Its code can raise anything.
        cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise PlanError(f"the section [{section.section}] failed: {cause}") from error


def _at_fixed_length(planned: Planned, request: TraceRequest, afresh: bool) -> Program:
    """Trace again, for a model whose arithmetic depends on the total length."""
    stuck = replace(planned.found, limit=replace(planned.found.limit, movable=False))
    try:
        program, is_recalled = recall_or_recognize(request, planned.rules, afresh)
    except UnsupportedModel:
        return stuck  # It cannot go that far either, and the limit found so far says why.
    if program.limit <= stuck.limit:
        return stuck
    if planned.most_positions < FULL and why_positions_are_absolute(program, request.length):
        return stuck
    planned.fixed_length = request.length
    planned.is_recalled |= is_recalled
    planned.notes.append(
        f"The model changes its arithmetic past {planned.found.limit.tokens:,} tokens. "
        f"The plan fixes it as it is at {request.length:,} tokens, for shorter inputs too."
    )
    return program

"""Makes and runs the graphs for calls without a cache: in training mode, or for more results than the logits."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from attnrewrite.analysis.recognize import recognize
from attnrewrite.capture.opaque import OpaqueCall
from attnrewrite.capture.shallow_copy import quantised_modules
from attnrewrite.capture.trace import LAST_STATE, TraceRequest
from attnrewrite.capture.training import set_training
from attnrewrite.errors import InputError, PlanError, UnsupportedModel
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, descendants, operand, shape_of, token_axes
from attnrewrite.ir.program import Program
from attnrewrite.passes.base import Phase
from attnrewrite.passes.pipeline import FIRST_STAGE, apply_passes
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.inputs import check_absent
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import random_ids
from attnrewrite.runtime.watch import Watch
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.torch_private import TRACING
from attnrewrite.training.call import UncachedCall
from attnrewrite.training.check import check_gradient, why_not_flex
from attnrewrite.training.documents import Documents
from attnrewrite.training.graph import Checkpointing, UncachedGraph

ATTENTIONS, HIDDEN_STATES, ROUTER_LOGITS = "attentions", "hidden_states", "router_logits"
LAYER_OUTPUTS = (HIDDEN_STATES, ATTENTIONS, ROUTER_LOGITS)
_CHECKED_LENGTH = 23


@dataclass
class _Lowered:
    graph: UncachedGraph
    uses_flex: bool
    changes_the_head: bool
    """Whether a pass has changed what follows the last hidden state."""


@dataclass
class Uncached:
    planned: Planned
    runner: Runner
    watch: Watch
    checkpointing: Checkpointing | None = None
    _graphs: dict[Any, _Lowered] = field(default_factory=dict)

    def __call__(
        self, tokens: Tensor, documents: Documents, training: bool, main: str, asked: Mapping[str, Any]
    ) -> dict[str, Any]:
        """`main` is LOGITS or LAST_STATE. For some of LAYER_OUTPUTS, `asked` has True or the numbers of some."""
        device, tokens = self.runner.device, tokens.to(self.runner.device)
        self.runner.layout.check_limit(max(documents.lengths))
        if not tokens.is_floating_point():
            self.runner.check_ids(ids := documents.packed(tokens)[0], len(ids))
            if self.runner.padding_id is not None:
                check_absent(self.runner.padding_id, ids, None)
        outputs = frozenset({*asked, *[LAST_STATE] * (training or main == LAST_STATE)} - {ATTENTIONS})
        lowered = self._lowered(training, tokens.is_floating_point(), outputs)
        graph, learns = lowered.graph, training and torch.is_grad_enabled()
        if main == LAST_STATE:
            _check_last_state(lowered)
        if learns:
            self._refuse_what_cannot_learn()
        if tokens.is_floating_point():
            tokens = self.runner.as_traced(tokens, graph.program.tokens.meta["val"])
        chosen = {name: self._chosen(graph, name, which) for name, which in asked.items()}
        names = [f"{name}.{at}" for name, (_, own) in chosen.items() if name != ATTENTIONS for at in own]
        is_autocast = training and torch.is_autocast_enabled(device.type)
        autocast = torch.get_autocast_dtype(device.type) if is_autocast else None
        with torch.set_grad_enabled(learns), without_autocast(device):
            tables = {key: x for step in self.planned.passes for key, x in step.learnt_tables().items()}
            weights = {at: self._no_weights(at, documents) for at in chosen.get(ATTENTIONS, (0, ()))[1]}
            call = UncachedCall(documents, tables, training, autocast, lowered.uses_flex, weights)
            found = graph(call, tokens, [main, *(x for x in names if x in graph.results)], self.checkpointing)
        found |= {f"{ATTENTIONS}.{at}": x for at, x in weights.items()}
        layers = {name: tuple(found.get(f"{name}.{at}") for at in range(count)) for name, (count, _) in chosen.items()}
        return {main: found[main], **layers}

    def forget(self) -> None:
        """For a model that has changed in some way that the graph for inference does not show."""
        self._graphs.clear()

    def _chosen(self, graph: UncachedGraph, name: str, which: Any) -> tuple[int, list[int]]:
        """How many such results the model has, and the numbers of those that are wanted."""
        numbers = [int(key.partition(".")[2]) for key in graph.results if key.startswith(f"{name}.")]
        count = len(self.planned.layers) if name == ATTENTIONS else max(numbers, default=-1) + 1
        if not count and name == HIDDEN_STATES:
            raise InputError("output_hidden_states is set, and the original model returns none with one for each token")
        listed = range(count) if which is True else [which] if isinstance(which, int) else which
        if not isinstance(listed, list | tuple | range | set) or not all(x in range(-count, count) for x in listed):
            raise InputError(f"output_{name} is {which!r}. Give True, or a list of numbers from 0 to {count - 1}.")
        return count, sorted({int(x) % count for x in listed})

    def _no_weights(self, index: int, documents: Documents) -> Tensor:
        layer, columns = self.planned.layers[index], documents.columns
        own = [ops.spec_of(node) for node in self.planned.program.attentions()]
        if sum(spec.heads for spec in own if spec.layer == index) != layer.spec.heads:
            raise InputError(f"a pass makes layer {index} attend twice, so it has no one set of attention weights")
        shape = documents.batch, layer.spec.heads, columns, columns
        return torch.zeros(shape, dtype=layer.dtype, device=self.runner.device)

    def _refuse_what_cannot_learn(self) -> None:
        """Each would silently get no gradient."""
        planned, program = self.planned, self.planned.program
        for name, tensor in self.watch.copied:
            if tensor.requires_grad:
                raise PlanError(
                    f"the pass {name} holds a copy of a tensor of shape {list(tensor.shape)}, which needs a gradient "
                    "and cannot get one. Freeze it, or see docs/usage.md for the parameters that can learn."
                )
        traced = planned.stages[FIRST_STAGE].attributes
        for name in (name for name in program.packed if name in traced and traced[name].requires_grad):
            raise PlanError(
                f"[weights] has packed {name}, which therefore cannot learn. Freeze it, as LoRA does, or add its "
                "module to weights.skip."
            )
        if consulted := {id(weight) for weight in program.consulted if weight.requires_grad}:
            names = (name for name, weight in planned.model.named_parameters() if id(weight) in consulted)
            raise UnsupportedModel(
                f"the graph holds the values of {next(names, 'a parameter of a pass')}, since they decide a mask, a "
                "bias or a branch, or a pass has read them. So it cannot learn. Freeze it with requires_grad_(False)."
            )

    def _lowered(self, training: bool, embeds: bool, outputs: frozenset[str]) -> _Lowered:
        if (key := (training, embeds, outputs)) not in self._graphs:
            if self.planned.plan.parallel.tensor > 1 or self.runner.device.type == "hpu":
                raise PlanError(
                    "a model that is split among ranks, or on Gaudi, cannot train or show its layers' outputs. "
                    "Without [parallel], it trains on several processes under DistributedDataParallel."
                )
            with TRACING, _apart_from_the_call(self.runner.device):
                self._graphs[key] = self._lower(training, embeds, outputs)
        return self._graphs[key]

    def _lower(self, training: bool, embeds: bool, outputs: frozenset[str]) -> _Lowered:
        planned, model = self.planned, self.planned.model
        tokens = random_ids(self.runner, 1, min(_CHECKED_LENGTH, planned.found.limit.tokens)).to(self.runner.device)
        if embeds:
            with torch.no_grad():
                tokens = model.get_input_embeddings()(tokens).detach()  # type: ignore[operator]
        if not (training or embeds or outputs):
            return _Lowered(UncachedGraph(planned.uncached), False, False)
        request = replace(
            planned.request, training=training, outputs=outputs, embedded=tokens[:, :1] if embeds else None
        )
        found, passes = self._recognized(request), [x for x in planned.passes if x.phase < Phase.CACHE]
        planned.share_weights_with(program := apply_passes(found, passes))
        if found.limit < planned.stages[FIRST_STAGE].limit or _specs(program) != _specs(planned.uncached):
            raise UnsupportedModel("the model's attention is another one in training mode, or with these outputs")
        graph, uses_flex = UncachedGraph(program), False
        if training:
            short = (
                self._recognized(replace(request, length=TraceRequest.length, fixed=False)) if request.fixed else found
            )
            exact = [x for x in passes if x.exact]
            check_gradient(planned, UncachedGraph(apply_passes(short, exact) if exact else short), tokens)
            uses_flex = self._uses_flex(graph, tokens)
        return _Lowered(graph, uses_flex, _head(program) != _head(found))

    def _uses_flex(self, graph: UncachedGraph, tokens: Tensor) -> bool:
        if not tokens.is_cuda or self.planned.dtype == torch.float64:
            return False
        if reason := why_not_flex(self.planned, graph, tokens):
            self.planned.warn(f"Training does without FlexAttention, and is slower, since {reason}.")
        return not reason

    def _recognized(self, request: TraceRequest) -> Program:
        try:
            found = recognize(request, self.planned.rules)
        except UnsupportedModel as error:
            mode = "in training mode" if request.training else "with these outputs"
            raise UnsupportedModel(f"{mode}, {error}") from error
        for tap in found.calls(ops.tap):
            if len(token_axes(shape_of(operand(tap)))) != 1:
                found.graph.erase_node(tap)
        quantised = [request.model.get_submodule(path) for path in quantised_modules(request.model)]
        for call in found.attributes.values():
            if request.training and isinstance(call, OpaqueCall):  # It holds a copy of its module.
                set_training(call.module, quantised)
        return found


@contextmanager
def _apart_from_the_call(device: torch.device) -> Iterator[None]:
    """From its autocast and its offloading. A resumed run must also draw the same numbers as one that had its graph."""
    own_hooks = saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.random.fork_rng([]), torch.inference_mode(False), without_autocast(device), own_hooks:
        yield


def _specs(program: Program) -> list[Any]:
    return [replace(ops.spec_of(node), dropout=0.0) for node in program.attentions()]


def _head(program: Program) -> list[Any]:
    """The ops after the last hidden state."""
    states = [operand(tap) for tap in program.calls(ops.tap) if Operands(tap).name == LAST_STATE]
    return [node.target for node in sorted(descendants(states) - set(states))]


def _check_last_state(lowered: _Lowered) -> None:
    if LAST_STATE not in lowered.graph.results:
        raise InputError(f"the original model has no base_model that returns a {LAST_STATE}. Call the model itself.")
    if lowered.changes_the_head:
        raise PlanError(
            "the plan or a pass changes the output head, and a caller of base_model, such as TRL's loss, would go past "
            "that. Add the head to weights.skip, or use a trainer that calls the model itself."
        )

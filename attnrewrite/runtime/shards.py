"""Gives a model that was planned without weights just one rank's share of them."""

import math
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from attnrewrite.analysis.sharding import Part
from attnrewrite.ir.program import Program
from attnrewrite.passes.parallel import take
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.arrivals import on_arrival
from attnrewrite.support import ranks
from attnrewrite.support.torch_private import tree_map_only


def load_shard(planned: Planned, load: Callable[[], nn.Module]) -> nn.Module:
    """Call `load`, cutting each weight down as it arrives, so that the whole model is never held."""
    parts = _parts(planned.program)
    with on_arrival(lambda path, weight: take(weight, parts[path]) if path in parts else None):
        return load()


def _parts(program: Program) -> dict[str, Part]:
    return {name: Part(*part) for name, part in program.parts.items() if name in program.attributes}


def adopt_buffers(skeleton: nn.Module, loaded: nn.Module) -> bool:
    """Copy in the buffers that the checkpoint set. If there were any, what was proved from the old ones is void."""
    changed = False
    for own, stored in zip(skeleton.buffers(), loaded.buffers(), strict=True):
        if not torch.equal(own.to(stored), stored):
            own.data, changed = stored.cpu(), True
    return changed


def bind(program: Program, loaded: nn.Module, device: torch.device) -> Program:
    """Point a planned graph at the loaded weights and their device."""
    tensors = dict(chain(loaded.named_parameters(remove_duplicate=False), loaded.named_buffers(remove_duplicate=False)))
    for node in program.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", device)
        if node.op == "get_attr":
            blank = program.attributes[node.target]
            tensor = tensors[node.target] if blank.is_meta else blank.to(device)
            # A weight that the loader set by another road arrives whole.
            is_cut = tensor.shape == blank.shape
            program.attributes[node.target] = tensor if is_cut else take(tensor, Part(*program.parts[node.target]))
    program.device = device
    return program


class WholeWeights(TorchFunctionMode):
    """Lets the model's own code run on a shard: all ranks put a weight together for each op that reads it."""

    def __init__(self, program: Program, skeleton: nn.Module) -> None:
        super().__init__()
        self.shards = {
            id(program.attributes[name]): (part, skeleton.get_parameter(name).shape)
            for name, part in _parts(program).items()
            if isinstance(program.attributes[name], nn.Parameter)
        }

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.shards.pop(id(args[0]), None)
        args, kwargs = tree_map_only(nn.Parameter, self._whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _whole(self, weight: Tensor) -> Tensor:
        if id(weight) not in self.shards or weight.shape == (shape := self.shards[id(weight)][1]):
            return weight
        part = self.shards[id(weight)][0]
        kept = torch.tensor(part.kept, device=weight.device)
        # Ranks that share a KV head hold the same rows, so the sum would count those twice.
        return ranks.largest(weight.new_full(shape, -math.inf).index_copy(part.axis, kept, weight)).nan_to_num(neginf=0)

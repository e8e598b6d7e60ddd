"""Cuts and packs each weight of a model as it is loaded, so that the whole wide model is never held.

A plan for the same model without weights tells what becomes of each.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registry
from torch.overrides import TorchFunctionMode

from attnrewrite.analysis.sharding import Part
from attnrewrite.capture.packed import Unpacking
from attnrewrite.hf.internals import one_weight_at_a_time
from attnrewrite.ir import ops
from attnrewrite.passes.parallel import BindShard, Shard, take
from attnrewrite.passes.pipeline import FIRST_STAGE, run_passes
from attnrewrite.passes.weights import PackWeights
from attnrewrite.plan.planner import Planned
from attnrewrite.support import ranks
from attnrewrite.support.torch_private import tree_map_only

Weights = Mapping[str, Tensor | Unpacking]
"""A model's tensors, under the names that they have when none is packed."""


def load_as_planned(planned: Planned, load: Callable[[], nn.Module], device: torch.device) -> tuple[nn.Module, Weights]:
    """`planned` is of the same model without weights. `load` puts the model on the CPU."""
    parts, packers = _parts(planned), _packers(planned)
    stand_ins: dict[int, tuple[Tensor, Unpacking]] = {}

    def arrive(path: str, weight: Tensor) -> Tensor:
        if id(weight) in stand_ins:  # A tied weight arrives under each of its names.
            return weight
        if path in parts and weight.shape == planned.model.get_parameter(path).shape:
            weight = take(weight, parts[path])
        if path not in packers:
            return weight
        # NaN, so that nothing can be made from it unnoticed, and no two of them pass for a tied pair.
        blank = nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)
        stand_ins[id(blank)] = blank, packers[path](weight.to(device))
        return blank

    with _on_arrival(arrive):
        model = load()
    packed = {
        path: stand_ins[id(x)][1] for path, x in model.named_parameters(remove_duplicate=False) if id(x) in stand_ins
    }
    for path, unpacking in packed.items():
        owner, _, name = path.rpartition(".")
        if name in dict((module := model.get_submodule(owner)).named_parameters(recurse=False)):  # It may be shared.
            unpacking.stand_for(module, name)
    model.to(device).eval()
    tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    return model, {**dict(tensors), **packed}


def _parts(planned: Planned) -> dict[str, Part]:
    """What this rank keeps of each tensor that is cut."""
    program = planned.stages.get(Shard.name, planned.found)
    return {name: Part(*part) for name, part in program.parts.items() if name in program.attributes}


def _packers(planned: Planned) -> dict[str, Callable[[Tensor], Unpacking]]:
    """Under each of its names, what packs a weight, unless the graph or a user's pass may read the wide one too."""
    packing = next((current for current in planned.passes if isinstance(current, PackWeights)), None)
    if packing is None or not all(current.is_built_in for current in planned.given):
        return {}

    def pack(bits: int, is_transposed: bool, weight: Tensor) -> Unpacking:
        return Unpacking(packing.pack(weight, bits, is_transposed), weight.dtype, is_transposed)

    program, weights = planned.program, dict(planned.model.named_parameters(remove_duplicate=False))
    # By name, since a weight that has been cut is another tensor.
    read = {*map(id, program.consulted), *(id(weights[name]) for name in program.attributes if name in weights)}
    by_id = {id(weights[name]): partial(pack, *way) for name, way in program.packed.items() if name in weights}
    return {name: by_id[id(x)] for name, x in weights.items() if id(x) in by_id and id(x) not in read}


@contextmanager
def _on_arrival(change: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """`change` gets a weight with its path, and gives what to keep in its place."""
    places: dict[int, tuple[nn.Module, str]] = {}

    def path_of(module: nn.Module, name: str) -> str:
        return path_of(parent[0], f"{parent[1]}.{name}") if (parent := places.get(id(module))) else name

    def remember(parent: nn.Module, name: str, child: nn.Module) -> None:
        places[id(child)] = parent, name

    def arrive(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or (kept := change(path_of(module, name), weight)) is weight:
            return None
        vars(kept).update(vars(weight))  # transformers marks the weights that it has loaded.
        return kept

    with (
        one_weight_at_a_time(),
        registry.register_module_module_registration_hook(remember),
        registry.register_module_parameter_registration_hook(arrive),
    ):
        yield


def adopt_buffers(skeleton: nn.Module, weights: Weights) -> bool:
    """Copy in the buffers that the checkpoint set. If there were any, what was proved from the old ones is void."""
    changed = False
    for name, own in skeleton.named_buffers():
        if isinstance(stored := weights[name], Tensor) and not torch.equal(own.to(stored), stored):
            own.data, changed = stored.cpu(), True
    return changed


def bind_shard(planned: Planned, model: nn.Module, weights: Weights, device: torch.device) -> None:
    """Turns a plan for the model without weights into one for `model`, which holds this rank's share of them."""
    shards = {name: (part, planned.found.attributes[name].shape) for name, part in _parts(planned).items()}
    planned.model, planned.whole_weights = model, partial(_WholeWeights, weights, shards)
    planned.passes = sorted([*planned.passes, BindShard(weights, device)], key=lambda current: current.phase)
    first, limit = planned.stages[FIRST_STAGE], planned.program.limit
    planned.stages = {FIRST_STAGE: first, **dict(run_passes(first, planned.passes))}
    planned.program.limit = limit


class _WholeWeights(TorchFunctionMode):
    """Lets the model's own code run on a shard: all ranks put a weight together for each op that reads it."""

    def __init__(self, weights: Weights, shards: Mapping[str, tuple[Part, torch.Size]]) -> None:
        super().__init__()
        self.wide = {id(x): shard for name, shard in shards.items() if isinstance(x := weights.get(name), nn.Parameter)}
        self.packed = {
            id(x.codes): (x, *shard) for name, shard in shards.items() if isinstance(x := weights.get(name), Unpacking)
        }

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.wide.pop(id(args[0]), None)
        if func is ops.unpack_weight and id(args[0]) in self.packed:
            unpacking, part, shape = self.packed[id(args[0])]
            weight = _gathered(unpacking(args[0]), part, shape)
            return weight.mT if unpacking.is_transposed else weight
        args, kwargs = tree_map_only(nn.Parameter, self._whole, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _whole(self, weight: Tensor) -> Tensor:
        return _gathered(weight, *self.wide[id(weight)]) if id(weight) in self.wide else weight


def _gathered(weight: Tensor, part: Part, shape: torch.Size) -> Tensor:
    if weight.shape == shape:
        return weight
    kept = torch.tensor(part.kept, device=weight.device)
    # Ranks that share a KV head hold the same rows, so the sum would count those twice.
    return ranks.largest(weight.new_full(shape, -math.inf).index_copy(part.axis, kept, weight)).nan_to_num(neginf=0)

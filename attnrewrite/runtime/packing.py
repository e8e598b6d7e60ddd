"""Loads a model with those weights packed that its plan would pack, so that the wide ones are never all there."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from attnrewrite.capture.packed import Unpacking
from attnrewrite.passes.weights import PackWeights
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.arrivals import on_arrival


def load_packed(planned: Planned, load: Callable[[], nn.Module], device: torch.device) -> nn.Module:
    """`planned` is of the same model without weights. `load` puts the model on the CPU."""
    packing = next(current for current in planned.passes if isinstance(current, PackWeights))
    ways = _ways(planned)
    stand_ins: dict[int, tuple[Tensor, Unpacking]] = {}

    def pack(path: str, weight: nn.Parameter) -> Tensor | None:
        if path not in ways or id(weight) in stand_ins:
            return None
        bits, is_transposed = ways[path]
        packed = packing.pack(weight.to(device), bits, is_transposed)
        # NaN, so that nothing can be made from it unnoticed, and no two of them pass for a tied pair.
        blank = nn.Parameter(weight.new_full((), torch.nan).expand(weight.shape), requires_grad=False)
        stand_ins[id(blank)] = blank, Unpacking(packed, weight.dtype, is_transposed)
        return blank

    with on_arrival(pack):
        model = load()
    for module in list(model.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            if id(weight) in stand_ins:
                stand_ins[id(weight)][1].stand_for(module, name)
    return model.to(device).eval()


def _ways(planned: Planned) -> dict[str, tuple[int, bool]]:
    """Under each of its names, how a weight is packed, unless the graph reads the wide one too."""
    weights = dict(planned.model.named_parameters(remove_duplicate=False))
    read = set(map(id, [*planned.program.attributes.values(), *planned.program.consulted]))
    by_id = {id(weights[name]): way for name, way in planned.program.packed.items() if name in weights}
    return {name: by_id[id(x)] for name, x in weights.items() if id(x) in by_id and id(x) not in read}

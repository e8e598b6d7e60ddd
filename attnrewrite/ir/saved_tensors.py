"""The tensors of a saved program. A model's weights are named, and all others are stored."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.errors import InputError
from attnrewrite.ir.encoding import NotSerialisable
from attnrewrite.ir.program import Program
from attnrewrite.support.identity import full_digest


class TensorWriter:
    def __init__(self, program: Program, model: nn.Module) -> None:
        self.entries: list[dict[str, Any]] = []
        self.stored: dict[str, Tensor] = {}
        self._places: dict[int, int] = {}
        self._consulted = set(map(id, program.consulted))
        self._names: dict[int, list[str]] = defaultdict(list)
        self._parts: dict[int, Any] = {}
        weights = dict(model.named_parameters(remove_duplicate=False))
        for name, weight in weights.items():
            self._names[id(weight)].append(name)
        for name in weights.keys() & program.attributes.keys():
            held = program.attributes[name]
            if name in program.parts:
                self._names[id(held)] = self._names[id(weights[name])]
                self._parts[id(held)] = program.parts[name]
            elif held is not weights[name]:
                raise NotSerialisable(
                    f"the program's {name} is not this model's. Pass the model that it was made from."
                )

    def place_of(self, tensor: Tensor) -> int:
        """One entry for each tensor, however many names the program has for it."""
        if id(tensor) not in self._places:
            self._places[id(tensor)] = len(self.entries)
            self.entries.append(self._entry(tensor))
        return self._places[id(tensor)]

    def _entry(self, tensor: Tensor) -> dict[str, Any]:
        entry: dict[str, Any] = {"shape": tuple(tensor.shape), "dtype": tensor.dtype, "device": tensor.device}
        if id(tensor) in self._names:
            digest = full_digest([tensor]) if id(tensor) in self._consulted else None
            return entry | {"names": self._names[id(tensor)], "part": self._parts.get(id(tensor)), "digest": digest}
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.layout is not torch.strided:
            raise NotSerialisable(f"a constant {type(tensor).__name__} on {tensor.device} has no plain values to store")
        key = str(len(self.entries))
        # A copy of its bytes, since safetensors takes neither every dtype nor two tensors that share memory.
        plain = tensor.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
        self.stored[key] = plain.flatten().view(torch.uint8)
        return entry | {"key": key, "is_parameter": isinstance(tensor, nn.Parameter)}


def read_tensor(entry: dict[str, Any], stored: dict[str, Tensor], weights: dict[str, nn.Parameter]) -> Tensor:
    if "names" in entry:
        return _bound(entry, weights)
    tensor = stored[entry["key"]].view(entry["dtype"]).view(entry["shape"]).to(entry["device"], copy=True)
    return nn.Parameter(tensor, requires_grad=False) if entry["is_parameter"] else tensor


def _bound(entry: dict[str, Any], weights: dict[str, nn.Parameter]) -> Tensor:
    name, *tied = entry["names"]
    if name not in weights:
        raise InputError(f"the model has no weight {name}")
    weight = weights[name]
    # The graph may read tied weights under one name.
    if untied := [other for other in tied if weights.get(other) is not weight]:
        raise InputError(f"{untied[0]} was tied to {name}, and in this model it is not")
    if entry["part"] and weight.shape != entry["shape"]:  # A model that was loaded for one rank is cut already.
        axis, kept = entry["part"]
        if max(kept) < weight.shape[axis]:
            taken = weight.detach().index_select(axis, torch.tensor(kept, device=weight.device))
            weight = nn.Parameter(taken, requires_grad=False)
    found = f"{weight.dtype} {list(weight.shape)} on {weight.device}"
    if found != (expected := f"{entry['dtype']} {list(entry['shape'])} on {entry['device']}"):
        raise InputError(f"{name} was {expected}, and in this model it is {found}")
    if entry["digest"] and entry["digest"] != full_digest([weight]):
        raise InputError(f"the graph was decided by the values of {name}, and this model has others")
    return weight

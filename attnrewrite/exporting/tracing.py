"""Names an export's inputs and outputs, and traces the graph as a pure function of them, for any batch and bucket."""

from collections import Counter
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from attnrewrite.backends.lowering import Table
from attnrewrite.backends.portable.frame import Carried, PortableFrame
from attnrewrite.backends.portable.lowering import Portable
from attnrewrite.exporting.formats import Format
from attnrewrite.exporting.manifest import CacheEntry, Interface, Port, StateEntry
from attnrewrite.ir.nodes import dtype_of, shape_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL, ring_slots
from attnrewrite.plan.planner import Planned
from attnrewrite.support.torch_private import sizes_may_be_one

_SHIFTS = ("__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift")
_SIDES = {"k": "key", "v": "value"}
_UNSTATED_LENGTH = 4096
"""For a model that has no window and does not say how long its training sequences were."""


def interface_of(planned: Planned, target: Format) -> Interface:
    program = planned.program
    most = _most_slots(planned)
    endless = all(store.spec.sinks + store.spec.reach <= most for store in program.stores)
    max_length = program.limit.tokens if endless else most

    inputs = [
        Port("input_ids", ["batch", "tokens"], "int64"),
        Port("input_lengths", ["batch"], "int64"),
        Port("past_lengths", ["batch"], "int64"),
        Port("logit_columns", ["batch", "columns"], "int64"),
    ]
    outputs = [Port("logits", ["batch", "columns", shape_of(program.logits)[-1]], _name(dtype_of(program.logits)))]

    def carry(past: str, name: str, shape: list[int | str], dtype: torch.dtype) -> tuple[str, str]:
        inputs.append(Port(f"{past}.{name}", ["batch", *shape], _name(target.carries_as(dtype))))
        outputs.append(replace(inputs[-1], name=f"present.{name}"))
        return inputs[-1].name, outputs[-1].name

    cache = []
    in_layer, seen = Counter(store.layer for store in program.stores), Counter[int]()
    for store in program.stores:
        label = f"{store.layer}.{seen[store.layer]}" if in_layer[store.layer] > 1 else str(store.layer)
        seen[store.layer] += 1
        capacity = min(ring_slots(store.spec.sinks, store.spec.reach), most)
        for part, size, dtype in store.parts:
            side, *rest = part.partition("_")
            name = "".join([f"{label}.", _SIDES.get(side, side), *rest])
            ports = carry("past_key_values", name, [store.heads, f"slots_{capacity}", size], dtype)
            cache.append(CacheEntry(*ports, capacity))
    states = [StateEntry(*carry("past", f"state.{at}", [*x.shape], x.dtype)) for at, x in enumerate(program.mixers)]

    buckets, largest = [0], max((entry.capacity for entry in cache), default=0)
    while buckets[-1] < largest:
        buckets.append(min(planned.plan.buckets.round_up(buckets[-1] + 1), largest))
    return Interface(inputs, outputs, cache, buckets[1:], max_length if max_length < FULL else None, states)


def _most_slots(planned: Planned) -> int:
    """A file cannot grow as the runtime's cache does, so every export has a largest bucket."""
    ring = max((ring_slots(store.spec.sinks, store.spec.reach) for store in planned.program.stores), default=0)
    usual = ring if ring < FULL else planned.trained_length or _UNSTATED_LENGTH
    return min(planned.plan.buckets.most_slots or usual, planned.program.limit.tokens)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def trace(program: Program, interface: Interface, own_lowerings: Table) -> ExportedProgram:
    # Sizes that differ, so that no two axes are taken for one.
    axes = dict.fromkeys(size for port in interface.inputs for size in port.shape if isinstance(size, str))
    sizes: dict[int | str, int] = {axis: 3 + 2 * index for index, axis in enumerate(axes)}
    example, dynamic = {}, {}
    for port in interface.inputs:
        shape = [sizes[size] if size in sizes else int(size) for size in port.shape]
        example[port.name] = torch.zeros(shape, dtype=getattr(torch, port.dtype))
        dynamic[port.name] = {index: Dim.DYNAMIC for index, size in enumerate(port.shape) if size in sizes}
    # Otherwise torch assumes that no axis has size 1, as batch and tokens have in most calls.
    with torch.no_grad(), sizes_may_be_one():
        named = _WithPorts(program, interface, own_lowerings)
        return torch.export.export(named, (example,), dynamic_shapes=(dynamic,), strict=False)


class _WithPorts(nn.Module):
    """Gives the graph the inputs and outputs that the manifest lists."""

    def __init__(self, program: Program, interface: Interface, own_lowerings: Table) -> None:
        super().__init__()
        self.model = Portable(program, own_lowerings)
        self.interface = interface
        specs = (store.spec for store in program.stores for _ in store.parts)
        self.capacities = {spec: entry.capacity for spec, entry in zip(specs, interface.cache, strict=True)}

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        ids = inputs["input_ids"]
        frame = PortableFrame(inputs["past_lengths"], inputs["input_lengths"], ids.shape[1], self.capacities)
        keep = inputs["logit_columns"] + torch.arange(frame.batch)[:, None] * frame.width
        carried = {x.output: Carried(inputs[x.input]) for x in (*self.interface.cache, *self.interface.states)}
        with _SignedShifts():
            flat = ids.reshape(1, -1), frame.positions.reshape(-1), keep.reshape(-1)
            logits = self.model(*flat, frame, [*carried.values()])
        logits = logits.reshape(*keep.shape, logits.shape[-1])
        present = {name: x.present for name, x in carried.items()}
        return {"logits": logits.masked_fill(self._overflows(frame, inputs)[..., None], torch.nan), **present}

    def _overflows(self, frame: PortableFrame, inputs: dict[str, Tensor]) -> Tensor:
        """Rows that do not fit. ONNX cannot raise an error, and NaN is better than logits that look right."""
        overflows = frame.end > (self.interface.max_length or FULL)
        for capacity, name in {entry.capacity: entry.input for entry in self.interface.cache}.items():
            overflows = overflows | (frame.end.clamp(max=capacity) > inputs[name].shape[2])
        return overflows


class _SignedShifts(TorchFunctionMode):
    """Codecs shift bytes, and onnxscript 0.7 gives the shift of a uint8 the type int8."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if getattr(function, "__name__", "") in _SHIFTS and result.dtype == torch.uint8:
            return function(*(x.int() if isinstance(x, Tensor) else x for x in args)).to(torch.uint8)
        return result

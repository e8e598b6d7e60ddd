"""Traces the portable graph as a pure function of named tensors, for any batch, width and bucket."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.overrides import TorchFunctionMode

from attnrewrite.backends.lowering import Table
from attnrewrite.backends.portable.frame import Carried, PortableFrame
from attnrewrite.backends.portable.lowering import Portable
from attnrewrite.exporting.manifest import CacheEntry, Interface, StateEntry
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.support.torch_private import sizes_may_be_one

_SHIFTS = ("__lshift__", "__rshift__", "bitwise_left_shift", "bitwise_right_shift")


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
        entries: list[CacheEntry | StateEntry] = [*self.interface.cache, *self.interface.states]
        carried = {entry.output: Carried(inputs[entry.input]) for entry in entries}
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

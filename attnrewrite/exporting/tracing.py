"""Traces the portable backend's graph as a pure function of named tensors, for any batch, width and bucket."""

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from attnrewrite.backends.lowering import Table
from attnrewrite.backends.portable.frame import Frame, Ring, Stored
from attnrewrite.backends.portable.lowering import Portable
from attnrewrite.exporting.manifest import Interface
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.support.torch_private import sizes_may_be_one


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
        return torch.export.export(
            _Named(Portable(program, own_lowerings), interface), (example,), dynamic_shapes=(dynamic,), strict=False
        )


class _Named(nn.Module):
    """Gives the graph the inputs and outputs that the manifest lists."""

    def __init__(self, model: Portable, interface: Interface) -> None:
        super().__init__()
        self.model = model
        self.interface = interface

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        ids = inputs["input_ids"]
        frame = Frame(inputs["past_lengths"], inputs["input_lengths"], ids.shape[1])
        keep = inputs["logit_columns"] + torch.arange(frame.batch)[:, None] * frame.width
        stores = {
            entry.output: Stored(inputs[entry.input], Ring(sinks, entry.capacity))
            for entry, sinks in zip(self.interface.cache, self.model.sinks, strict=True)
        }
        logits = self.model(
            ids.reshape(1, -1), frame.positions.reshape(-1), keep.reshape(-1), frame, [*stores.values()]
        )
        logits = logits.reshape(*keep.shape, logits.shape[-1])
        present = {name: frame.present(stored) for name, stored in stores.items()}
        return {"logits": logits.masked_fill(self._overflows(frame, inputs)[..., None], torch.nan), **present}

    def _overflows(self, frame: Frame, inputs: dict[str, Tensor]) -> Tensor:
        """Rows that do not fit. ONNX cannot raise an error, and NaN is better than logits that look right."""
        overflows = frame.end > (self.interface.max_length or FULL)
        for capacity, name in {entry.capacity: entry.input for entry in self.interface.cache}.items():
            overflows = overflows | (frame.end.clamp(max=capacity) > inputs[name].shape[2])
        return overflows

"""The planned graph as a pure function of named tensors, traced for any batch, width and bucket."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.fx import Node
from torch.fx.node import map_aggregate

from attnrewrite.errors import PlanError, UnsupportedModel
from attnrewrite.exporting import standard
from attnrewrite.exporting.manifest import Interface
from attnrewrite.ir import ops, reference
from attnrewrite.ir.nodes import describe, module_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL
from attnrewrite.torch_private import sizes_may_be_one

_STANDARD: dict[Any, Callable[..., Tensor]] = {
    ops.rope: reference.rope,
    ops.expand_heads: reference.expand_heads,
    ops.absmax_scale: reference.absmax_scale,
    ops.angles: standard.angles,
    ops.quantize: standard.quantize,
    ops.routed_linear: standard.routed_linear,
}
_OWN_INPUTS = ("positions", "start", "count", "keep")
_CPU = torch.device("cpu")


def refuse_the_unportable(program: Program) -> None:
    if program.calls(ops.observe):
        raise PlanError("a plan that measures cannot be exported. Measure first, then export with the scales.")
    for node in program.graph.nodes:
        if node.op == "call_module":
            raise UnsupportedModel(
                f"{module_of(node) or node.target} runs as Python code, which an export cannot hold. "
                "If it is quantised, load the model in full precision; otherwise add a rule that explains it."
            )
        if getattr(node.target, "namespace", "aten") not in ("aten", "attnrewrite"):
            raise UnsupportedModel(f"{describe(node)} is not a standard op. Add a rule that replaces it.")


def trace(program: Program, interface: Interface) -> ExportedProgram:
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
        return torch.export.export(_Portable(program, interface), (example,), dynamic_shapes=(dynamic,), strict=False)


class _Portable(nn.Module):
    """Runs on the CPU wherever the model is, so that the file loads on any machine."""

    def __init__(self, program: Program, interface: Interface) -> None:
        super().__init__()
        self.nodes, self.interface = tuple(program.graph.nodes), interface
        _, *others = program.graph.find_nodes(op="placeholder")
        stores = [node for node in others if node.target not in _OWN_INPUTS]
        sinks = [store.spec.sinks for store in program.stores for _ in store.parts]
        self.stores = {
            node.name: (entry, standard.Ring(count, entry.capacity))
            for node, entry, count in zip(stores, interface.cache, sinks, strict=True)
        }
        self.weight_names: dict[str, str] = {}
        first_names: dict[Any, str] = {}
        for node in program.graph.find_nodes(op="get_attr"):
            weight = program.attributes[node.target]
            # Tied weights have two names, and are stored under the first.
            identity = (weight.data_ptr(), weight.shape, weight.stride(), weight.dtype)
            self.weight_names[node.name] = first_names.setdefault(identity, node.name)
            if first_names[identity] == node.name:
                self.register_buffer(node.name, weight.detach().cpu().contiguous())

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        ids = inputs["input_ids"]
        step = standard.Step(inputs["past_lengths"], inputs["input_lengths"], ids.shape[1])
        keep = inputs["logit_columns"] + torch.arange(step.batch)[:, None] * step.width
        values: dict[str, Any] = {
            self.nodes[0].name: ids.reshape(1, -1),
            "positions": step.positions.reshape(-1),
            "keep": keep.reshape(-1),
        }

        def resolve(argument: Any) -> Any:
            if isinstance(argument, Node):
                return values[argument.name]
            return _CPU if isinstance(argument, torch.device) else argument

        for node in self.nodes:
            target: Any = node.target
            args: Any = node.args
            if node.op == "get_attr":
                values[node.name] = getattr(self, self.weight_names[node.name])
            elif target is ops.append:
                for store, chunk in zip(*args[:2], strict=True):
                    entry, ring = self.stores[store.name]
                    values[store.name] = standard.Stored(inputs[entry.input], values[chunk.name], ring)
            elif node.op == "call_function":
                kwargs: Any = node.kwargs
                if target is ops.attention:
                    target = step.attention
                    kwargs = {key: value for key, value in kwargs.items() if key not in ("start", "count", "clipped")}
                args, kwargs = map_aggregate((args, kwargs), resolve)
                values[node.name] = _STANDARD.get(target, target)(*args, **kwargs)

        logits = resolve(self.nodes[-1].args[0])
        logits = logits.reshape(*keep.shape, logits.shape[-1])
        present = {entry.output: step.append(values[name]) for name, (entry, _) in self.stores.items()}
        return {"logits": logits.masked_fill(self._overflows(step, inputs)[..., None], torch.nan), **present}

    def _overflows(self, step: standard.Step, inputs: dict[str, Tensor]) -> Tensor:
        """Rows that do not fit. ONNX cannot raise an error, and NaN is better than logits that look right."""
        overflows = step.end > (self.interface.max_length or FULL)
        for capacity, name in {entry.capacity: entry.input for entry in self.interface.cache}.items():
            overflows = overflows | (step.end.clamp(max=capacity) > inputs[name].shape[2])
        return overflows

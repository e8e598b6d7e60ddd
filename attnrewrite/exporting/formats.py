"""The two file formats: what each can hold, and how it is written and loaded."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from attnrewrite.backends.lowering import Table
from attnrewrite.backends.portable.blocks import block_table, refuse_other_weights
from attnrewrite.errors import BackendUnavailable, InputError, PlanError, UnsupportedModel
from attnrewrite.exporting.manifest import Interface
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import dtype_of
from attnrewrite.ir.program import Program

Run = Callable[[dict[str, Tensor]], dict[str, Tensor]]

_OPSETS = range(18, 24)
_MOST_INLINE_BYTES = 2_000_000_000
"""A protobuf ends at 2 GiB, and the nodes need room too."""


@dataclass(frozen=True)
class Pt2:
    opset: None = None

    name: ClassVar = "pt2"
    files: ClassVar = ("model.pt2",)

    def refuse_what_it_cannot_hold(self, program: Program) -> None:
        """It holds every standard op and dtype of torch."""

    def carries_as(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype in which a part of the cache enters and leaves the graph."""
        return dtype

    def own_lowerings(self) -> Table:
        return {}

    def write(self, exported: ExportedProgram, interface: Interface, folder: Path) -> None:
        exported.example_inputs = None  # They would be pickled.
        for module in exported.graph_module.modules():  # The body of a loop is a graph of its own.
            for node in module.graph.nodes if isinstance(module, fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # It names folders on this machine.
        with _quietly():
            torch.export.save(exported, folder / self.files[0])

    def load(self, folder: Path) -> Run:
        with _quietly():
            return torch.export.load(folder / self.files[0]).module()


@dataclass(frozen=True)
class Onnx:
    opset: int

    name: ClassVar = "onnx"
    files: ClassVar = ("model.onnx", "model.onnx.data")

    def __post_init__(self) -> None:
        if type(self.opset) is not int or self.opset not in _OPSETS:
            raise InputError(f"the opset is {self.opset!r}; use one from {_OPSETS[0]} to {_OPSETS[-1]}")
        if missing := [name for name in ("onnx", "onnxscript", "onnxruntime") if not find_spec(name)]:
            raise BackendUnavailable(f"ONNX export needs {', '.join(missing)}: pip install {' '.join(missing)}")

    def refuse_what_it_cannot_hold(self, program: Program) -> None:
        refuse_other_weights(program)
        if program.calls(ops.quantize):
            raise PlanError(
                "an ONNX export cannot hold FP8, which numpy has no type for. Use the pt2 format, or remove [fp8]."
            )
        if any(dtype_of(node) == torch.bfloat16 for node in program.attentions() + program.mixer_calls()):
            raise UnsupportedModel(
                "an ONNX export cannot hold bfloat16, which numpy has no type for. "
                "Use the pt2 format, or load the model in float32 or float16."
            )

    def carries_as(self, dtype: torch.dtype) -> torch.dtype:
        """numpy has no type for bfloat16, in which a codec may keep its scales."""
        return torch.float32 if dtype == torch.bfloat16 else dtype

    def own_lowerings(self) -> Table:
        return block_table()

    def write(self, exported: ExportedProgram, interface: Interface, folder: Path) -> None:
        import onnx_ir
        from onnx_ir.passes import common

        with _quietly():
            converted = torch.onnx.export(
                exported,
                input_names=[port.name for port in interface.inputs],
                output_names=[port.name for port in interface.outputs],
                opset_version=self.opset,
                optimize=False,  # It would copy weights in order to transpose them. Runtimes optimise as they load.
                verbose=False,
            )
        assert converted is not None
        model, graph = converted.model, converted.model.graph
        if (written := model.opset_imports[""]) != self.opset:
            raise InputError(f"this torch cannot write opset {self.opset} for this model. Use opset {written}.")
        for value, port in zip([*graph.inputs, *graph.outputs], interface.inputs + interface.outputs, strict=True):
            value.shape = onnx_ir.Shape(port.shape)
        common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)  # For the dtypes.
        for node in graph.all_nodes():
            # onnxruntime 1.32 prints a warning for each of these that it cannot fold.
            if node.op_type == "CastLike" and (like := node.inputs[1]) is not None and like.dtype is not None:
                node.op_type = "Cast"
                node.attributes.add(onnx_ir.AttrInt64("to", like.dtype))
                node.resize_inputs(1)
        _store_transposed(graph)
        for tidy in (common.RemoveUnusedNodesPass, common.RemoveUnusedOpsetsPass, common.ClearMetadataAndDocStringPass):
            tidy()(model)
        weights: list[Any] = [value.const_value for value in graph.initializers.values()]
        is_large = sum(weight.nbytes for weight in weights) > _MOST_INLINE_BYTES
        onnx_ir.save(model, folder / self.files[0], external_data=self.files[1] if is_large else None)

    def load(self, folder: Path) -> Run:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # Failures arrive as exceptions.
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(folder / self.files[0], options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]

        def run(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
            outputs = session.run(names, {name: tensor.numpy() for name, tensor in inputs.items()})
            return dict(zip(names, map(torch.from_numpy, outputs), strict=True))

        return run


def _store_transposed(graph: Any) -> None:
    """Quantisers look for a MatMul's weight among the constants. Each is copied only while it is being written."""
    import onnx_ir

    for node in [node for node in graph if node.op_type == "Transpose"]:
        weight = node.inputs[0]
        order = node.attributes.get_ints("perm", (1, 0))
        if weight.is_initializer() and len(weight.uses()) == 1 and len(weight.shape) == 2 and list(order) == [1, 0]:
            held, shape = weight.const_value, onnx_ir.Shape(weight.shape[::-1])
            transposed = partial(lambda held: onnx_ir.Tensor(held.numpy().T.copy()), held)
            weight.const_value = onnx_ir.LazyTensor(transposed, held.dtype, shape, name=weight.name)
            weight.shape = shape
            onnx_ir.convenience.replace_all_uses_with(node.outputs[0], weight)
            graph.remove(node, safe=True)


Format = Onnx | Pt2


def format_named(name: str, opset: int | None) -> Format:
    if name == "onnx":
        return Onnx(_OPSETS[0] if opset is None else opset)
    if name != "pt2":
        raise InputError(f"the format is {name!r}; choose onnx or pt2")
    if opset is not None:
        raise InputError("an opset belongs to the onnx format; leave it out for pt2")
    return Pt2()


@contextmanager
def _quietly() -> Iterator[None]:
    """torch's exporters talk of packages and deprecations that do not concern the user."""
    levels = {log: log.level for log in map(logging.getLogger, ("torch.onnx", "torch.export", "torch._export"))}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)

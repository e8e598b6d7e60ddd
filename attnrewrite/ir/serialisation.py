"""A program of any stage as one safetensors file, with a JSON description in its header.

Loading runs no code from the file. But fx and the backends write Python, Triton and C++ from a graph, so each name
and number that they would write is checked first. The file does not say whether a model computes the same as the one
that was traced: that is for the caller to know.
"""

import json
import keyword
import re
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx import Node

from attnrewrite.errors import InputError
from attnrewrite.ir import ops
from attnrewrite.ir.encoding import NotSerialisable, check_types, decode, encode, find_function, function_name, record
from attnrewrite.ir.nodes import arguments
from attnrewrite.ir.program import Program
from attnrewrite.ir.saved_tensors import TensorWriter, read_tensor
from attnrewrite.support.files import PathLike
from attnrewrite.support.tensor_files import TensorFormat
from attnrewrite.support.torch_private import schema_of

FORMAT = TensorFormat("program", 1, ("program",), "save_program()")

META_KEYS = frozenset({"val", "varies", "module"})
"""All that `node.meta` may hold: two facts that follow from the graph, and where in the model the node came from."""

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_PATH_PART = re.compile(r"(?!__)[\w-]+", re.ASCII)


def save_program(program: Program, model: nn.Module, path: PathLike) -> None:
    """Weights of `model`, from which the program was made, are saved by name only."""
    writer = TensorWriter(program, model)
    for name, value in program.attributes.items():
        if isinstance(value, nn.Module):
            raise NotSerialisable(f"the graph calls the opaque module {name}, whose code a file cannot hold")
    content = {field.name: getattr(program, field.name) for field in fields(program) if field.name != "graph"}
    places = {node: place for place, node in enumerate(program.graph.nodes)}
    description = {"fields": encode(content, {Tensor: writer.place_of})}
    description["nodes"] = [_encoded(node, places) for node in places]
    description["tensors"] = encode(writer.entries, {})
    text = json.dumps(description, separators=(",", ":"), allow_nan=False)
    FORMAT.write(path, {"program": text}, writer.stored)


def load_program(path: PathLike, model: nn.Module) -> Program:
    """The saved program, reading the weights of `model`."""
    header, stored = FORMAT.read(path)
    weights = dict(model.named_parameters(remove_duplicate=False))
    try:
        description = json.loads(header["program"])
        tensors = [read_tensor(entry, stored, weights) for entry in decode(description["tensors"], {})]
        content = decode(description["fields"], {"tensor": tensors.__getitem__})
        for name in content["attributes"]:
            _check_path(name)
        program: Program = record(Program, content | {"graph": _graph(description["nodes"], content["attributes"])})
    except InputError as error:
        raise InputError(f"the program {path} belongs to another model: {error}") from None
    except (NotSerialisable, ValueError, TypeError, LookupError, AttributeError, RuntimeError) as error:
        raise InputError(f"the program {path} cannot be loaded: {error!s:.300}") from None
    return program


def _encoded(node: Node, places: dict[Node, int]) -> dict[str, Any]:
    operands: Any = {Node: places.__getitem__}
    shapes: Any = {Tensor: lambda x: [[*x.shape], x.dtype]}
    if unknown := sorted(node.meta.keys() - META_KEYS):
        raise NotSerialisable(f"{node.name} keeps {', '.join(unknown)} in its meta. Put that in the graph or a field.")
    target = function_name(node.target) if node.op == "call_function" else node.target
    _check_names(node.op, node.name, target)
    return {
        "op": node.op,
        "name": node.name,
        "target": target,
        "args": encode(list(node.args), operands),
        "kwargs": {name: encode(value, operands) for name, value in node.kwargs.items()},
        "meta": {key: encode(value, shapes) for key, value in sorted(node.meta.items())},
    }


def _graph(entries: list[dict[str, Any]], attributes: dict[str, Any]) -> fx.Graph:
    graph = fx.Graph()
    nodes: dict[int, Node] = {}
    operands = {"node": nodes.__getitem__}
    shapes = {"tensor": lambda given: torch.empty(given[0], dtype=given[1], device="meta")}
    for place, entry in enumerate(entries):
        op = entry["op"]
        _check_names(op, entry["name"], entry["target"])
        target = find_function(entry["target"]) if op == "call_function" else entry["target"]
        args = tuple(decode(entry["args"], operands))
        kwargs = {name: decode(value, operands) for name, value in entry["kwargs"].items()}
        schema = schema_of(target)
        if unknown := kwargs.keys() - {argument.name for argument in (schema.arguments if schema else ())}:
            raise ValueError(f"{entry['target']} takes no {sorted(unknown)}")
        if op == "get_attr" and not isinstance(attributes.get(target), Tensor):
            raise ValueError(f"it has no tensor {target}")
        if op != "call_function" and len(args) != (op == "output"):
            raise ValueError(f"{entry['name']} has the wrong number of arguments")
        node = nodes[place] = graph.create_node(op, target, args, kwargs, entry["name"])
        node.meta.update((key, decode(value, shapes)) for key, value in entry["meta"].items() if key in META_KEYS)
        if ops.is_ours(node):
            _check_text(node)
    if [node for node in nodes.values() if node.op == "output"] != [nodes.get(len(nodes) - 1)]:
        raise ValueError("its graph does not end with its one output")
    return graph


def _check_names(op: str, name: str, target: Any) -> None:
    if op not in ("placeholder", "get_attr", "call_function", "output"):
        raise NotSerialisable(f"a saved graph has no nodes of the kind {op!r:.80}")
    _check_name(name)
    if op == "get_attr":
        _check_path(target)
    elif op != "call_function":
        _check_name(target)
        # An input becomes a parameter of `forward`. fx renames a node, but no parameter, that would hide `torch`.
        if op == "placeholder" and (target == "self" or fx.Graph().placeholder(target).name != target):
            raise NotSerialisable(f"an input cannot be called {target}")


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or keyword.iskeyword(name):
        raise NotSerialisable(f"{name!r:.80} is not a plain name")


def _check_path(path: str) -> None:
    if not all(map(_PATH_PART.fullmatch, path.split("."))):
        raise NotSerialisable(f"{path!r:.80} is not a plain path of attributes")


def _check_text(node: Node) -> None:
    """fx quotes the text that an op is given, but backends write what our ops are given into their kernels."""
    for name, value in arguments(node).items():
        words = [value]
        if name == "spec":
            spec = ops.SPECS[node.target].loads(value)
            check_types(spec)
            words = list(getattr(spec, "shared_scales", ()))
        for word in words:
            if isinstance(word, str):
                _check_name(word)

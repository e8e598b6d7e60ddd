"""A part of a graph as text, in which every name is defined before it is used."""

import json
import re
from collections import Counter
from itertools import count
from typing import Any

from torch.fx import Node

from attnrewrite.expr.expressions import from_json
from attnrewrite.ir import ops
from attnrewrite.ir.nodes import TOKENS, dtype_of, grows, is_tensor, module_of, op_name, shape_of
from attnrewrite.ir.program import Program

LEGEND = (
    "N is the number of tokens. <...> comes from outside the listing.",
    "In a mask or a score, h is the head, and q and k are the two positions.",
)
_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "fp8", "int64": "i64"}
_SHOWN_BY_SHAPES = ("layer", "heads", "key_size", "value_size")
_INPUTS = {
    "positions": "each token's position",
    "start": "each row's earlier tokens",
    "count": "each row's new tokens",
    "keep": "the tokens whose logits are wanted",
}
_NUMBERED = re.compile(r"(?:[^.]+\.)*?\d+(?=\.|$)")


def layer_nodes(program: Program, layer: int) -> list[Node]:
    """The calls made by the module that holds this layer's attention."""
    own = [node for node in program.attentions() if ops.spec_of(node).layer == layer]
    earlier = [node for node in program.attentions() if node < own[0]]
    later = [node for node in program.attentions() if node > own[-1]]
    return [
        node
        for node in module_nodes(program, module_of(own[0]))
        if not (earlier and node <= earlier[-1]) and not (later and node >= later[0])
    ]


def module_nodes(program: Program, module: str) -> list[Node]:
    """The calls made by a module and by those inside it."""
    calls = (node for node in program.graph.nodes if node.op.startswith("call"))
    return [node for node in calls if f"{module_of(node)}.".startswith(f"{module}." if module else "")]


def blocks_of(program: Program) -> list[str]:
    """The outermost numbered modules, such as `model.layers.0`, in the order in which they run."""
    found = (_NUMBERED.match(module_of(node)) for node in module_nodes(program, ""))
    return list(dict.fromkeys(match[0] for match in found if match))


def type_of(node: Node) -> str:
    if not is_tensor(node):
        return ""
    dtype = str(dtype_of(node)).removeprefix("torch.")
    sizes = (
        f"{round(size / TOKENS)}N".removeprefix("1N") or "N" if grows(size) else str(size) for size in shape_of(node)
    )
    return f"{_DTYPES.get(dtype, dtype)}[{','.join(sizes)}]"


class Listing:
    """Prints nodes under short names, which stay the same from one pass's graph to the next."""

    def __init__(self) -> None:
        self.names: dict[Any, str] = {}

    def name(self, node: Node, is_outside: bool = False) -> str:
        key = identity(node)
        if key not in self.names:
            stem, taken = _stem(node, is_outside), set(self.names.values())
            candidates = (f"{stem}_{number}" if number else stem for number in count())
            self.names[key] = next(name for name in candidates if name not in taken)
        return self.names[key]

    def lines(self, nodes: list[Node], with_modules: bool = False) -> list[str]:
        lines, defined, module = [], set(nodes), None
        calls = Counter(map(module_of, nodes))
        for node in nodes:
            # A module of one call, such as a linear layer, needs no heading of its own.
            own = module_of(node) if calls[module_of(node)] > 1 else module_of(node).rpartition(".")[0]
            if with_modules and module != (module := own):
                lines.append(f"# in {module or 'the top module'}")
            for used in node.all_input_nodes:
                if used not in defined and (line := self._outside(used)) not in lines:
                    lines.append(line)
                defined.add(used)
            given = [*map(self._argument, node.args), *(f"{key}={self._argument(x)}" for key, x in node.kwargs.items())]
            call = f"{node.target if node.op == 'call_module' else op_name(node)}({', '.join(filter(None, given))})"
            lines.append(f"{self.name(node)} = {call}  {type_of(node)}".rstrip() if node.users else call)
        return lines

    def _outside(self, node: Node) -> str:
        if node.op == "get_attr":
            origin = str(node.target) if "." in str(node.target) else "a constant"
        elif node.op == "placeholder":
            origin = _INPUTS.get(str(node.target), "the input" if node.prev.op == "root" else "in the cache")
        else:
            origin = "N" if op_name(node) == "sym_size" else f"from {module_of(node) or 'the top module'}"
        return f"{self.name(node, is_outside=True)} = <{origin}>  {type_of(node)}".rstrip()

    def _argument(self, value: Any) -> str:
        if isinstance(value, Node):
            return self.name(value)
        if isinstance(value, dict):
            return repr(from_json(value["steps"]))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._argument, value))}]"
        if isinstance(value, str) and value.startswith("{"):
            fields = json.loads(value).items()
            short = ((key, item[0] if isinstance(item, list) and len(set(item)) == 1 else item) for key, item in fields)
            return ", ".join(f"{key}={self._argument(item)}" for key, item in short if key not in _SHOWN_BY_SHAPES)
        if isinstance(value, str):
            return repr(value)
        return f"{value:.6g}" if isinstance(value, float) else str(value)


def identity(node: Node) -> Any:
    """Equal for a node and its copies in the graphs of later passes."""
    return (node.op, node.target) if node.op in ("get_attr", "placeholder") else (node.name, op_name(node))


def _stem(node: Node, is_outside: bool) -> str:
    if node.op in ("get_attr", "placeholder"):
        words = [word for word in str(node.target).split(".") if not word.isdigit()]
        return "_".join(words[-2:])
    if op_name(node) == "sym_size":
        return "length"
    if is_outside and op_name(node) in ("reshape", "permute", "to"):
        return _stem(node.all_input_nodes[0], is_outside)
    # Of what comes from outside, the last op tells less than the module does, unless it makes a table for RoPE.
    is_named_by_module = op_name(node) in ("linear", "call_module") or (
        is_outside and op_name(node) not in ("cos", "sin")
    )
    owner = module_of(node).rpartition(".")[2]
    if is_outside and is_tensor(node) and shape_of(node)[-2:] == (TOKENS, TOKENS):
        return "mask"
    return owner if is_named_by_module and owner.isidentifier() else op_name(node)

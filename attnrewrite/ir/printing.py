"""One layer's part of a graph, as text and as SVG."""

import json
from itertools import count
from typing import Any
from xml.etree import ElementTree

import networkx
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.expressions import from_json
from attnrewrite.ir.nodes import TOKENS, dtype_of, grows, is_tensor, module_of, op_name, shape_of
from attnrewrite.ir.program import Program

_DTYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "fp8", "int64": "i64"}
_SHOWN_BY_SHAPES = ("layer", "heads", "key_size", "value_size")
_BOX_WIDTH, _BOX_HEIGHT, _GAP = 168, 38, 22


def layer_nodes(program: Program, layer: int) -> list[Node]:
    """The calls made by the module that holds this layer's attention."""
    own = [node for node in program.attentions() if ops.spec_of(node).layer == layer]
    earlier = [node for node in program.attentions() if node < own[0]]
    later = [node for node in program.attentions() if node > own[-1]]
    module = module_of(own[0])
    return [
        node
        for node in program.graph.nodes
        if node.op.startswith("call")
        and f"{module_of(node)}.".startswith(f"{module}." if module else "")
        and not (earlier and node <= earlier[-1])
        and not (later and node >= later[0])
    ]


def _type(node: Node) -> str:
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
        self.names: dict[str, str] = {}

    def _name(self, node: Node) -> str:
        if node.op == "get_attr":
            return ".".join(str(node.target).split(".")[-2:])
        if node.op != "placeholder" and node.name not in self.names:
            stem = module_of(node).rpartition(".")[2] if op_name(node) == "linear" else op_name(node)
            candidates = (f"{stem}_{number}" if number else stem for number in count())
            self.names[node.name] = next(name for name in candidates if name not in self.names.values())
        return self.names.get(node.name, node.name)

    def _argument(self, value: Any) -> str:
        if isinstance(value, Node):
            return self._name(value)
        if isinstance(value, dict):
            return repr(from_json(value["steps"]))
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._argument, value))}]"
        if isinstance(value, str) and value.startswith("{"):
            fields = json.loads(value).items()
            short = ((key, item[0] if isinstance(item, list) and len(set(item)) == 1 else item) for key, item in fields)
            return ", ".join(f"{key}={self._argument(item)}" for key, item in short if key not in _SHOWN_BY_SHAPES)
        return f"{value:.6g}" if isinstance(value, float) else str(value).removeprefix("torch.")

    def lines(self, nodes: list[Node]) -> list[str]:
        lines = []
        for node in nodes:
            given = [*map(self._argument, node.args), *(f"{key}={self._argument(x)}" for key, x in node.kwargs.items())]
            call = f"{op_name(node)}({', '.join(filter(None, given))})"
            lines.append(f"{self._name(node)} = {call}  {_type(node)}".rstrip() if node.users else call)
        return lines


def as_svg(nodes: list[Node]) -> str:
    flow = networkx.DiGraph((used, node) for node in nodes for used in node.all_input_nodes if used.op != "get_attr")
    for append in (node for node in nodes if node.target is ops.append):
        stores: Any = append.args[0]
        flow.remove_edges_from((store, append) for store in stores)
        flow.add_edges_from((append, store) for store in stores)
    # Counted from the end, each input sits just above its first user.
    rows = [sorted(row) for row in networkx.topological_generations(flow.reverse())][::-1]
    width = max(map(len, rows)) * (_BOX_WIDTH + _GAP) + _GAP
    corners = {
        node: (
            (width - len(row) * (_BOX_WIDTH + _GAP) + _GAP) // 2 + column * (_BOX_WIDTH + _GAP),
            _GAP + level * (_BOX_HEIGHT + _GAP),
        )
        for level, row in enumerate(rows)
        for column, node in enumerate(row)
    }
    size = {"width": str(width), "height": str(len(rows) * (_BOX_HEIGHT + _GAP) + _GAP)}
    svg = ElementTree.Element(
        "svg", size, xmlns="http://www.w3.org/2000/svg", style="font: 12px monospace; background: white"
    )

    def add(tag: str, text: str | None = None, **attributes: Any) -> None:
        ElementTree.SubElement(
            svg, tag, {key.replace("_", "-"): str(value) for key, value in attributes.items()}
        ).text = text

    for source, target in flow.edges:
        (x1, y1), (x2, y2) = corners[source], corners[target]
        add("line", x1=x1 + _BOX_WIDTH // 2, y1=y1 + _BOX_HEIGHT, x2=x2 + _BOX_WIDTH // 2, y2=y2, stroke="#999")
    for node, (x, y) in corners.items():
        ours = getattr(node.target, "namespace", None) == "attnrewrite"
        fill = "#ffd9a0" if ours else "#e8eef7" if node in nodes else "#f6f6f6"
        add("rect", x=x, y=y, width=_BOX_WIDTH, height=_BOX_HEIGHT, rx=6, fill=fill, stroke="#667")
        add(
            "text",
            node.name if node.op == "placeholder" else op_name(node),
            x=x + _BOX_WIDTH // 2,
            y=y + 16,
            text_anchor="middle",
            font_weight="bold",
        )
        add("text", _type(node), x=x + _BOX_WIDTH // 2, y=y + 31, text_anchor="middle")
    return ElementTree.tostring(svg, encoding="unicode")

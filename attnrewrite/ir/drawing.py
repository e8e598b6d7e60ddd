"""Parts of graphs as one SVG picture, side by side. Data flows downwards."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import fmean
from typing import Any
from xml.etree import ElementTree

import networkx
import numpy as np
from torch.fx import Node

from attnrewrite.ir import ops
from attnrewrite.ir.nodes import Operands, is_tensor, op_name
from attnrewrite.ir.printing import Listing, identity, type_of

_WIDTH, _HEIGHT, _GAP, _LANE, _DROP, _MARGIN = 150, 36, 16, 6, 30, 28
_SWEEPS = 8
_ONLY_VIEWS = ("reshape", "permute")
_FILLS = {"added by a pass": "#ffd9a0", "computed in the layer": "#dbe7f7", "from outside": "#f2f2f2"}

Point = tuple[float, float]


def as_svg(panels: Mapping[str, list[Node]], listing: Listing) -> str:
    """A panel for each title. What the first one lacks is marked as added. Weights and plain views are left out."""
    svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    svg.attrib |= {"font-family": "monospace", "font-size": "12", "text-anchor": "middle"}
    _add(svg, "rect", width="100%", height="100%", fill="white")
    arrow = _add(_add(svg, "defs"), "marker", id="arrow", markerWidth=7, markerHeight=6, refX=6, refY=3, orient="auto")
    _add(arrow, "path", d="M0,0 L7,3 L0,6 z", fill="#778")

    original, left, bottom = {identity(node) for node in next(iter(panels.values()))}, float(_MARGIN), 0.0
    for title, nodes in panels.items():
        flow = _flow(nodes)
        centres, routes = _laid_out(flow)
        width = max(x for x, _ in centres.values()) + _WIDTH / 2
        _add(svg, "text", title, x=left + width / 2, y=_MARGIN, font_size=16, font_weight="bold")
        panel = _add(svg, "g", transform=f"translate({left:.0f},{2 * _MARGIN + _HEIGHT / 2:.0f})")
        for route in routes:
            _add(panel, "path", d=_curve(route), fill="none", stroke="#778", marker_end="url(#arrow)")
        for node in flow:
            kind = "from outside" if node not in nodes else "computed in the layer"
            kind = "added by a pass" if node in nodes and identity(node) not in original else kind
            _box(panel, centres[node], _FILLS[kind], listing.name(node, node not in nodes), type_of(node))
        left += width + 2 * _MARGIN
        bottom = max(bottom, max(y for _, y in centres.values()) + 3 * _MARGIN + _HEIGHT)

    for place, (meaning, fill) in enumerate(_FILLS.items()):
        x = _MARGIN + place * (_WIDTH + 3 * _GAP)
        _add(svg, "rect", x=x, y=bottom, width=14, height=14, fill=fill, stroke="#667")
        _add(svg, "text", meaning, x=x + 20, y=bottom + 11, text_anchor="start")
    width = max(left - _MARGIN, len(_FILLS) * (_WIDTH + 3 * _GAP))
    svg.attrib |= {"width": f"{width:.0f}", "height": f"{bottom + _MARGIN:.0f}"}
    return ElementTree.tostring(svg, encoding="unicode")


def _flow(nodes: list[Node]) -> networkx.DiGraph:
    def origin(node: Node) -> Node:
        return origin(node.all_input_nodes[0]) if node in nodes and op_name(node) in _ONLY_VIEWS else node

    flow = networkx.DiGraph()
    for node in (node for node in nodes if origin(node) is node):
        flow.add_node(node)
        written = Operands(node).stores if node.target is ops.append else ()
        for used in map(origin, node.all_input_nodes):
            if used in written:
                flow.add_edge(node, used)
            elif used.op != "get_attr" and is_tensor(used) and used.target not in ("start", "count"):
                flow.add_edge(used, node)
    return flow


def _laid_out(flow: networkx.DiGraph) -> tuple[dict[Any, Point], list[list[Point]]]:
    """The centre of each box, and the points of each edge. As in Sugiyama's layout, a long edge has a lane."""
    # Counted from the end, each input sits just above its first user.
    rows: list[list[Any]] = [sorted(row) for row in networkx.topological_generations(flow.reverse())][::-1]
    levels = {node: level for level, row in enumerate(rows) for node in row}
    links, chains = networkx.Graph(), []
    links.add_nodes_from(flow)
    for source, target in flow.edges:
        lanes = [(source, level) for level in range(levels[source] + 1, levels[target])]
        for lane in (lane for lane in lanes if lane not in levels):
            levels[lane] = lane[1]
            rows[lane[1]].append(lane)
        chains.append([source, *lanes, target])
        links.add_edges_from(pairwise(chains[-1]))

    xs: dict[Any, float] = {}
    for row in rows:
        xs |= _spaced(row, dict.fromkeys(row, 0.0))
    for sweep in range(_SWEEPS):
        towards = 1 if sweep % 2 else -1
        for row in rows[::-towards]:
            near = {item: [xs[x] for x in links[item] if levels[x] == levels[item] + towards] for item in row}
            wanted = {item: fmean(near[item] or [xs[item]]) for item in row}
            xs |= _spaced(sorted(row, key=lambda item: (wanted[item], xs[item])), wanted)
    edge = min(x - _width(item) / 2 for item, x in xs.items())
    centres: dict[Any, Point] = {item: (x - edge, levels[item] * (_HEIGHT + _DROP)) for item, x in xs.items()}
    return centres, [[centres[item] for item in chain] for chain in chains]


def _width(item: Any) -> int:
    return _WIDTH if isinstance(item, Node) else _LANE


def _spaced(row: list[Any], wanted: Mapping[Any, float]) -> dict[Any, float]:
    """Places in this order, as near to the wanted ones as they can be without touching."""
    offsets = np.cumsum([0, *((_width(one) + _width(other)) / 2 + _GAP for one, other in pairwise(row))])
    shifts = np.array([wanted[item] for item in row]) - offsets
    # Midway between pushing all that collide to the right, and pushing them to the left.
    places = offsets + (np.maximum.accumulate(shifts) + np.minimum.accumulate(shifts[::-1])[::-1]) / 2
    return dict(zip(row, places.tolist(), strict=True))


def _curve(route: list[Point]) -> str:
    steps = [f"M{route[0][0]:.0f},{route[0][1] + _HEIGHT / 2:.0f}"]
    for (x1, y1), (x2, y2) in pairwise(route):
        middle = (y1 + y2) / 2
        steps.append(
            f"V{y1 + _HEIGHT / 2:.0f} C{x1:.0f},{middle:.0f} {x2:.0f},{middle - 6:.0f} {x2:.0f},{y2 - _HEIGHT / 2:.0f}"
        )
    return " ".join(steps)


def _box(panel: ElementTree.Element, centre: Point, fill: str, name: str, shape: str) -> None:
    x, y = centre
    _add(
        panel, "rect", x=x - _WIDTH / 2, y=y - _HEIGHT / 2, width=_WIDTH, height=_HEIGHT, rx=6, fill=fill, stroke="#667"
    )
    _add(panel, "text", name, x=x, y=y - (3 if shape else -4), font_weight="bold")
    _add(panel, "text", shape, x=x, y=y + 12, font_size=11)


def _add(parent: ElementTree.Element, tag: str, text: str | None = None, **attributes: Any) -> ElementTree.Element:
    given = {key.replace("_", "-"): f"{x:.0f}" if isinstance(x, float) else str(x) for key, x in attributes.items()}
    element = ElementTree.SubElement(parent, tag, given)
    element.text = text
    return element

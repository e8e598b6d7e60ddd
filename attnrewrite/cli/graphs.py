"""The views of one layer's graph that `inspect` prints and draws."""

import difflib
import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from attnrewrite.analysis.recognize import as_captured
from attnrewrite.backends.base import Backend
from attnrewrite.capture.trace import TraceRequest
from attnrewrite.cli.source import USUAL_CARD
from attnrewrite.errors import InputError
from attnrewrite.expr.formula import Formula
from attnrewrite.ir import ops
from attnrewrite.ir.drawing import as_svg
from attnrewrite.ir.evaluate import HOST
from attnrewrite.ir.nodes import module_of
from attnrewrite.ir.printing import LEGEND, Listing, blocks_of, layer_nodes, module_nodes
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import AttentionSpec
from attnrewrite.passes.pipeline import FIRST_STAGE
from attnrewrite.patterns import Rule
from attnrewrite.plan.planner import Planned
from attnrewrite.report import index_ranges

_LEGEND = [f"# {line}" for line in LEGEND]

_CELLS = 32
_SHADES = "·░▒▓█"
_KEYS_AT_EACH_END = 2**10
"""A cell of more than twice this many keys is judged by those at its two ends."""


def captured(model: nn.Module, rules: Sequence[Rule], layer: int, module: str | None) -> tuple[list[str], str]:
    """The listing and the picture. No attention has been found yet, so a layer is a whole numbered module."""
    program = as_captured(TraceRequest(model), rules)
    if module is None:
        blocks = blocks_of(program) or [""]
        if layer >= len(blocks):
            raise InputError(f"--layer is {layer}, and the model has layers 0 to {len(blocks) - 1}")
        module = blocks[layer]
    if not (nodes := module_nodes(program, module)):
        close = difflib.get_close_matches(module, set(map(module_of, module_nodes(program, ""))), n=1)
        raise InputError(f"the graph has no module {module}." + "".join(f" Did you mean {name}?" for name in close))
    listing, title = Listing(), f"{module or 'the model'} as captured, before any rule"
    return [f"# {title}", _LEGEND[0], *listing.lines(nodes, with_modules=True)], as_svg({title: nodes}, listing)


def diff(planned: Planned, layer: int) -> list[str]:
    _, stages = _listings(planned, layer)
    lines = [f"# layer {layer} after the rules", *_LEGEND, *(f"  {line}" for line in stages[FIRST_STAGE])]
    for (_, before), (name, after) in pairwise(stages.items()):
        changed = list(difflib.unified_diff(before, after, n=0))[2:]
        # A line that has only moved is no change.
        changes = [f"{x[0]} {x[1:]}" for x in changed if x[0] in "+-" and (x[1:] in before) != (x[1:] in after)]
        lines += ["", f"# the {name} pass", *(changes or ["  (no change in this layer)"])]
    return lines


def before_and_after(planned: Planned, layer: int) -> str:
    """Its boxes have the names of the diff."""
    programs = {"before the passes": planned.stages[FIRST_STAGE], "after the passes": planned.program}
    panels = {f"layer {layer} {when}": layer_nodes(program, layer) for when, program in programs.items()}
    return as_svg(panels, _listings(planned, layer)[0])


def kernel(planned: Planned, layer: int, backend: Backend) -> list[str]:
    from attnrewrite.backends.triton import TritonBackend
    from attnrewrite.backends.triton.target import Target

    generator = backend if isinstance(backend, TritonBackend) else TritonBackend(Target(USUAL_CARD))
    target = "the interpreter" if generator.target.interpreted else f"sm_{generator.target.capability}"
    return [f"# layer {layer}, generated for {target}", *generator.source(planned.program, layer).splitlines()]


def _listings(planned: Planned, layer: int) -> tuple[Listing, dict[str, list[str]]]:
    listing = Listing()
    return listing, {name: listing.lines(layer_nodes(program, layer)) for name, program in planned.stages.items()}


def draw_masks(program: Program, layer: int, length: int) -> list[str]:
    """One picture for each set of heads that see alike. A line is one query, and a shade the share of keys it sees."""
    edges = torch.linspace(0, length, min(length, _CELLS) + 1, dtype=torch.float64).long().tolist()
    heads_by_picture: dict[tuple[str, ...], list[int]] = {}
    for spec in (spec for spec in map(ops.spec_of, program.attentions()) if spec.layer == layer):
        for head, picture in zip(spec.model_heads, _pictures(spec, edges), strict=True):
            heads_by_picture.setdefault(picture, []).append(head)
    lines = []
    for picture, heads in heads_by_picture.items():
        title = f"# layer {layer}, heads {index_ranges(sorted(heads))}: queries down, keys across, {length:,} tokens"
        lines += [title, *(f"{stop - 1:>9} {line}" for stop, line in zip(edges[1:], picture, strict=True))]
    return lines


def _pictures(spec: AttentionSpec, edges: list[int]) -> list[tuple[str, ...]]:
    mask, heads = Formula(spec.for_all.mask, HOST), torch.arange(spec.heads)[:, None, None]
    queries = torch.tensor(edges[1:])[:, None] - 1
    cells = (mask(heads, queries, _keys(first, stop)) for first, stop in pairwise(edges))
    shares = torch.stack([cell.double().mean(-1).expand(spec.heads, len(queries)) for cell in cells], -1)
    return [tuple("".join(map(_shade, line)) for line in head) for head in shares.tolist()]


def _keys(first: int, stop: int) -> torch.Tensor:
    if stop - first <= 2 * _KEYS_AT_EACH_END:
        return torch.arange(first, stop)
    return torch.cat([torch.arange(first, first + _KEYS_AT_EACH_END), torch.arange(stop - _KEYS_AT_EACH_END, stop)])


def _shade(share: float) -> str:
    return 2 * _SHADES[math.ceil(share * (len(_SHADES) - 1))]

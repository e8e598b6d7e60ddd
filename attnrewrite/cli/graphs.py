"""The views of one layer's graph that `inspect` prints and draws."""

import difflib
from collections.abc import Sequence
from itertools import pairwise

from torch import nn

from attnrewrite.analysis.recognize import as_captured
from attnrewrite.backends.base import Backend
from attnrewrite.capture.trace import Request
from attnrewrite.cli.source import USUAL_CARD
from attnrewrite.errors import InputError
from attnrewrite.ir.drawing import as_svg
from attnrewrite.ir.nodes import module_of
from attnrewrite.ir.printing import LEGEND, Listing, blocks_of, layer_nodes, module_nodes
from attnrewrite.passes.pipeline import FIRST_STAGE
from attnrewrite.patterns import Rule
from attnrewrite.plan.planner import Planned

_LEGEND = [f"# {line}" for line in LEGEND]


def captured(model: nn.Module, rules: Sequence[Rule], layer: int, module: str | None) -> tuple[list[str], str]:
    """The listing and the picture. No attention has been found yet, so a layer is a whole numbered module."""
    program = as_captured(Request(model), rules)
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

"""`attnrewrite inspect`."""

import difflib
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from attnrewrite.cli.console import plain, print_json, size, stderr, stdout, table
from attnrewrite.cli.options import Json, Source
from attnrewrite.cli.pictures import PICTURES
from attnrewrite.errors import BackendUnavailable, InputError
from attnrewrite.files import check_writable, replacing
from attnrewrite.limits import MOST_ROWS, MOST_TOKENS

if TYPE_CHECKING:
    from attnrewrite.backends.base import Backend
    from attnrewrite.planner import Planned

_USUAL_CARD = 90


def inspect(
    source: Source,
    length: Annotated[
        int | None, Option(min=1, max=MOST_TOKENS, help="Size the cache for this many tokens. Default: 4096.")
    ] = None,
    batch: Annotated[int, Option(min=1, max=MOST_ROWS, help="Size the cache for this many rows.")] = 1,
    layer: Annotated[int, Option(min=0, help="The layer for the four options below.")] = 0,
    diff: Annotated[bool, Option("--diff", help="Show its graph, and what each pass changed.")] = False,
    mask: Annotated[bool, Option("--mask", help="Draw its mask.")] = False,
    kernel: Annotated[bool, Option("--kernel", help="Print its generated Triton kernels.")] = False,
    svg: Annotated[Path | None, Option(metavar="FILE", help="Write its planned graph as SVG.")] = None,
    weights: Annotated[bool, Option("--weights", help="Load the weights, which opaque modules need.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a plan does to a model. It needs only the config."""
    plan = source.load_plan()
    if svg:
        check_writable(svg, kind=PICTURES[".svg"])

    from attnrewrite.analysis.recognize import all_rules
    from attnrewrite.cli.masks import draw_masks
    from attnrewrite.ir.printing import as_svg, layer_nodes
    from attnrewrite.planner import plan_model
    from attnrewrite.report import Report

    backend, rules = _backend(plan.backend, source), all_rules(source.load_rules())
    passes = source.load_passes()
    model = (
        source.load_model()
        if weights or source.load_in_4bit
        else source.checkpoint().weightless_model(source.torch_dtype())
    )
    with stderr.status("Capturing"):
        planned = plan_model(model, plan, rules, backend.fp8_max, passes=passes)
    if layer >= len(planned.layers):
        raise InputError(f"--layer is {layer}, and the model has layers 0 to {len(planned.layers) - 1}")
    report = Report(planned, backend)
    if length:
        report._layout.check_fits(length)
    content = report.to_dict(length or min(4096, report._layout.most_tokens), batch)

    views = {"diff": _diff(planned, layer)} if diff else {}
    views |= {"mask": draw_masks(planned.program, layer, content["length"])} if mask else {}
    views |= {"kernel": _kernel(planned, layer, backend)} if kernel else {}
    if svg:
        with replacing(svg, PICTURES[".svg"]) as scratch:
            scratch.write_text(as_svg(layer_nodes(planned.program, layer)), encoding="utf-8")
    if as_json:
        print_json(content | views)
    elif not views:
        _print_table(content)
    for name, lines in () if as_json else views.items():
        for line in lines:
            style = {"+": "green", "-": "red", "#": "bold"}.get(line[:1]) if name != "kernel" else None
            stdout.print(plain(line), style=style, soft_wrap=name == "kernel" or not stdout.is_terminal)


def _backend(name: str, source: Source) -> "Backend":
    """Nothing runs, so kernels for a card that is not here can still be described."""
    from attnrewrite.backends import load_backend
    from attnrewrite.backends.triton import TritonBackend
    from attnrewrite.backends.triton.target import Target

    try:
        return load_backend(name, source.torch_device())
    except BackendUnavailable:
        if name != "triton" or source.torch_device().type == "cuda":
            raise
        return TritonBackend(Target(_USUAL_CARD))


def _print_table(content: dict[str, Any]) -> None:
    from attnrewrite.report import index_ranges

    alike: dict[tuple[str, ...], list[int]] = {}
    for layer in content["layers"]:
        sizes = "/".join(map(str, dict.fromkeys((layer["key_size"], layer["value_size"]))))
        dtype = layer["cache_dtype"].replace("float8_e4m3fn", "fp8")
        row: tuple[str, ...] = (
            layer["rule"].removesuffix("_attention"),
            f"{layer['heads']}/{layer['kv_heads']} of {sizes}",
            layer["mask"],
            f"{layer['encoding']}, {layer['positions']}".removeprefix("none, "),
            layer["backend"],
            f"{size(layer['cache_bytes'])}\n{dtype}\n{layer['slots']} slots",
        )
        alike.setdefault(row, []).append(layer["index"])
    rows = table("layers", "rule", "heads", "mask", "positions", "backend", "cache each", numbers=1)
    for row, indices in alike.items():
        rows.add_row(index_ranges(indices).replace(",", ", "), *row)
    stdout.print(plain(content["model"]), style="bold")
    stdout.print(f"passes: {', '.join(content['passes'])}\n")
    stdout.print(rows)
    if content["mixers"]:
        _print_mixers(content["mixers"])
    ours, own = content["cache_bytes"], content["original_cache_bytes"]
    whose = "the original's" if content["original_cache_measured"] else "a plain cache's"
    stdout.print(
        f"\ncache for {content['batch']} x {content['length']:,} tokens: "
        f"{size(ours)}, {ours / own:.3f} of {whose} {size(own)}"
    )
    for text in content["notes"]:
        stdout.print(plain(text), style="dim")


def _print_mixers(mixers: list[dict[str, Any]]) -> None:
    rows = table("mixers", "op", "first in", "state", "state each", numbers=1)
    alike: dict[tuple[str, str, str], list[str]] = {}
    for mixer in mixers:
        state = f"{' x '.join(map(str, mixer['state_shape']))} {mixer['state_dtype']}"
        alike.setdefault((mixer["op"], state, size(mixer["state_bytes"])), []).append(mixer["module"])
    for (op, state, each), modules in alike.items():
        rows.add_row(str(len(modules)), op, plain(modules[0]), state, each)
    stdout.print()
    stdout.print(rows)


def _diff(planned: "Planned", layer: int) -> list[str]:
    from attnrewrite.ir.printing import Listing, layer_nodes

    listing = Listing()
    stages = {name: listing.lines(layer_nodes(program, layer)) for name, program in planned.stages.items()}
    lines = [f"# layer {layer} after the rules (N is the number of tokens)", *(f"  {line}" for line in stages["rules"])]
    for (_, before), (name, after) in pairwise(stages.items()):
        changes = [
            f"{line[0]} {line[1:]}" for line in list(difflib.unified_diff(before, after, n=0))[2:] if line[0] in "+-"
        ]
        lines += ["", f"# the {name} pass", *(changes or ["  (no change in this layer)"])]
    return lines


def _kernel(planned: "Planned", layer: int, backend: "Backend") -> list[str]:
    from attnrewrite.backends.triton import TritonBackend
    from attnrewrite.backends.triton.target import Target

    generator = backend if isinstance(backend, TritonBackend) else TritonBackend(Target(_USUAL_CARD))
    target = "the interpreter" if generator.target.interpreted else f"sm_{generator.target.capability}"
    return [f"# layer {layer}, generated for {target}", *generator.source(planned.program, layer).splitlines()]

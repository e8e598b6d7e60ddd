"""`attnrewrite inspect`."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from attnrewrite.cli.console import note, plain, print_json, size, stderr, stdout, table
from attnrewrite.cli.options import Json, file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError
from attnrewrite.support.files import check_writable, replacing
from attnrewrite.support.image_files import PICTURES
from attnrewrite.support.limits import MOST_ROWS, MOST_TOKENS


def inspect(
    source: Source,
    length: Annotated[
        int | None, length_option("Size the cache for this many tokens. Default: 4096.", MOST_TOKENS)
    ] = None,
    batch: Annotated[int, Option(min=1, max=MOST_ROWS, help="Size the cache for this many rows.")] = 1,
    layer: Annotated[int, Option(min=0, help="The layer for the five options below.")] = 0,
    captured: Annotated[
        bool, Option("--captured", help="Show its graph before any rule, even if the model is refused.")
    ] = False,
    diff: Annotated[bool, Option("--diff", help="Show its graph, and what each pass changed.")] = False,
    mask: Annotated[bool, Option("--mask", help="Draw its mask.")] = False,
    kernel: Annotated[bool, Option("--kernel", help="Print its generated Triton kernels.")] = False,
    svg: Annotated[Path | None, file_option("Draw it before and after the passes, as SVG.")] = None,
    module: Annotated[
        str | None, Option(metavar="PATH", help="With --captured, show this module in place of a layer.")
    ] = None,
    weights: Annotated[bool, Option("--weights", help="Load the weights, which opaque modules need.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a plan does to a model. It needs only the config."""
    plan = source.load_plan()
    if module is not None and not captured:
        raise InputError("--module goes with --captured")
    if svg:
        check_writable(svg, kind=PICTURES[".svg"])

    from attnrewrite.analysis.recognize import all_rules
    from attnrewrite.cli import graphs
    from attnrewrite.plan.planner import plan_model
    from attnrewrite.report import FORMAT_VERSION, Report

    backend, rules, passes = source.backend_to_describe(plan), all_rules(source.load_rules()), source.load_passes()
    model = source.model_to_describe(needs_weights=weights)
    if not weights and source.checkpoint().is_quantised():
        note("The checkpoint is quantised. Without --weights, this describes the wide model of its config.")
    content: dict[str, Any] = {"version": FORMAT_VERSION}
    views, picture = {}, ""
    if captured:
        with stderr.status("Capturing"):
            views["captured"], picture = graphs.captured(model, rules, layer, module)
        if not as_json:  # The rules may yet refuse the model.
            _print_view("captured", views["captured"])
    if not captured or diff or mask or kernel:
        with stderr.status("Capturing"):
            planned = plan_model(model, plan, rules, backend.fp8_max, passes=passes)
        if layer >= len(planned.layers) and (layer or diff or mask or kernel or svg):
            raise InputError(f"--layer is {layer}, and the model has {len(planned.layers)} layers of attention, from 0")
        report = Report(planned, backend)
        if length:
            report._layout.check_fits(length)
        content = report.to_dict(length or min(4096, report._layout.most_tokens), batch)
        views |= {"diff": graphs.diff(planned, layer)} if diff else {}
        views |= {"mask": graphs.draw_masks(planned.program, layer, content["length"])} if mask else {}
        views |= {"kernel": graphs.kernel(planned, layer, backend)} if kernel else {}
        picture = graphs.before_and_after(planned, layer) if svg else ""

    if svg:
        with replacing(svg, PICTURES[".svg"]) as scratch:
            scratch.write_text(picture, encoding="utf-8")
    if as_json:
        print_json(content | views)
    elif not views:
        _print_table(content)
    else:
        for name in [name for name in views if name != "captured"]:
            _print_view(name, views[name])


def _print_view(name: str, lines: list[str]) -> None:
    for line in map(plain, lines):
        style = {"+": "green", "-": "red", "#": "bold"}.get(line[:1]) if name != "kernel" else None
        if name != "kernel" and stdout.is_terminal and len(line) > stdout.width:
            line = textwrap.fill(line, stdout.width, subsequent_indent=" " * 8, break_on_hyphens=False)
        stdout.print(line, style=style, soft_wrap=True)


def _print_table(content: dict[str, Any]) -> None:
    from attnrewrite.report import describe_fusion, index_ranges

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
    stdout.print(f"passes: {', '.join(content['passes'])}")
    stdout.print(describe_fusion(content["fused"], content["fuse_reason"]) + "\n")
    if alike:
        stdout.print(rows)
    if content["mixers"]:
        _print_mixers(content["mixers"])
    ours, own = content["cache_bytes"], content["original_cache_bytes"]
    whose = "the original's" if content["original_cache_measured"] else "a plain cache's"
    stdout.print(
        f"\ncache for {content['batch']} x {content['length']:,} tokens: "
        f"{size(ours)}, {ours / own:.3f} of {whose} {size(own)}"
    )
    ours, own = content["weight_bytes"], content["original_weight_bytes"]
    share = f", {ours / own:.3f} of the original's {size(own)}" if ours != own else ""
    stdout.print(f"weights: {size(ours)}{share}")
    if content["compilations"]:
        stdout.print(f"compilations in a warm-up to that length: {content['compilations']:,}")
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

"""`attnrewrite plan`."""

import warnings
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from attnrewrite.cli.calibrate import read_corpus
from attnrewrite.cli.console import note, plain, progress, size, stderr, stdout, table
from attnrewrite.cli.options import file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError, PlanError
from attnrewrite.support.limits import MOST_COMPARED_TOKENS, MOST_ROWS, MOST_TOKENS, check_bytes

if TYPE_CHECKING:
    from attnrewrite.plan.plan import Plan
    from attnrewrite.search import budget

_ROUNDING = {"int8": "little precision", "int4": "some precision"}


def plan(
    source: Source,
    memory: Annotated[str, Option(metavar="SIZE", help="The most that the cache may take, such as 2GiB.")],
    length: Annotated[int, length_option("The longest prompt with its answer, such as 32k.", MOST_TOKENS)],
    batch: Annotated[int, Option(min=1, max=MOST_ROWS, help="How many such rows the cache holds.")] = 1,
    out: Annotated[Path | None, file_option("The plan to write, as TOML or JSON.")] = None,
    text: Annotated[Path | None, file_option("Load the weights, and measure each option on this text.")] = None,
    weights: Annotated[bool, Option("--weights", help="Load the weights, if the config cannot tell.")] = False,
) -> None:
    """Find the plan of least cost whose cache fits in memory. It needs only the config."""
    nbytes, content = check_bytes("--memory", memory), read_corpus(text) if text else None
    base = source.load_plan()
    _check_base(base, is_measured=content is not None)

    from attnrewrite.analysis.recognize import all_rules
    from attnrewrite.hf.corpus import token_ids
    from attnrewrite.plan.plan import check_plan_writable
    from attnrewrite.search.budget import Budget, Options, measured

    if out:
        check_plan_writable(out, text)
    budget, backend = Budget(nbytes, length, batch), source.backend_to_describe(base)
    rules, passes = source.load_rules(), source.load_passes()
    tokenizer = source.load_tokenizer() if content else None
    model = source.model_to_describe(needs_weights=weights or content is not None)
    with stderr.status("Planning"), warnings.catch_warnings(action="ignore"):  # The chosen plan's notes have them.
        search = Options(model, base, budget, backend, source.torch_device(), all_rules(rules), passes)
        options = search.all()
    is_ranked_by_kl = False
    if content:
        ids = token_ids(content, model, tokenizer, min(length, MOST_COMPARED_TOKENS))
        with progress() as update:
            options = measured(options, model, ids, rules, passes, update)
        is_ranked_by_kl = len(ids) == length
        if not is_ranked_by_kl:
            note(f"The KL is for {len(ids):,} tokens only, so it understates a window's cost and decides nothing.")

    fitting = [option for option in options if option.peak <= nbytes]
    chosen = min(fitting, key=lambda option: (option.kl or 0) if is_ranked_by_kl else 0, default=None)
    dtype = str(search.dense.dtype).removeprefix("torch.")
    stdout.print(plain(source.model), style="bold")
    stdout.print(f"{batch} x {length:,} tokens in {dtype}, within {size(nbytes)}\n")
    _print_table(options, chosen, nbytes)
    if search.unsized:
        formats = " and ".join(search.unsized)
        note(f"The keys have a bias or a norm, so the size of {formats} is not known. Pass --weights.", "yellow")
    if chosen is None:
        raise InputError(_nothing_fits(options, budget))
    if chosen.window is None and length > (trained := search.dense.trained_length or length):
        note(f"The model was trained on {trained:,} tokens, and may do badly past them.", "yellow")
    for line in chosen.notes:
        note(line)
    if out:
        chosen.plan.save(out)
    note(f"Wrote {out}. Pass it as --plan, with --dtype {dtype}." if out else "--out FILE writes the chosen plan.")


def _check_base(base: "Plan", is_measured: bool) -> None:
    keys = ("window", "kv", "fp8", "buckets.max_length", "buckets.lengths")
    if taken := [key for key in keys if attrgetter(key)(base)]:
        raise PlanError(f"plan chooses {taken[0]} itself. Start from a plan without it.")
    if is_measured and base.parallel.tensor > 1:
        raise PlanError("--text measures in one process. Leave out either it or parallel.tensor.")


def _name(option: "budget.Option") -> str:
    return f"{option.format}, window {option.window:,}".removeprefix("dense, ") if option.window else option.format


def _print_table(options: list["budget.Option"], chosen: "budget.Option | None", nbytes: int) -> None:
    has_kl = options[0].kl is not None
    rows = table("option", "gives up", *["KL"] * has_kl, "cache", "peak", "", numbers=3 + has_kl)
    for option in options:
        losses = _ROUNDING.get(option.format), "older tokens" if option.window else None
        verdict = "chosen" if option is chosen else "fits" if option.peak <= nbytes else "too big"
        rows.add_row(
            _name(option),
            ", ".join(filter(None, losses)) or "nothing",
            *[f"{option.kl or 0:.4f}"] * has_kl,
            size(option.nbytes),
            size(option.peak),
            verdict,
            style="bold" if option is chosen else None,
        )
    for column in (rows.columns[0], *rows.columns[2:]):
        column.no_wrap = True
    stdout.print(rows)


def _nothing_fits(options: list["budget.Option"], budget: "budget.Budget") -> str:
    least = min(options, key=lambda option: option.peak)
    advice = f"Raise --memory to {-(-least.peak // 1024)}KiB"
    if rows := budget.nbytes // (least.peak // budget.batch):
        advice += f", or lower --batch to {rows}"
    smallest = f"The smallest option ({_name(least)}) peaks at {size(least.peak)}"
    return f"nothing fits in {size(budget.nbytes)}. {smallest}. {advice}."

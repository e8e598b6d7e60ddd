"""`attnrewrite compare`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from attnrewrite.cli.console import note, plain, print_json, progress, size, stdout, table
from attnrewrite.cli.options import Json, check_plot, file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import Error, InputError
from attnrewrite.support import disk_cache
from attnrewrite.support.files import read_text, replacing
from attnrewrite.support.limits import MOST_REPEATS, MOST_TIMED_TOKENS

if TYPE_CHECKING:
    from attnrewrite.bench.comparing import PlanResult
    from attnrewrite.passes import Pass
    from attnrewrite.plan.plan import Plan

_UNCHANGED = "no plan"
_SHORTEST, _USUAL_LENGTH = 256, 2048


def compare(
    source: Source,
    plans: Annotated[
        list[str], Argument(metavar="PLAN...", help="Plan files, presets, or Python files with a list `passes`.")
    ],
    text: Annotated[Path | None, file_option("Measure on this text, not the built-in one.")] = None,
    length: Annotated[
        int | None, length_option(f"Tokens in each context. Default: {_USUAL_LENGTH}.", MOST_TIMED_TOKENS, _SHORTEST)
    ] = None,
    contexts: Annotated[int, Option(min=1, max=MOST_REPEATS, help="Pieces of the text to measure on.")] = 4,
    plot: Annotated[Path | None, file_option("Draw the results, as PNG, SVG or PDF.")] = None,
    as_json: Json = False,
) -> None:
    """Measure what several plans cost, what they forget and how fast they are."""
    if source.plan is not None:
        raise InputError("compare takes its plans after the model. Leave out --plan, and name that plan there.")
    picture, length = plot and check_plot(plot), length or _USUAL_LENGTH
    wishes = {name: _wish(source, name) for name in plans}
    content = read_text(text, "the text") if text else None

    from attnrewrite.bench import comparing
    from attnrewrite.bench.timing import describe_device
    from attnrewrite.compiler import compile
    from attnrewrite.hf.corpus import built_in_text, token_ids
    from attnrewrite.plan.plan import Plan

    tokenizer, model = source.load_tokenizer(), source.load_model()
    ids = token_ids(built_in_text() if content is None else content, model, tokenizer, (contexts + 1) * length)
    pieces, models = comparing.contexts_of(ids, tokenizer, length, contexts), {}
    for name, (plan, passes) in {_UNCHANGED: (Plan(source.backend or "auto"), []), **wishes}.items():
        try:
            fast = models[name] = compile(model, plan, rules=source.load_rules(), passes=passes)
            fast.warmup(length=length)
        except Error as error:
            raise type(error)(f"{name}: {error}") from error
        for line in fast.report.notes:
            note(f"{name}: {line}")
    with progress() as update:
        results = comparing.compare(models, pieces, update)
    title = f"{fast.report.model}, {contexts} x {length:,} tokens, {describe_device(fast.device)}"
    if plot and picture:
        with replacing(plot, picture) as scratch:
            comparing.plot(results, scratch, title, plot.suffix[1:].lower())
    if as_json:
        about = {"version": comparing.FORMAT_VERSION, "setting": title, "length": length, "contexts": contexts}
        print_json(about | {"results": list(map(asdict, results))})
    else:
        _print_table(title, results, contexts)


def _wish(source: Source, name: str) -> tuple["Plan", list["Pass"]]:
    """`--set` and `--passes` apply to every plan."""
    from attnrewrite.cli.user_code import run_user_code

    shared, is_code = source.load_passes(), name.lower().endswith(".py")
    disk_cache.knows_all_code &= not is_code
    own = run_user_code((), [Path(name)])[1] if is_code else []
    return replace(source, plan=None if is_code else name, rules=None, passes=None).load_plan(), [*own, *shared]


def _print_table(title: str, results: list["PlanResult"], contexts: int) -> None:
    shown = table("plan", "cache", "KL", "perplexity", "keys", "passage", "prefill/s", "decode/s", numbers=7)
    for x in results:
        quality = f"{x.kl:.4f}", f"{x.perplexity:.2f}", f"{x.keys_found} of {contexts}", f"{x.passage_recall:.0%}"
        speed = f"{x.prefill_tokens_per_second:,.0f}", f"{x.decode_tokens_per_second:,.1f}"
        shown.add_row(plain(x.plan), size(x.cache_bytes), *quality, *speed)
    stdout.print(plain(title), style="bold")
    stdout.print(shown)

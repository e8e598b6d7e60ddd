"""`attnrewrite search`."""

from pathlib import Path
from typing import Annotated

from rich.text import Text as Styled
from typer import Option

from attnrewrite.cli.calibrate import Text, read_corpus
from attnrewrite.cli.console import note, progress, stdout, table
from attnrewrite.cli.options import file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import PlanError
from attnrewrite.support.limits import MOST_COMPARED_TOKENS


def search(
    source: Source,
    text: Text,
    out: Annotated[Path, file_option("The plan to write, as TOML or JSON.")],
    length: Annotated[int, length_option("The context length to plan for.", MOST_COMPARED_TOKENS, 128)] = 1024,
    budget: Annotated[float, Option(min=0, max=1, help="The share of the dense cache to spend.")] = 0.25,
) -> None:
    """Choose a span for each head under a cache budget."""
    base, content = source.load_plan(), read_corpus(text)
    if base.window:
        raise PlanError("search chooses the window; give a plan without one")
    if base.parallel.tensor > 1:
        raise PlanError("search runs in one process. Add parallel.tensor to the plan that it writes.")

    from attnrewrite.plan.plan import check_plan_writable
    from attnrewrite.search.spans import SINKS, check_budget, search

    check_plan_writable(out, text)
    check_budget(length, budget)
    tokenizer, model, rules = source.load_tokenizer(), source.load_model(), source.load_rules()
    with progress() as update:
        found = search(model, content, length, budget, base, tokenizer, rules, source.load_passes(), update)
    found.plan.save(out)

    stdout.print(f"Spans by layer and KV head, beside {SINKS} sinks", style="bold")
    for index, spans in enumerate(found.spans):
        cells = (
            (f"{'full' if span >= length else span:>6}", "bold yellow" if span > budget * length else "dim")
            for span in spans
        )
        stdout.print(Styled.assemble(f"{index:>3}", *cells))
    scores = table("on held-out text", "cache", "KL", "repeated passage", numbers=3)
    for name, score in found.held_out.items():
        scores.add_row(name, f"{score.cache_share:.3f}", f"{score.kl:.4f}", f"{score.recall:.0%}")
    stdout.print()
    stdout.print(scores)
    note(f"Wrote {out}.")

"""`attnrewrite chat`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from attnrewrite.cli.console import note, stderr, write
from attnrewrite.cli.generate import Seed, Temperature, TopP, report_clipping, sampling
from attnrewrite.cli.options import Source
from attnrewrite.errors import PlanError
from attnrewrite.files import read_text
from attnrewrite.plan import Plan


def chat(
    source: Source,
    system: Annotated[str | None, Option(help="A system prompt, kept for good as sinks.")] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template, for a model that has none.")
    ] = None,
    max_new_tokens: Annotated[int, Option(min=1, help="The longest reply.")] = 512,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    seed: Seed = None,
) -> None:
    """Talk without end, on one cache. Piped input has one turn a line."""
    plan, template_source = source.load_plan(), read_text(chat_template, "the chat template") if chat_template else None

    from attnrewrite import ranks
    from attnrewrite.tools.chat import Chat, Template

    template = Template(source.load_tokenizer(), template_source, system)
    window = plan.window if source.plan else Plan.load("streaming").window
    if system and window:
        if window.file:
            raise PlanError(
                "--system pins the prompt as sinks, and a window.file sets the sinks itself. Use window.size."
            )
        window = replace(window, sinks=max(window.sinks or 0, template.system_tokens()))
    if window and not source.plan:
        note(f"No plan given: keeping {window.sinks} sinks and a window of {window.size} tokens.")
    elif window and system:
        note(f"The system prompt is pinned: {window.sinks} sinks.")
    fast = source.compile(replace(plan, window=window))
    conversation = Chat(fast, template, max_new_tokens, **sampling(temperature, top_p, seed))

    for turn in ranks.lines_from_first(_turns()) if plan.parallel.tensor > 1 else _turns():
        try:
            for piece in conversation.reply(turn):
                write(piece)
        except KeyboardInterrupt:
            stderr.print(" [stopped]", style="dim", end="")
        write("\n")
    report_clipping(fast)


def _turns() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    if typing := sys.stdin.isatty():
        note("Ctrl-C stops a reply. Ctrl-D ends the chat.")
    while True:
        if typing:
            stderr.print("> ", style="bold", end="")
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()

"""`attnrewrite chat`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from attnrewrite.cli.console import note
from attnrewrite.cli.generate import Images, Seed, Temperature, TopP, compile_to_reply, report_clipping, sampling
from attnrewrite.cli.options import file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError, PlanError
from attnrewrite.support.files import read_text
from attnrewrite.support.image_files import read_image
from attnrewrite.support.limits import MOST_NEW_TOKENS, MOST_PROMPT_LENGTH

if TYPE_CHECKING:
    from attnrewrite.chat.conversation import Template
    from attnrewrite.plan.plan import Plan

_USUAL_LENGTH = 512


def chat(
    source: Source,
    system: Annotated[str | None, Option(help="A system prompt, kept for good as sinks.")] = None,
    chat_template: Annotated[Path | None, file_option("A Jinja template, for a model that has none.")] = None,
    images: Images = None,
    max_new_tokens: Annotated[
        int | None, length_option(f"The longest reply. Default: the checkpoint's, or {_USUAL_LENGTH}.", MOST_NEW_TOKENS)
    ] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    seed: Seed = None,
) -> None:
    """Talk without end, on one cache. In a terminal, /help lists the commands. Piped input has one turn a line."""
    settings = sampling(temperature, top_p, seed)
    plan = source.load_plan("streaming")
    template_source = _read_template(chat_template)
    shown = list(map(read_image, images or ()))

    from attnrewrite.chat.conversation import Chat, Template
    from attnrewrite.cli.talking import Talking
    from attnrewrite.support import ranks

    if shown:
        source.load_processor()  # It fails before the weights are read.
    template = Template(source.load_tokenizer(), template_source, system)
    plan = _with_pinned_system(plan, template)
    if plan.window and not source.plan and not source.settings:
        note(
            f"No plan given: keeping {plan.window.sinks} sinks and a window of {plan.window.size} tokens. "
            "Older ones are forgotten, unless you pass --plan exact."
        )
    elif plan.window and system:
        note(f"The system prompt is pinned: {plan.window.sinks} sinks.")
    fast = compile_to_reply(source, plan)
    longest = max_new_tokens or fast.generation_config.max_new_tokens or _USUAL_LENGTH
    is_typed = sys.stdin.isatty()
    talking = Talking(Chat(fast, template, longest, **settings), source, shown, is_typed)

    lines = talking.typed_lines() if is_typed else _piped_lines()
    for line in ranks.lines_from_first(lines) if plan.parallel.tensor > 1 else lines:
        talking.take(line)
    report_clipping(fast)


def plan_to_chat(source: Source, system: str | None, chat_template: Path | None, **_: Any) -> "Plan":
    plan = source.load_plan("streaming")
    if not system:
        return plan

    from attnrewrite.chat.conversation import Template

    return _with_pinned_system(plan, Template(source.load_tokenizer(), _read_template(chat_template), system))


def _read_template(path: Path | None) -> str | None:
    return read_text(path, "the chat template") if path else None


def _with_pinned_system(plan: "Plan", template: "Template") -> "Plan":
    if not template.system or not (window := plan.window):
        return plan
    if window.file:
        raise PlanError("--system pins the prompt as sinks, and a window.file sets the sinks itself. Use window.size.")
    return replace(plan, window=replace(window, sinks=max(window.sinks or 0, template.system_tokens())))


def _piped_lines() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    while line := sys.stdin.readline(MOST_PROMPT_LENGTH + 1):
        if len(line.removesuffix("\n")) > MOST_PROMPT_LENGTH:
            raise InputError(f"a turn has more than {MOST_PROMPT_LENGTH:,} characters. Split it into several lines.")
        if line.strip():
            yield line.strip()

"""`attnrewrite chat`."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from attnrewrite.cli.console import note, stderr, write
from attnrewrite.cli.generate import Images, Seed, Temperature, TopP, prepare_to_reply, report_clipping, sampling
from attnrewrite.cli.options import Source
from attnrewrite.errors import InputError, PlanError
from attnrewrite.files import read_text
from attnrewrite.image_files import read_image
from attnrewrite.limits import MOST_NEW_TOKENS
from attnrewrite.plan.presets import PRESETS

_USUAL_LENGTH = 512
_LONGEST_TURN = 2**24
"""In characters."""
_IMAGE_COMMAND = "/image "


def chat(
    source: Source,
    system: Annotated[str | None, Option(help="A system prompt, kept for good as sinks.")] = None,
    chat_template: Annotated[
        Path | None, Option(metavar="FILE", help="A Jinja template, for a model that has none.")
    ] = None,
    images: Images = None,
    max_new_tokens: Annotated[
        int | None,
        Option(min=1, max=MOST_NEW_TOKENS, help=f"The longest reply. Default: the checkpoint's, or {_USUAL_LENGTH}."),
    ] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    seed: Seed = None,
) -> None:
    """Talk without end, on one cache. Piped input has one turn a line. `/image FILE` adds a picture to the next."""
    settings = sampling(temperature, top_p)
    plan = source.load_plan()
    template_source = read_text(chat_template, "the chat template") if chat_template else None
    shown = list(map(read_image, images or ()))

    from attnrewrite import ranks
    from attnrewrite.chat.conversation import Chat, Template

    processor = cache(source.load_processor)
    if shown:
        processor()  # It fails before the weights are read.
    takes_images = source.takes_images()
    template = Template(source.load_tokenizer(), template_source, system)
    window = plan.window if source.plan else replace(plan, **PRESETS["streaming"]).window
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
    prepare_to_reply(fast, seed)
    longest = max_new_tokens or fast.generation_config.max_new_tokens or _USUAL_LENGTH
    conversation = Chat(fast, template, longest, **settings)

    for turn in ranks.lines_from_first(_turns()) if plan.parallel.tensor > 1 else _turns():
        if takes_images and turn.startswith(_IMAGE_COMMAND):
            shown += _read_or_tell(turn.removeprefix(_IMAGE_COMMAND).strip())
            continue
        try:
            for piece in conversation.reply(turn, shown, processor() if shown else None):
                write(piece)
        except KeyboardInterrupt:
            stderr.print(" [stopped]", style="dim", end="")
        write("\n")
        shown = []
    report_clipping(fast)


def _read_or_tell(path: str) -> list[Any]:
    """A mistyped name must not end a talk that someone is typing."""
    try:
        return [read_image(path)]
    except InputError as error:
        if not sys.stdin.isatty():
            raise
        note(str(error), "yellow")
        return []


def _turns() -> Iterator[str]:
    sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")  # type: ignore[union-attr]
    if typing := sys.stdin.isatty():
        note("Ctrl-C stops a reply. Ctrl-D ends the chat.")
    while True:
        if typing:
            stderr.print("> ", style="bold", end="")
        if not (line := sys.stdin.readline(_LONGEST_TURN + 1)):
            return
        if len(line.removesuffix("\n")) > _LONGEST_TURN:
            raise InputError(f"a turn has more than {_LONGEST_TURN:,} characters. Split it into several lines.")
        if line.strip():
            yield line.strip()

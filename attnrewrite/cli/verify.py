"""`attnrewrite verify`."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from attnrewrite.cli.console import print_json, progress, stdout
from attnrewrite.cli.options import Json, file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError
from attnrewrite.support.files import read_text
from attnrewrite.support.limits import MOST_COMPARED_TOKENS


def verify(
    source: Source,
    text: Annotated[Path | None, file_option("Take the cost on this text, not the built-in one.")] = None,
    length: Annotated[
        int | None,
        length_option("Tokens of it to use. Default: 1024, or twice the window.", MOST_COMPARED_TOKENS, 2),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check that the backend is right, and measure what the plan costs."""
    plan, content = source.load_plan(), read_text(text, "the text") if text else None

    from attnrewrite.verification.checks import verify_compiled

    tokenizer = None
    with suppress(*() if text or source.tokenizer else [InputError]):  # Without one, random tokens serve.
        tokenizer = source.load_tokenizer()
    fast = source.compile(plan, source.load_model(), to_verify=True)
    with progress() as update:
        result = verify_compiled(fast, content, tokenizer, length, update)
    if as_json:
        print_json(result.to_dict())
    else:
        for line in str(result).splitlines():
            stdout.print(line, style=None if line.startswith(" ") else "bold")
    if not result.ok:
        raise typer.Exit(1)

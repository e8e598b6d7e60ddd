"""`attnrewrite generate`."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from attnrewrite.cli.console import note, write
from attnrewrite.cli.options import USUAL_POOL, file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError
from attnrewrite.support.files import read_text
from attnrewrite.support.image_files import read_image
from attnrewrite.support.limits import MOST_NEW_TOKENS, MOST_ROWS, MOST_TEMPERATURE, check_bytes

if TYPE_CHECKING:
    from attnrewrite.markup.replies import Thought
    from attnrewrite.model import CompiledModel
    from attnrewrite.plan.plan import Plan

_USUAL_LENGTH = 256
_LEAST_TEMPERATURE = 1e-30
"""Logits divided by less can pass the range of float32."""

Temperature = Annotated[
    float, Option(min=0, max=MOST_TEMPERATURE, help="Above 0, sample instead of taking the likeliest token.")
]
TopP = Annotated[
    float | None,
    Option(min=0, max=1, help="When sampling, keep this much of the probability. Default: the checkpoint's, or 1."),
]
Images = Annotated[
    list[Path] | None,
    Option("--image", metavar="FILE", help="A picture for a vision-language model. Repeat it for more."),
]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="For sampling that can be repeated.")]


def sampling(temperature: float, top_p: float | None, seed: int | None) -> dict[str, Any]:
    """The fields of a Request that the options stand for."""
    if temperature and not temperature >= _LEAST_TEMPERATURE:
        raise InputError(
            f"--temperature is {temperature}; use 0, or a number from {_LEAST_TEMPERATURE} to {MOST_TEMPERATURE:g}"
        )
    if top_p is not None and math.isnan(top_p):
        raise InputError("--top-p is nan; use a number from 0 to 1")
    if not temperature and top_p is not None and top_p < 1:
        raise InputError("--top-p applies to sampling; give a --temperature above 0 as well")
    return {"temperature": temperature, "top_p": top_p, "seed": seed}


def compile_to_reply(source: Source, plan: "Plan") -> "CompiledModel":
    fast = source.compile(plan)
    if fast.generation_config.num_beams not in (None, 1):
        note("The checkpoint asks for beam search, which cannot stream. Decoding one sequence.")
    return fast


def report_clipping(fast: "CompiledModel") -> None:
    if clipped := fast.report.clipped:
        note(f"{clipped:,} values passed their FP8 range and were clipped. Calibrate on text more like this.", "yellow")


def generate(
    source: Source,
    prompt: Annotated[str | None, Option(help="The text to answer or continue.")] = None,
    prompt_file: Annotated[Path | None, file_option("Read the prompt from a file.")] = None,
    prompts: Annotated[
        Path | None, file_option("Answer many at once: JSON Lines, each with a `prompt` or `messages`.")
    ] = None,
    images: Images = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    max_new_tokens: Annotated[
        int | None,
        length_option(f"Stop after this many tokens. Default: the checkpoint's, or {_USUAL_LENGTH}.", MOST_NEW_TOKENS),
    ] = None,
    temperature: Temperature = 0.0,
    top_p: TopP = None,
    seed: Seed = None,
    cache_bytes: Annotated[
        str | None,
        Option(metavar="SIZE", help=f"With --prompts, the memory for all their caches. {USUAL_POOL}"),
    ] = None,
    drafts: Annotated[
        int | None,
        Option(min=0, max=MOST_ROWS, metavar="N", help="With --prompts, the most tokens drafted. Default: what pays."),
    ] = None,
) -> None:
    """Answer a prompt, streaming the text, or answer a file of prompts."""
    if [prompt, prompt_file, prompts].count(None) != 2:
        raise InputError("give either --prompt or --prompt-file, or else --prompts")
    settings = sampling(temperature, top_p, seed)
    if prompts is not None:
        if images:
            raise InputError("--image goes with --prompt or --prompt-file, and not with --prompts")
        budget = None if cache_bytes is None else check_bytes("--cache-bytes", cache_bytes)
        _answer_many(source, prompts, raw, max_new_tokens, settings, budget, drafts)
    elif cache_bytes is not None:
        raise InputError("--cache-bytes applies only to --prompts. A single prompt gets the cache that it needs.")
    elif drafts is not None:
        raise InputError("--drafts applies only to --prompts. Put the prompt in a file for that, or leave it out.")
    else:
        text = read_text(prompt_file, "the prompt file") if prompt_file else str(prompt)
        _answer_one(source, text, list(map(read_image, images or ())), raw, max_new_tokens, settings)


def write_piece(piece: "str | Thought") -> None:
    """Reasoning goes to standard error, so that a pipe gets the answer alone."""
    if isinstance(piece, str):
        write(piece)
    else:
        note(piece.text, end="")


def _with_length(fast: "CompiledModel", settings: dict[str, Any], max_new_tokens: int | None) -> dict[str, Any]:
    return settings | {"max_tokens": max_new_tokens or fast.generation_config.max_new_tokens or _USUAL_LENGTH}


def _answer_one(
    source: Source, text: str, images: list[Any], raw: bool, max_new_tokens: int | None, settings: dict[str, Any]
) -> None:
    if not text.strip():
        raise InputError("the prompt is empty. Give some text to answer or continue.")
    plan = source.load_plan()

    from attnrewrite.chat.replies import Reply, request_options
    from attnrewrite.engine.settings import Settings
    from attnrewrite.hf.control_tokens import ControlTokens
    from attnrewrite.hf.images import encode_talk, encode_text, tokenizer_of, with_images
    from attnrewrite.hf.text import encode, encode_chat, message
    from attnrewrite.markup.inference import infer_markup
    from attnrewrite.markup.reading import reading_after
    from attnrewrite.model import parts_of

    processor = source.load_processor() if images else source.load_tokenizer()
    tokenizer = tokenizer_of(processor)
    talk = [] if raw or not getattr(tokenizer, "chat_template", None) else [message("user", text)]
    if images:
        shown = [with_images(turn, images) for turn in talk]
        prompt = (
            encode_talk(processor, ControlTokens(tokenizer), shown) if talk else encode_text(processor, text, images)
        )
        tokens = list(prompt.tokens)
    else:
        tokens = encode_chat(ControlTokens(tokenizer), talk) if talk else encode(tokenizer, text)
    fast = compile_to_reply(source, plan)
    image_spans = parts_of(fast).embed_images(prompt) if images else []
    options = request_options(fast, _with_length(fast, settings, max_new_tokens))
    reading = reading_after(infer_markup(tokenizer), tokenizer, tokens) if talk else None
    reply = Reply(fast, Settings(fast, tokenizer, talk), tokens, continues_text=not talk, reading=reading, **options)
    try:
        for piece in reply.pieces(fast.new_cache(), image_spans=image_spans):
            write_piece(piece)
    finally:
        write("\n")
    report_clipping(fast)


def _answer_many(
    source: Source,
    path: Path,
    raw: bool,
    max_new_tokens: int | None,
    settings: dict[str, Any],
    cache_bytes: int | None,
    drafts: int | None,
) -> None:
    from attnrewrite.cli.prompts import answer_lines, encoded, read_prompts

    leads = not int(os.environ.get("RANK", 0))  # The file may be a pipe, which only one rank can read.
    lines = read_prompts(path, raw) if leads else []
    plan = source.load_plan()

    from attnrewrite.chat.replies import request_options
    from attnrewrite.engine.engine import Engine

    tokenizer = source.load_tokenizer()
    requests = encoded(lines, tokenizer, raw)
    fast = compile_to_reply(source, plan)
    settings = _with_length(fast, settings, max_new_tokens)
    requests = [replace(request, **request_options(fast, settings, number)) for number, request in enumerate(requests)]
    with Engine(fast, tokenizer, cache_bytes, drafts=drafts) as engine:
        if leads:
            answer_lines(engine, lines, requests)
        else:
            engine.follow()
    report_clipping(fast)

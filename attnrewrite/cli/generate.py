"""`attnrewrite generate`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from attnrewrite.cli.console import note, write
from attnrewrite.cli.options import Source
from attnrewrite.errors import InputError
from attnrewrite.files import read_text

if TYPE_CHECKING:
    from attnrewrite.model import CompiledModel

Temperature = Annotated[float, Option(min=0, help="Above 0, sample instead of taking the likeliest token.")]
TopP = Annotated[float, Option(min=0, max=1, help="When sampling, keep this much of the probability.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="For sampling that can be repeated.")]


def sampling(temperature: float, top_p: float, seed: int | None) -> dict[str, Any]:
    import torch

    if seed is not None:
        torch.manual_seed(seed)
    if not temperature and top_p < 1:
        raise InputError("--top-p applies to sampling; give a --temperature above 0 as well")
    return {"do_sample": True, "temperature": temperature, "top_p": top_p} if temperature else {"do_sample": False}


def report_clipping(fast: "CompiledModel") -> None:
    if clipped := fast.report.clipped:
        note(f"{clipped:,} values passed their FP8 range and were clipped. Calibrate on text more like this.", "yellow")


def generate(
    source: Source,
    prompt: Annotated[str | None, Option(help="The text to answer or continue.")] = None,
    prompt_file: Annotated[Path | None, Option(metavar="FILE", help="Read the prompt from a file.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    max_new_tokens: Annotated[int, Option(min=1, help="Stop after this many tokens.")] = 256,
    temperature: Temperature = 0.0,
    top_p: TopP = 1.0,
    seed: Seed = None,
) -> None:
    """Answer a prompt, streaming the text."""
    if (prompt is None) == (prompt_file is None):
        raise InputError("give either --prompt or --prompt-file")
    text = read_text(prompt_file, "the prompt file") if prompt_file else str(prompt)
    if not text.strip():
        raise InputError("the prompt is empty. Give some text to answer or continue.")
    plan = source.load_plan()

    import torch

    from attnrewrite.hf.text import Printer, encode_prompt

    tokenizer = source.load_tokenizer()
    fast = source.compile(plan)
    ids = torch.tensor([encode_prompt(tokenizer, text, raw)], device=fast.device)
    options = sampling(temperature, top_p, seed) | {"max_new_tokens": max_new_tokens, "num_beams": 1}
    try:
        fast.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=Printer(tokenizer, write, ids[0].tolist()), **options
        )
    finally:
        write("\n")
    report_clipping(fast)

"""`attnrewrite calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from attnrewrite.cli.console import note, progress
from attnrewrite.cli.options import file_option, length_option
from attnrewrite.cli.source import Source
from attnrewrite.errors import InputError, PlanError
from attnrewrite.support.files import check_writable, read_text
from attnrewrite.support.limits import MOST_SAMPLES, MOST_TOKENS

Text = Annotated[Path, file_option("Text like that which the model will read.")]


def read_corpus(path: Path) -> str:
    if not (text := read_text(path, "the text")).strip():
        raise InputError(f"the text {path} is empty. Give a few pages like those that the model will read.")
    return text


def calibrate(
    source: Source,
    text: Text,
    out: Annotated[Path | None, file_option("The file to write. Default: where a MEASURE file says.")] = None,
    length: Annotated[int, length_option("Tokens in each sample.", MOST_TOKENS)] = 1024,
    samples: Annotated[int, Option(min=1, max=MOST_SAMPLES, help="The most samples to read.")] = 8,
) -> None:
    """Measure the ranges that static FP8 scales need."""
    plan, content = source.load_plan(), read_corpus(text)

    from attnrewrite.calibration import measure, plan_to_measure
    from attnrewrite.hf.corpus import token_ids
    from attnrewrite.plan.calibration import CALIBRATION_FILE
    from attnrewrite.plan.quant_config import read_quant_config

    config = read_quant_config(plan.fp8.quant_config) if plan.fp8 and plan.fp8.quant_config else None
    if config and config.mode != "measure":
        raise PlanError(f"{config.path} has mode {config.mode.upper()}; calibrate takes a MEASURE file")
    if config and not out:
        out = config.prepare_stats()
    if not out:
        raise InputError("say where to write the scales: --out FILE")
    check_writable(out, unlike=text, kind=CALIBRATION_FILE)

    tokenizer = source.load_tokenizer()
    planned, runner = source.prepare(plan_to_measure(plan))
    ids = token_ids(content, planned.model, tokenizer, max(length * samples, 2))
    with progress() as update:
        measure(planned, runner, ids, length, out, update)
    note("Use it with a QUANTIZE file." if config and out == config.stats else "Use it in a plan, as fp8.scales.")
    print(out)

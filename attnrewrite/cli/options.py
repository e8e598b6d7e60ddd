"""The options that every command takes."""

from dataclasses import dataclass
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from attnrewrite.errors import InputError
from attnrewrite.plan.presets import PRESETS
from attnrewrite.support.files import FileKind, check_writable
from attnrewrite.support.image_files import PICTURES
from attnrewrite.support.limits import expanded_length

USUAL_POOL = "Default: three quarters of a CUDA card's free memory, and elsewhere 2GiB."


class Dtype(StrEnum):
    float32 = "float32"
    float16 = "float16"
    bfloat16 = "bfloat16"


def _shared(text: str, *names: str, metavar: str | None = None, **options: Any) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Model and plan", show_default=False, **options)


def whole_number(text: str) -> int | None:
    """From digits, or from a length such as 32k."""
    try:
        return int(expanded_length(text))
    except ValueError:
        return None


def length_option(text: str, most: int, least: int = 1) -> Any:
    """An option for a number of tokens."""

    def parse(given: str) -> int:
        if (length := whole_number(given)) is None or not least <= length <= most:
            raise BadParameter(f"use a whole number from {least} to {most:,}, such as 4096 or 4k")
        return length

    return Option(help=text, metavar="TOKENS", parser=parse)


def file_option(text: str) -> Any:
    return Option(help=text, metavar="FILE")


def check_plot(path: Path) -> FileKind:
    if path.suffix.lower() not in PICTURES or not find_spec("matplotlib"):
        raise InputError("--plot needs a name ending in .png, .svg or .pdf, and matplotlib: pip install matplotlib")
    check_writable(path, kind=PICTURES[path.suffix.lower()])
    return PICTURES[path.suffix.lower()]


Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class SharedOptions:
    """A model and a plan, as the command line names them."""

    model: Annotated[
        str,
        Argument(
            help="A hub name, a GGUF file, or the folder of a model or of a LoRA adapter.",
            metavar="MODEL",
            show_default=False,
        ),
    ]
    plan: Annotated[
        str | None, _shared(f"A TOML or JSON file, or a preset: {', '.join(PRESETS)}.", "--plan", metavar="PLAN")
    ] = None
    settings: Annotated[
        list[str] | None, _shared("Change a key of the plan, as in window.size=2k.", "--set", metavar="KEY=VALUE")
    ] = None
    print_plan: Annotated[bool, _shared("Print the resulting plan as TOML, and stop.", "--print-plan")] = False
    backend: Annotated[str | None, _shared("auto, torch, triton or hpu.", metavar="NAME")] = None
    device: Annotated[str | None, _shared("Default: the best present.", metavar="NAME")] = None
    dtype: Annotated[
        Dtype | None,
        _shared(
            "float32, float16 or bfloat16. Default: the checkpoint's, but float32 on a CPU.",
            metavar="NAME",
            case_sensitive=False,
        ),
    ] = None
    revision: Annotated[str | None, _shared("A branch, tag or commit on the hub.", metavar="NAME")] = None
    tokenizer: Annotated[str | None, _shared("Another hub name or folder.", metavar="NAME")] = None
    trust_remote_code: Annotated[bool, _shared("Run the code that comes with the model.", "--trust-remote-code")] = (
        False
    )
    load_in_4bit: Annotated[bool, _shared("Quantise the weights to NF4.", "--load-in-4bit")] = False
    text_only: Annotated[bool, _shared("Load a vision-language model without its tower.", "--text-only")] = False
    rules: Annotated[list[Path] | None, _shared("A Python file of pattern rules, which is run.", metavar="FILE")] = None
    passes: Annotated[
        list[Path] | None, _shared("A Python file with a list `passes` or a Section, which is run.", metavar="FILE")
    ] = None
    quant_config: Annotated[
        str | None, _shared("An optimum-habana FP8 file. Default: $QUANT_CONFIG.", metavar="FILE")
    ] = None

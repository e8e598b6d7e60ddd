"""The options that every command takes. Nothing here imports torch until a command runs."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from attnrewrite.cli.console import note, stderr, write
from attnrewrite.errors import BackendUnavailable, InputError, PlanError
from attnrewrite.plan.presets import PRESETS
from attnrewrite.support import disk_cache
from attnrewrite.support.files import read_text
from attnrewrite.support.limits import expanded_length

if TYPE_CHECKING:
    import torch

    from attnrewrite.backends.base import Backend
    from attnrewrite.hf.loading import Checkpoint
    from attnrewrite.model import CompiledModel
    from attnrewrite.passes import Pass
    from attnrewrite.patterns import Rule
    from attnrewrite.plan.plan import Plan
    from attnrewrite.plan.planner import Planned
    from attnrewrite.runtime.runner import Runner


USUAL_CARD = 90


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


Json = Annotated[bool, Option("--json", help="Print JSON.")]


@dataclass(frozen=True)
class Source:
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
        list[Path] | None, _shared("A Python file whose `passes` is a list of passes, which is run.", metavar="FILE")
    ] = None
    quant_config: Annotated[
        str | None, _shared("An optimum-habana FP8 file. Default: $QUANT_CONFIG.", metavar="FILE")
    ] = None

    def load_plan(self, usual: str | None = None) -> "Plan":
        """`usual` is the preset to start from if there is no --plan."""
        from attnrewrite.passes.fp8 import Fp8
        from attnrewrite.plan.plan import Plan
        from attnrewrite.plan.settings import with_settings

        plan = Plan.load(usual if self.plan is None else self.plan)
        if self.settings:
            plan = Plan.load(with_settings(plan.to_dict(), self.settings))
        if quant_config := self.quant_config or os.environ.get("QUANT_CONFIG"):
            fp8 = plan.fp8 or Fp8()
            if fp8.quant_config and Path(fp8.quant_config).resolve() != Path(quant_config).resolve():
                given = "--quant-config" if self.quant_config else "the QUANT_CONFIG variable"
                raise PlanError(f"the plan names {fp8.quant_config} and {given} names {quant_config}. Keep one.")
            plan = replace(plan, fp8=replace(fp8, quant_config=quant_config))
        return replace(plan, backend=self.backend) if self.backend else plan

    def load_rules(self) -> list["Rule"]:
        from attnrewrite.patterns import Rule

        rules = []
        for path in self.rules or ():
            names = _run(path, "rules")
            if not (found := [value for value in names.values() if isinstance(value, Rule)]):
                raise InputError(f"{path} defines no rule. Decorate a function with attnrewrite.patterns.rule.")
            rules += found
        return rules

    def load_passes(self) -> list["Pass"]:
        from attnrewrite.passes.pipeline import checked_passes

        passes = []
        for path in self.passes or ():
            if "passes" not in (names := _run(path, "passes")):
                raise InputError(
                    f"{path} defines no `passes`. End it with a line such as passes = [MaskMod(function)]."
                )
            passes += checked_passes(names["passes"])
        return passes

    def checkpoint(self) -> "Checkpoint":
        from attnrewrite.hf.loading import Checkpoint, quiet_transformers

        quiet_transformers(progress=stderr.is_terminal)
        return Checkpoint(self.model, self.revision, self.trust_remote_code, self.text_only)

    def torch_device(self) -> "torch.device":
        from attnrewrite.support.devices import choose_device

        return choose_device(self.device)

    def torch_dtype(self) -> "torch.dtype | None":
        """None is the checkpoint's."""
        import torch

        name = self.dtype or ("float32" if self.torch_device().type == "cpu" else None)
        return getattr(torch, name) if name else None

    def load_tokenizer(self) -> Any:
        from attnrewrite.hf.images import tokenizer_of

        # This comes first, so that a wrong name is the model's fault and not the tokenizer's.
        if self.checkpoint().has_tower():
            with suppress(InputError):  # The chat template may be the processor's. Text needs nothing else of it.
                return tokenizer_of(self._tokenizer_files().processor())
        return self._tokenizer_files().tokenizer()

    def takes_images(self) -> bool:
        return not self.text_only and self.checkpoint().has_tower()

    def load_processor(self) -> Any:
        from attnrewrite.support.image_files import check_pillow

        if not self.takes_images():
            cause = "--text-only is given" if self.text_only else f"{self.model} has no vision tower"
            raise InputError(f"images cannot be read, since {cause}")
        check_pillow()
        return self._tokenizer_files().processor()

    def _tokenizer_files(self) -> "Checkpoint":
        checkpoint = self.checkpoint()
        return replace(checkpoint, name=self.tokenizer, revision=None) if self.tokenizer else checkpoint

    def load_model(self) -> "torch.nn.Module":
        from attnrewrite.capture.compressed import kept_packed

        return kept_packed(self.checkpoint().model(self.torch_device(), self.torch_dtype(), self.load_in_4bit))

    def model_to_describe(self, needs_weights: bool) -> "torch.nn.Module":
        """Without its weights, where it can do without."""
        if needs_weights or self.load_in_4bit:
            return self.load_model()
        return self.checkpoint().weightless_model(self.torch_dtype())

    def backend_to_describe(self, plan: "Plan") -> "Backend":
        """Nothing runs, so kernels for a card that is not here can still be described."""
        from attnrewrite.backends import load_backend
        from attnrewrite.backends.hpu import HpuBackend
        from attnrewrite.backends.hpu.bridge import ABSENT_GAUDI2
        from attnrewrite.backends.triton import TritonBackend
        from attnrewrite.backends.triton.target import Target

        try:
            return load_backend(plan.backend, self.torch_device())
        except BackendUnavailable:
            if plan.backend == "hpu" and self.torch_device().type != "hpu":
                return HpuBackend(ABSENT_GAUDI2)
            if plan.backend != "triton" or self.torch_device().type == "cuda":
                raise
            return TritonBackend(Target(USUAL_CARD))

    def prepare(
        self, plan: "Plan", model: "torch.nn.Module | None" = None, to_verify: bool = False
    ) -> tuple["Planned", "Runner"]:
        from attnrewrite.backends import load_backend
        from attnrewrite.compiler import packed_as_it_loads, prepare, prepare_shard
        from attnrewrite.support import ranks

        # These fail before the weights are read.
        rules = self.load_rules()
        passes = self.load_passes()
        device = self.torch_device()
        load_backend(plan.backend, device)
        ranks.check_world(plan.parallel.tensor)
        is_split, is_packed = plan.parallel.tensor > 1, plan.weights.format is not None
        if model is None and is_split != is_packed and not self.load_in_4bit and self.checkpoint().is_plain():
            skeleton = self.checkpoint().weightless_model(self.torch_dtype())
            if is_split:
                return prepare_shard(skeleton, self._load_on_the_cpu, device, plan, rules, passes)
            with stderr.status("Packing the weights"):
                model = packed_as_it_loads(skeleton, self._load_on_the_cpu, device, plan, rules, passes)
        model = self.load_model() if model is None else model
        return prepare(model, plan, rules, passes, to_verify)

    def _load_on_the_cpu(self) -> "torch.nn.Module":
        """For a card, transformers would first reserve room there for the whole model."""
        import torch

        return self.checkpoint().model(torch.device("cpu"), self.torch_dtype())

    def compile(
        self, plan: "Plan | None" = None, model: "torch.nn.Module | None" = None, to_verify: bool = False
    ) -> "CompiledModel":
        from attnrewrite.model import CompiledModel

        fast = CompiledModel(*self.prepare(plan or self.load_plan(), model, to_verify))
        for text in fast.report.notes:
            note(text)
        if fast.report.fused:
            note(f"Running fused on the {fast.report.backend} backend.")
        return fast


def _run(path: Path, content: str) -> dict[str, Any]:
    """The names that a Python file defines."""
    # Python reads its source only as UTF-8, and would report null bytes.
    module = ModuleType(f"attnrewrite_{content}_{len(sys.modules)}")
    module.__file__, source = str(path), read_text(path, f"the {content} file")
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        raise InputError(f"cannot run the {content} file {path}: {type(error).__name__}: {error}") from None
    return vars(module)


def with_source(command: Callable[..., None], plan_of: Callable[..., "Plan"] | None = None) -> Callable[..., None]:
    """Spread a command's first parameter, a Source, into the options that make it up.

    A command that adds to the plan has a `plan_of`, which takes the Source and the command's other arguments.
    """
    shared = inspect.signature(Source).parameters
    model, *options = shared.values()
    _, *own = inspect.signature(command).parameters.values()
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (model, *own, *options)]

    @functools.wraps(command)
    def run(**values: Any) -> None:
        source = Source(**{name: values.pop(name) for name in shared})
        disk_cache.knows_all_code &= not (source.trust_remote_code or source.rules or source.passes)
        if source.print_plan:
            from attnrewrite.plan.plan import anchored, as_toml

            write(as_toml(anchored(plan_of(source, **values) if plan_of else source.load_plan(), None)))
        else:
            command(source, **values)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run

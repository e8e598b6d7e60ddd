"""Loads and compiles what the shared options name. Nothing here imports torch until a command runs."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attnrewrite.cli.console import note, stderr
from attnrewrite.cli.options import SharedOptions
from attnrewrite.errors import BackendUnavailable, InputError, PlanError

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


class Source(SharedOptions):
    @cached_property
    def _user_code(self) -> tuple[list["Rule"], list["Pass"]]:
        from attnrewrite.cli.user_code import run_user_code

        return run_user_code(self.rules or (), self.passes or ())

    def load_rules(self) -> list["Rule"]:
        return self._user_code[0]

    def load_passes(self) -> list["Pass"]:
        return self._user_code[1]

    def load_plan(self, usual: str | None = None) -> "Plan":
        """`usual` is the preset to start from if there is no --plan."""
        from attnrewrite.passes.fp8 import Fp8
        from attnrewrite.plan.plan import SAVED_PLAN, Plan
        from attnrewrite.plan.presets import with_settings

        self.load_passes()  # Their files may define sections.
        saved = Path(self.model, SAVED_PLAN).expanduser()
        if is_saved := self.plan is None and saved.is_file():
            note(f"Using the plan that was saved with the model, {saved}.")
        plan = Plan.load(saved if is_saved else usual if self.plan is None else self.plan)

        if self.settings:
            plan = Plan.load(with_settings(plan.to_dict(), self.settings))
        if quant_config := self.quant_config or os.environ.get("QUANT_CONFIG"):
            fp8 = plan.fp8 or Fp8()
            if fp8.quant_config and Path(fp8.quant_config).resolve() != Path(quant_config).resolve():
                given = "--quant-config" if self.quant_config else "the QUANT_CONFIG variable"
                raise PlanError(f"the plan names {fp8.quant_config} and {given} names {quant_config}. Keep one.")
            plan = replace(plan, fp8=replace(fp8, quant_config=quant_config))
        return replace(plan, backend=self.backend) if self.backend else plan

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
        from attnrewrite.compiler import load_and_prepare, prepare
        from attnrewrite.support import ranks

        # These fail before the weights are read.
        rules, passes, device = self.load_rules(), self.load_passes(), self.torch_device()
        load_backend(plan.backend, device)
        ranks.check_world(plan.parallel.tensor)
        shrinks = plan.parallel.tensor > 1 or plan.weights.format is not None
        if model is None and shrinks and not self.load_in_4bit and (checkpoint := self.checkpoint()).is_plain():
            dtype = self.torch_dtype()
            load = partial(checkpoint.model, dtype=dtype)
            return load_and_prepare(checkpoint.weightless_model(dtype), load, device, plan, rules, passes)
        return prepare(self.load_model() if model is None else model, plan, rules, passes, to_verify)

    def compile(
        self, plan: "Plan | None" = None, model: "torch.nn.Module | None" = None, to_verify: bool = False
    ) -> "CompiledModel":
        from attnrewrite.model import CompiledModel
        from attnrewrite.training.trainable import SAVED_PASSES

        fast = CompiledModel(*self.prepare(plan or self.load_plan(), model, to_verify))
        if (self.plan is None or self.load_passes()) and Path(self.model, SAVED_PASSES).expanduser().is_file():
            fast.load_pass_parameters(self.model)
        for text in fast.report.notes:
            note(text)
        if fast.report.fused:
            note(f"Running fused on the {fast.report.backend} backend.")
        return fast

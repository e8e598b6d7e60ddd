"""What `attnrewrite.compile` returns."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.cache.cache import Cache
from attnrewrite.cache.image_spans import ImageSpan, ImageSpans
from attnrewrite.cache.layout import Layout
from attnrewrite.cache.provenance import Provenance
from attnrewrite.cache.storage import load_cache
from attnrewrite.errors import InputError
from attnrewrite.generation.generator import Generator, given_cache, output
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.ir.nodes import shape_of
from attnrewrite.ir.program import Program
from attnrewrite.plan.planner import Planned, plan_model
from attnrewrite.report import Report
from attnrewrite.runtime.inputs import check_only_trailing, checked_tokens
from attnrewrite.runtime.loss import IGNORED_LABEL, Loss, own_loss
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import SelfCheck, random_ids
from attnrewrite.runtime.starting import start
from attnrewrite.runtime.warmup import warm_up
from attnrewrite.runtime.watch import Watch
from attnrewrite.support import ranks
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.files import PathLike
from attnrewrite.vision.vision_pass import VisionPass

_LOSS_TRIAL = 9
_CALLBACKS = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("streamer", "assistant_model", "custom_generate"),
)


class CompiledModel(Generator):
    """A model with rewritten attention. Call it, `generate` with it or `stream` from it."""

    def __init__(self, planned: Planned, runner: Runner) -> None:
        super().__init__(planned.model, shape_of(planned.program.logits)[-1])
        self._planned = planned
        self._runner = runner
        self._watch = Watch(planned)
        self._traces = 0
        self._runner.layout.provenance = Provenance(planned, self._watch, self._runner.id_count)
        self._vision_pass = VisionPass(planned, self._runner, self._watch)
        self._generating = threading.local()
        self.plan = planned.plan
        self.graph = planned.program.module()
        self.report = Report(planned, runner.backend)

    @property
    def device(self) -> torch.device:
        return self._runner.device

    @property
    def dtype(self) -> torch.dtype:
        return self._planned.dtype

    @property
    def compiled_shapes(self) -> int:
        """How many shapes (batch size, decode or prefill, bucket) have run, and so been compiled if need be."""
        return len(self._runner.shapes)

    def new_cache(self, batch_size: int = 1) -> Cache:
        return self._runner.new_cache(batch_size)

    def load_cache(self, path: PathLike) -> Cache:
        """Read what `cache.save` wrote under the same model and plan."""
        return load_cache(path, self._runner.layout)

    def warmup(self, batch_size: int = 1, length: int | None = None) -> int:
        """Run every shape up to `length` tokens, so that nothing compiles later. Returns `compiled_shapes`."""
        self._check_model()
        with self._planned.program.counters_restored():
            warm_up(self._runner, batch_size, length)
        return self.compiled_shapes

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        use_cache: bool | None = None,
        return_dict: bool | None = None,
        _image_spans: ImageSpans = (),
        _prompt_end: int = 0,
        **others: Any,
    ) -> Any:
        """As the model's forward. With `cache` the tokens are appended to it, and a mask's last columns are theirs.

        `others` may hold a processor's output for these tokens, such as `pixel_values`.
        """
        tokens = checked_tokens(input_ids, inputs_embeds)
        given = given_cache(cache, past_key_values)
        cache = self.new_cache(len(tokens)) if given is None else given
        images = self._vision_pass.take(others)
        _refuse_the_rest(others, tokens, attention_mask, cache)
        if labels is not None:
            self._check_labels(labels, tokens, logits_to_keep)
        is_step = tokens.shape[1] == 1 and cache.get_seq_length() > 0
        if not (is_step and getattr(self._generating, "undisturbed", False)):
            self._check_model(thorough=not is_step)
        generated = self._follows_the_prompt(tokens, cache)
        runner = self._runner if inputs_embeds is None else self._embeddings_runner
        if images:
            runner.check_cache(cache, len(tokens))
            _image_spans = self._vision_pass.image_spans(tokens, attention_mask, images, cache.lengths)
        # generate repeats each row of the prompt for its beams.
        image_spans = [row for row in _image_spans for _ in range(len(tokens) // len(_image_spans))]

        evicts = runner.layout.evictor and runner.layout.evictor.follows_prompts
        prompt = _prompt_end - cache.get_seq_length() if evicts else 0

        def run() -> Any:
            feed = partial(runner.with_prompt, prompt) if 0 < prompt <= tokens.shape[1] else runner
            logits = feed(tokens, attention_mask, cache, logits_to_keep, generated, image_spans)
            loss = None if labels is None else self._loss(logits, labels)
            if not getattr(self._generating, "active", False):
                self._after_call()
            result = output(logits, None if use_cache is False and given is None else cache, loss)
            return result.to_tuple() if return_dict is False else result

        return cache._all_or_nothing(run)

    def generate(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """transformers' `generate`, with its arguments and its results."""
        if self.plan.parallel.tensor > 1:
            ranks.share_randomness(self.device)
        generate = super().generate

        # If none of the caller's code runs between the steps, a look at the model before and after them is enough.
        undisturbed = len(args) <= 2 and all(kwargs.get(name) is None for name in _CALLBACKS)

        def run() -> Any:
            self._check_model()
            try:
                self._generating.active, self._generating.prompt = True, None
                self._generating.undisturbed = undisturbed
                result = generate(*args, **kwargs)
            finally:
                self._generating.active = self._generating.undisturbed = False
            self._check_model(thorough=False)
            if (token := self._runner.padding_id) is not None:
                check_only_trailing(token, getattr(result, "sequences", result)[:, self._generating.prompt :])
            self._after_call()
            return result

        cache = given_cache(kwargs.get("cache"), kwargs.get("past_key_values"))
        return run() if cache is None else cache._all_or_nothing(run)

    def train(self, mode: bool = True) -> "CompiledModel":
        """The graph is always that of evaluation, and some of the modules in it are the original's own."""
        self.training = mode
        return self

    def get_input_embeddings(self) -> Any:
        return self._planned.model.get_input_embeddings()  # type: ignore[operator]

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        raise InputError(
            "a compiled model cannot be saved as a checkpoint. Save the original, and the plan with plan.save()."
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "CompiledModel":
        probe = torch.empty(0, dtype=self.dtype, device=self.device)
        if (fn(probe).device, fn(probe).dtype) != (probe.device, probe.dtype):
            raise InputError("a compiled model cannot change its device or dtype. Move the original, then compile it.")
        return self

    @cached_property
    def _embeddings_runner(self) -> Runner:
        """The model's code decides what it does to embeddings, so they get a capture of their own."""
        planned, runner = self._planned, self._runner
        with torch.no_grad(), without_autocast(self.device):
            embed = self.get_input_embeddings()
            embedded = embed(torch.zeros(1, 1, dtype=torch.long, device=self.device))
            plan, rules, passes = planned.plan, planned.rules, planned.given
            again = plan_model(planned.model, plan, rules, planned.fp8_max, embedded, planned.rank, passes)
        program, again.fusion = again.program, planned.fusion
        for own, shared in zip(program.counters(), planned.program.counters(), strict=True):
            program.attributes[own] = planned.program.attributes[shared]
        for name in program.attributes.keys() & planned.program.attributes.keys():
            if isinstance(program.attributes[name], nn.Parameter):  # Packed weights and shards are copies.
                program.attributes[name] = planned.program.attributes[name]
        other = start(SelfCheck(again, lambda ids: embed(ids.clamp(max=runner.id_count - 1))), runner.backend)
        other.layout = runner.layout
        return other

    @cached_property
    def _loss(self) -> Loss:
        ids = random_ids(self._runner, 2, min(_LOSS_TRIAL, self._planned.found.limit.tokens)).to(self.device)
        with self._planned.whole_weights():
            return own_loss(self._planned.model, ids, self._runner.vocabulary)

    def _take_images(
        self, prompt: Tensor, mask: Tensor | None, options: dict[str, Any], cache: Cache | None
    ) -> ImageSpans:
        if not (images := self._vision_pass.take(options)):
            return ()
        self._check_model()
        if cache is not None:
            self._runner.check_cache(cache, len(prompt))
        return self._vision_pass.image_spans(prompt, mask, images, () if cache is None else cache.lengths)

    def _check_model(self, thorough: bool = True) -> None:
        self._watch.check(thorough)
        if self._watch.traces != self._traces:  # The new trace says nothing of embeddings, or of the loss.
            self.__dict__.pop("_embeddings_runner", None)
            self.__dict__.pop("_loss", None)
            self._traces = self._watch.traces

    def _follows_the_prompt(self, tokens: Tensor, cache: Cache) -> bool:
        """Whether `generate` is feeding tokens that it chose. On its first call, notes where the prompt ends."""
        if not getattr(self._generating, "active", False):
            return False
        if self._generating.prompt is not None:
            return True
        self._generating.prompt = 0 if tokens.is_floating_point() else cache.get_seq_length() + tokens.shape[1]
        return False

    def _check_labels(self, labels: Tensor, tokens: Tensor, logits_to_keep: int | Tensor) -> None:
        if labels.shape != tokens.shape[:2] or not isinstance(logits_to_keep, int) or logits_to_keep:
            raise InputError("labels need the shape of the input, and the logits of every column")
        if ((labels >= self._runner.vocabulary) | ((labels < 0) & (labels != IGNORED_LABEL))).any():
            raise InputError(f"labels must be token ids, or {IGNORED_LABEL} for none")

    def _after_call(self) -> None:
        for current in self._planned.passes:
            current.after_call(self._planned, self._planned.program)

    def _agreed(self, token: Tensor) -> Tensor:
        return ranks.from_first(token) if self.plan.parallel.tensor > 1 else token


@dataclass(frozen=True)
class Parts:
    """What the features (verify, export, bench, chat) may know of a compiled model. Users see none of it."""

    planned: Planned
    """The model, the plan, and the program before and after the passes."""
    runner: Runner
    """Runs the planned program on token ids."""
    check: Callable[[], None]
    """Raises if the model has changed in a way that the graph cannot follow."""
    after_call: Callable[[], None]
    """What the passes do once a call has ended, such as warning of clipped values. It may wait for the device."""
    embed_images: Callable[[ImagePrompt], list[ImageSpan]]
    """Runs the vision tower, in the caller's thread."""

    @property
    def program(self) -> Program:
        return self.planned.program

    @property
    def layout(self) -> Layout:
        """The shape and the limits of every cache of this model."""
        return self.runner.layout


def parts_of(fast: CompiledModel) -> Parts:
    """The one way into a compiled model from the rest of the package. A function, so that users find no attribute."""
    return Parts(fast._planned, fast._runner, fast._check_model, fast._after_call, fast._vision_pass.of_prompt)


def _refuse_the_rest(others: dict[str, Any], tokens: Tensor, mask: Tensor | None, cache: Cache) -> None:
    """Arguments that would change the model's result are accepted only where they say what we do anyway."""
    for name, value in others.items():
        if value is None or value is False or name == "tokenizer":  # generate passes on the one for stop strings.
            continue
        if name == "position_ids" and cache.batch_size == len(tokens):
            real = (torch.ones(tokens.shape[:2]) if mask is None else mask[:, -tokens.shape[1] :].cpu()) != 0
            ours = real.cumsum(1) - 1 + torch.tensor(cache.lengths)[:, None]
            if value.shape[-1] == tokens.shape[1] and ((value.cpu() == ours) | ~real).all():
                continue
            raise InputError("position_ids must number each row's real tokens in order; leave them out")
        raise InputError(f"a compiled model does not take {name}: its graph maps tokens to logits and nothing else")

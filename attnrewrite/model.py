"""What `attnrewrite.compile` returns."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, fx
from transformers.modeling_outputs import BaseModelOutput, MoeModelOutputWithPast

from attnrewrite.cache.cache import Cache
from attnrewrite.cache.image_spans import ImageSpan, ImageSpans
from attnrewrite.cache.layout import Layout
from attnrewrite.cache.provenance import Provenance
from attnrewrite.cache.storage import load_cache
from attnrewrite.capture.trace import LAST_STATE
from attnrewrite.errors import InputError
from attnrewrite.generation.generator import given_cache, output
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.hf.internals import admit_to_pipelines
from attnrewrite.ir.nodes import shape_of
from attnrewrite.ir.program import Program
from attnrewrite.plan.planner import Planned, plan_model
from attnrewrite.report import Report
from attnrewrite.runtime.inputs import check_only_trailing, checked_tokens, wanted_columns
from attnrewrite.runtime.loss import IGNORED_LABEL, Loss, RouterLoss, has_router_loss, own_loss, own_router_loss
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.selfcheck import SelfCheck, random_ids
from attnrewrite.runtime.starting import start
from attnrewrite.runtime.warmup import warm_up
from attnrewrite.runtime.watch import Watch
from attnrewrite.support import ranks
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.files import PathLike
from attnrewrite.training.documents import Documents
from attnrewrite.training.graph import LOGITS
from attnrewrite.training.trainable import Trainable
from attnrewrite.training.uncached import LAYER_OUTPUTS, ROUTER_LOGITS, Uncached
from attnrewrite.vision.vision_pass import VisionPass

_LOSS_TRIAL = 9
_OF_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
"""Collators give these beside `position_ids`, which say the same."""
_CALLBACKS = (
    *("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("streamer", "assistant_model", "custom_generate"),
)


class CompiledModel(Trainable):
    """A model with rewritten attention. Call it, train it, `generate` with it or `stream` from it."""

    def __init__(self, planned: Planned, runner: Runner) -> None:
        watch = Watch(planned)
        super().__init__(Uncached(planned, runner, watch), shape_of(planned.program.logits)[-1])
        self._planned, self._runner, self._watch = planned, runner, watch
        self._traces = 0
        self._runner.layout.provenance = Provenance(planned, self._watch, self._runner.id_count)
        self._vision_pass = VisionPass(planned, self._runner, self._watch)
        self._generating = threading.local()
        self.plan = planned.plan
        self.report = Report(planned, runner.backend)
        admit_to_pipelines(CompiledModel)

    @cached_property
    def graph(self) -> fx.GraphModule:
        return self._planned.program.module()

    @property
    def base_model(self) -> Callable[..., Any]:
        """The model up to its last hidden state, under the plan. TRL's loss calls it, and applies the head itself."""
        return self._last_state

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
        position_ids: Tensor | None = None,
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
        images, asked = self._vision_pass.take(others), self._asked(others, labels is not None)
        loss_of = self._loss_for(labels, others, tokens, logits_to_keep)
        _refuse_the_rest(others, position_ids)
        in_generate = getattr(self._generating, "active", False)
        needs_graph = bool(asked) or (self.training and torch.is_grad_enabled() and not in_generate)
        if given is None and not in_generate and (self.training or asked or position_ids is not None):
            documents = Documents.of(tokens, attention_mask, position_ids, self.device)
            if self.training or asked or documents.share_rows:
                if images:
                    raise InputError("images go with neither training, nor packed documents, nor the layers' outputs")
                result = self._without_cache(tokens, attention_mask, documents, asked, logits_to_keep, loss_of)
                return result.to_tuple() if return_dict is False else result
        elif needs_graph:
            what = f"output_{min(asked)}" if asked else "gradients"
            raise InputError(
                f"a call with a cache gives no {what}. Pass the whole sequence without one, or call eval()."
            )
        cache = self.new_cache(len(tokens)) if given is None else given
        if position_ids is not None and cache.batch_size == len(tokens):
            _check_positions(position_ids, tokens, attention_mask, cache)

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
            loss = loss_of(logits)
            if not in_generate:
                self._after_call()
            result = output(None if use_cache is False and given is None else cache, logits=logits, loss=loss)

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

    def _asked(self, options: dict[str, Any], has_labels: bool) -> dict[str, Any]:
        """Takes `output_hidden_states` and the like out of `options`."""
        given = {name: options.pop(f"output_{name}", None) for name in LAYER_OUTPUTS}
        if given[ROUTER_LOGITS] is None and (has_labels or (self.training and torch.is_grad_enabled())):
            given[ROUTER_LOGITS] = has_router_loss(self.config)
        return {name: which for name, which in given.items() if which is not None and which is not False}

    def _without_cache(
        self,
        tokens: Tensor,
        mask: Tensor | None,
        documents: Documents,
        asked: dict[str, Any],
        keep: int | Tensor,
        loss_of: Callable[[Tensor], Tensor | None],
    ) -> Any:
        self._check_model()
        if self.training or asked:
            found = self._uncached(tokens, documents, self.training, LOGITS, asked)
        else:
            runner = self._embeddings_runner if tokens.is_floating_point() else self._runner
            parts = map(runner.logits, documents.packed(tokens)[0].split(documents.lengths))
            found = {LOGITS: documents.unpacked(torch.cat([*parts])[None])}
            self._after_call()
        if len(columns := wanted_columns(keep, documents.columns)) < documents.columns or isinstance(keep, Tensor):
            found[LOGITS] = found[LOGITS][:, columns]
        loss = loss_of(found[LOGITS])
        if asked.get(ROUTER_LOGITS) is True and found[ROUTER_LOGITS]:
            found["aux_loss"] = self._router_loss(found[ROUTER_LOGITS], mask)
            loss = None if loss is None else loss + self._router_loss.share * found["aux_loss"]
        return output(None, loss=loss, **found)

    def _last_state(self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **others: Any) -> Any:
        tokens = checked_tokens(input_ids, others.pop("inputs_embeds", None))
        asked, position_ids = self._asked(others, has_labels=False), others.pop("position_ids", None)
        _refuse_the_rest(others | {"return_dict": None}, position_ids)
        self._check_model()
        documents = Documents.of(tokens, attention_mask, position_ids, self.device)
        kind = MoeModelOutputWithPast if ROUTER_LOGITS in asked else BaseModelOutput
        return kind(**self._uncached(tokens, documents, self.training, LAST_STATE, asked))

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
        planned.share_weights_with(program)
        other = start(SelfCheck(again, lambda ids: embed(ids.clamp(max=runner.id_count - 1))), runner.backend)
        other.layout = runner.layout
        return other

    @cached_property
    def _loss(self) -> Loss:
        with self._planned.whole_weights(), torch.random.fork_rng([]):
            return own_loss(self._planned.model, self._trial_ids(), self._runner.vocabulary)

    @cached_property
    def _router_loss(self) -> RouterLoss:
        with torch.random.fork_rng([]):
            return own_router_loss(self._planned.model, self._trial_ids(), self._runner.vocabulary, self._loss)

    def _trial_ids(self) -> Tensor:
        return random_ids(self._runner, 2, min(_LOSS_TRIAL, self._planned.found.limit.tokens)).to(self.device)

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
        if self._watch.traces != self._traces:  # The new trace says nothing of embeddings, the loss or training.
            for name in ("_embeddings_runner", "_loss", "_router_loss"):
                self.__dict__.pop(name, None)
            self._uncached.forget()

            self._traces = self._watch.traces

    def _follows_the_prompt(self, tokens: Tensor, cache: Cache) -> bool:
        """Whether `generate` is feeding tokens that it chose. On its first call, notes where the prompt ends."""
        if not getattr(self._generating, "active", False):
            return False
        if self._generating.prompt is not None:
            return True
        self._generating.prompt = 0 if tokens.is_floating_point() else cache.get_seq_length() + tokens.shape[1]
        return False

    def _loss_for(
        self, labels: Tensor | None, options: dict[str, Any], tokens: Tensor, keep: int | Tensor
    ) -> Callable[[Tensor], Tensor | None]:
        """From the logits. It takes its own arguments out of `options`."""
        items, shifted = options.pop("num_items_in_batch", None), options.pop("shift_labels", None)
        if labels is None:
            return lambda _: None
        targets = labels if shifted is None else shifted
        if targets.shape != tokens.shape[:2] or not isinstance(keep, int) or keep:
            raise InputError("labels need the shape of the input, and the logits of every column")
        if ((targets >= self._runner.vocabulary) | ((targets < 0) & (targets != IGNORED_LABEL))).any():
            raise InputError(f"labels must be token ids, or {IGNORED_LABEL} for none")
        return lambda logits: Loss(self._loss.shifts and shifted is None)(logits, targets, items)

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


def _refuse_the_rest(others: dict[str, Any], position_ids: Tensor | None) -> None:
    idle = ("tokenizer", *(() if position_ids is None else _OF_PACKING))  # generate passes one on for stop strings.
    for name in (name for name, value in others.items() if value is not None and value is not False):
        if name not in idle:
            raise InputError(f"a compiled model does not take {name}: its graph reads the tokens and nothing else")


def _check_positions(position_ids: Tensor, tokens: Tensor, mask: Tensor | None, cache: Cache) -> None:
    real = (torch.ones(tokens.shape[:2]) if mask is None else mask[:, -tokens.shape[1] :].cpu()) != 0
    ours = real.cumsum(1) - 1 + torch.tensor(cache.lengths)[:, None]
    if position_ids.shape[-1] != tokens.shape[1] or not ((position_ids.cpu() == ours) | ~real).all():
        raise InputError("with a cache, position_ids must number each row's real tokens in order; leave them out")

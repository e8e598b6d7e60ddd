"""From a processor's output to the image spans of each row."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from attnrewrite.analysis.seams import channel_axes
from attnrewrite.backends.pages import Numbers
from attnrewrite.cache.image_spans import ImageContent, ImageSpan
from attnrewrite.errors import Error, InputError, UnsupportedModel
from attnrewrite.hf.images import ImagePrompt, image_arguments
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.inputs import real_tokens
from attnrewrite.runtime.runner import Runner
from attnrewrite.runtime.watch import Watch
from attnrewrite.vision.differences import Differences, differences
from attnrewrite.vision.stage import Record, VisionStage, refuse

_TEXT = 1
"""A token that is no image, and with which the model was traced."""


class VisionPass:
    """Runs the model's own code up to its decoder layers, with the images and without. Any thread may use it."""

    def __init__(self, planned: Planned, runner: Runner, watch: Watch) -> None:
        self.arguments = image_arguments(planned.model)
        """The names of those that the model takes from its processor. Empty if it reads only text."""
        self._planned, self._runner, self._watch = planned, runner, watch
        self._lock = threading.Lock()
        self._stage: VisionStage | None = None
        self._traces = 0

    def take(self, options: dict[str, Any]) -> dict[str, Any]:
        """Removes from `options` what is meant for the tower and the merge, and returns it."""
        taken = {name: options.pop(name) for name in list(options) if name in self.arguments}
        return {name: value for name, value in taken.items() if value is not None}

    def of_prompt(self, prompt: ImagePrompt) -> list[ImageSpan]:
        if unknown := sorted(prompt.inputs.keys() - self.arguments):
            raise InputError(f"the prompt has {unknown[0]}, which this model does not take")
        dtype = self._planned.dtype
        pixels = {name: x.to(dtype) for name, x in prompt.inputs.items() if name.startswith("pixel_values")}
        return self.image_spans(torch.tensor([prompt.tokens]), None, {**prompt.inputs, **pixels})[0]

    def image_spans(
        self, ids: Tensor, mask: Tensor | None, inputs: Mapping[str, Any], lengths: Sequence[int] = ()
    ) -> list[list[ImageSpan]]:
        """Those of each row. `lengths` counts the tokens that a cache holds before `ids`."""
        if ids.is_floating_point():
            raise InputError(f"{', '.join(inputs)} go with input_ids, and not with inputs_embeds")
        real = real_tokens(mask, *ids.shape)
        real = torch.ones(ids.shape, dtype=torch.bool) if real is None else real
        with self._lock:
            rows = self._embed_images(ids, real, inputs)
            if not (every := [span for row in rows for span in row]):
                return rows
            self._runner.images.check(every)
            if any(lengths) and any(span.is_two_way for span in every):
                self._check_blocks_are_apart(ids, real, inputs)
            if any(lengths) and any(span.content and span.content.axes for span in every):
                later = self._embed_images(ids, real, inputs, before=1)
                if [_placing(row, 1) for row in rows] != [_placing(row, 0) for row in later]:
                    refuse("their positions do not simply follow the text before them, so they need an empty cache")
        return [[x.moved(length) for x in row] for row, length in zip(rows, lengths, strict=True)] if lengths else rows

    def _check_blocks_are_apart(self, ids: Tensor, real: Tensor, inputs: Mapping[str, Any]) -> None:
        """An image that the cache holds cannot see these. So a token before them that is marked as one must not."""
        marks = {name: x[:, -ids.shape[1] :] for name, x in inputs.items() if name.endswith("type_ids")}
        earlier = {name: torch.cat([x.amax(1, keepdim=True), pad(x, (1, 0))], 1) for name, x in marks.items()}
        with suppress(UnsupportedModel):
            if marks:
                self._embed_images(pad(ids, (2, 0), value=_TEXT), pad(real, (2, 0), value=True), {**inputs, **earlier})
                return
        refuse("one of them may see those that follow it, so they need an empty cache")

    def _embed_images(
        self, ids: Tensor, real: Tensor, inputs: Mapping[str, Any], before: int = 0
    ) -> list[list[ImageSpan]]:
        """A token of text is added at the end, and shows where the positions go on after an image."""
        if self._stage is None or self._traces != self._watch.traces:
            self._stage = VisionStage(self._planned.model, [layer.module for layer in self._planned.layers])
            self._traces = self._watch.traces
        device, edges = self._runner.device, (before, 1)
        real = pad(real, edges, value=True).to(device)
        text = {"input_ids": pad(ids, edges, value=_TEXT).to(device), "attention_mask": real.long()}
        given = {name: x.to(device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        for name in (name for name in given if name.endswith("type_ids")):
            if not isinstance(given[name], Tensor) or given[name][..., -ids.shape[1] :].shape != ids.shape:
                raise InputError(f"{name} must be a tensor with one entry for each token")
            given[name] = pad(given[name][:, -ids.shape[1] :], edges)
        image = _run(self._stage, text | given)
        found = differences(_run(self._stage, text), image, real, partial(self._stage.run_on_zeros, image))
        axes: tuple[int, ...] = ()
        if found.tables is not None:
            axes = channel_axes(self._planned.found, found.tables.module, len(found.tables.positions))
        return [_row_spans(found, row, real[row], axes) for row in range(len(ids))]


def _run(stage: VisionStage, inputs: Mapping[str, Any]) -> Record:
    try:
        return stage.run(inputs)
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The model's own code checks its inputs, and can raise anything.
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"the model does not take these inputs ({type(error).__name__}: {cause})") from error


def _placing(image_spans: Sequence[ImageSpan], later: int) -> list[Any]:
    return [(x.first + later, x.stop + later, x.offset, x.content and x.content.shifts.tolist()) for x in image_spans]


def _row_spans(found: Differences, row: int, real: Tensor, axes: tuple[int, ...]) -> list[ImageSpan]:
    is_given, blocks = found.is_changed[row, real].cpu().numpy(), found.blocks[row]
    ahead: Numbers = np.zeros((len(is_given), 1), np.int64)
    """How far each position is ahead of its token's number."""
    if found.tables is not None:
        positions = found.tables.positions.long().expand(-1, *found.is_changed.shape)[: max(axes) + 1, row, real]
        ahead = positions.T.cpu().numpy() - np.arange(len(is_given))[:, None]
        # The graph has been proved only for the positions that its text can have.
        if ahead.max() > 0 or positions.min() < 0:
            refuse("they take more positions than they have tokens")
    for first, stop in blocks:
        is_given[first:stop] = True
    if is_given[-1]:
        refuse("they change the text that follows the prompt")
    edges = {0, len(is_given), *(np.flatnonzero(np.diff(is_given)) + 1).tolist(), *(x for pair in blocks for x in pair)}
    columns, image_spans, offset = real.nonzero()[:, 0], [], 0
    for first, stop in pairwise(sorted(edges)):
        if is_given[first]:
            states = torch.cat([states[row, columns[first:stop]] for states in found.states.values()], 1)
            shifts = ahead[first:stop] - offset
            content = ImageContent(tuple(found.states), states.cpu(), axes, shifts, found.causal_layers)
            added = 0 if is_given[stop] else int(ahead[stop, 0]) - offset
            image_spans.append(ImageSpan(first, stop, added, (first, stop) in blocks, content))
            offset += added
        elif (ahead[first:stop] != offset).any():
            refuse("they give the text around them positions that do not count up")
    return image_spans

"""Feeds the real tokens of a batch through the graph, packed, a chunk of each row at a time."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from attnrewrite.backends.base import Backend, Replay, Step, no_faults
from attnrewrite.backends.pages import Numbers, spread
from attnrewrite.cache.cache import Cache, empty
from attnrewrite.cache.evictor import Evictor
from attnrewrite.cache.image_spans import ImageSpans, block_around, joined, text_positions
from attnrewrite.cache.layout import Layout
from attnrewrite.cache.pool import Pool
from attnrewrite.errors import Error, InputError, PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.choosing import FUNCTIONS
from attnrewrite.ir.nodes import aten, dtype_of, operand, shape_of, value_of
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import next_eviction
from attnrewrite.passes.buckets import Buckets
from attnrewrite.runtime.image_graphs import ImageGraphs, pieces_in
from attnrewrite.runtime.inputs import check_absent, real_tokens, wanted_columns
from attnrewrite.support.devices import to_device, without_autocast
from attnrewrite.support.limits import MOST_ROWS, check_count

_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 2048


def usual_chunk(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK


class Sizing:
    """What decides the shapes of a program's steps."""

    def __init__(self, program: Program, backend: Backend, buckets: Buckets) -> None:
        self.backend, self.device = backend, program.device
        self.layout = Layout(program.stores, program.mixers, buckets, program.limit, program.device, backend.pads)
        periods = (store.spec.every for store in program.stores if store.spec.every)
        self.chunk = min([buckets.chunk or usual_chunk(self.device), *periods])

    def bucket(self, length: int, is_coarse: bool = False) -> int:
        """Once every ring is full, the bucket stops growing.

        Fine buckets pay only in the decode steps of a cache. A backend that compiles each has coarse ones for the rest.
        """
        buckets = self.layout.buckets
        if is_coarse and buckets.size and self.backend.compiles_store_shapes:
            length = buckets.size << ((length - 1) // buckets.size).bit_length()
        return min(buckets.round_up(length), self.layout.largest_ring)


class Runner(Sizing):
    def __init__(self, program: Program, backend: Backend, buckets: Buckets, fuse: bool = False) -> None:
        super().__init__(program, backend, buckets)
        self.execute = backend.lower(program, fuse)
        self.images = ImageGraphs(program, backend)
        self.layout.evictor = Evictor(program) if any(store.spec.keep for store in program.stores) else None
        choices = (ops.choice_of(node) for node in program.calls(ops.choose))
        self.ranks = {choice.layer: FUNCTIONS[choice.function].title for choice in choices if choice.function}
        """The users' functions, by their layers."""
        self.logits_dtype, self.vocabulary = dtype_of(program.logits), shape_of(program.logits)[-1]
        tables = [operand(user) for user in program.tokens.users if user.target is aten.embedding.default]
        self.known_ids = min((shape_of(table)[0] for table in tables), default=None)
        self.padding_id = program.padding_id
        self.traced_tokens = value_of(program.tokens)
        self.shapes: set[tuple[int, int, int]] = set()
        """The batch size, class of width and bucket of every step so far."""

    @property
    def id_count(self) -> int:
        """Every token id below this is a valid input."""
        return self.known_ids or self.vocabulary

    def new_cache(self, batch_size: int) -> Cache:
        return Cache(empty(self.layout, check_count("batch_size", batch_size, MOST_ROWS)))

    def logits(self, ids: Tensor, keep: int = 0) -> Tensor:
        """Of one row of tokens, on a cache of its own."""
        return self(ids[None], None, self.new_cache(1), keep)[0]

    @torch.no_grad()
    def __call__(
        self,
        tokens: Tensor,
        mask: Tensor | None,
        cache: Cache,
        keep: int | Tensor = 0,
        generated: bool = False,
        image_spans: ImageSpans = (),
    ) -> Tensor:
        """Append tokens [batch, columns] to the cache, and return the logits of the last `keep` columns (0: all).

        `generated` tokens may hold `padding_id`, which `generate` feeds to rows that have ended and checks afterwards.
        `image_spans` count each row's tokens from the start of the cache.
        """
        batch, columns = tokens.shape[:2]
        self.check_cache(cache, batch)
        wanted = wanted_columns(keep, columns)[None].repeat(batch, 0)
        real = real_tokens(mask, batch, columns)
        if mask is not None:
            cache._check_past(mask, columns)
        if self.padding_id is not None and not generated and not tokens.is_floating_point():
            check_absent(self.padding_id, tokens, real)
        tokens = self.as_traced(tokens, self.traced_tokens).flatten(0, 1)
        if real is None:
            counts = [columns] * batch
        else:
            counts = real.sum(1).tolist()
            tokens = tokens.index_select(0, to_device(real.flatten().nonzero()[:, 0], self.device))
            # A masked column borrows the logits of a real neighbour.
            wanted = np.take_along_axis((real.numpy().cumsum(1) - 1).clip(min=0), wanted, 1)
        self.check_ids(tokens, columns)

        cache._prepare(counts)
        if image_spans := joined(cache._state.image_spans, image_spans, cache.lengths):
            ends = np.add(cache.lengths, counts).tolist()
            if any(map(block_around, image_spans, ends)):
                raise InputError("the tokens end inside a two-way image block. Feed each image in one call.")
        logits = self._feed(tokens, counts, wanted, cache, image_spans)
        cache._commit(counts, columns, real, image_spans)
        return logits.view(*wanted.shape, self.vocabulary)

    def with_prompt(
        self, prompt: int, tokens: Tensor, mask: Tensor | None, cache: Cache, keep: int | Tensor, *rest: Any
    ) -> Tensor:
        """As a call, with an eviction after the first `prompt` columns. Drafts may follow those."""
        wanted, later = torch.from_numpy(wanted_columns(keep, tokens.shape[1])), tokens.shape[1] - prompt
        own = None if mask is None else mask[:, : mask.shape[1] - later]
        logits = self(tokens[:, :prompt], own, cache, wanted[wanted < prompt], *rest)
        cache.evict()
        if not later:
            return logits
        return torch.cat([logits, self(tokens[:, prompt:], mask, cache, wanted[wanted >= prompt] - prompt, *rest)], 1)

    def _feed(self, tokens: Tensor, counts: list[int], wanted: Numbers, cache: Cache, spans: ImageSpans) -> Tensor:
        """`wanted` [rows, kept] counts each row's real tokens. A row that has none gets logits of zero."""
        state, offsets = cache._state, np.array([0, *accumulate(counts[:-1])])
        step = partial(self._checked_step, state.pool, image_spans=spans, evicted=state.evicted)
        evictor = self.layout.evictor
        evicts = evictor and any(
            x + count >= next_eviction(evictor.periods, x) for x, count in zip(state.lengths, counts, strict=True)
        )
        if wanted.shape[1] == 1 and min(counts) > 0 and max(counts) <= self.chunk and not (state.recording or evicts):
            return step(tokens, state.lengths, counts, offsets + wanted[:, 0])
        logits = None
        for starts, now, replays in cache._steps(counts, self.chunk, spans):
            done = starts - state.lengths
            own = tokens.index_select(0, to_device(spread(offsets + done, now)[1], self.device))
            in_row = wanted - done[:, None]
            inside = (in_row >= 0) & (in_row < now[:, None])
            keep, sources = np.unique((in_row + (now.cumsum() - now)[:, None])[inside], return_inverse=True)
            kept = step(own, starts.tolist(), now.tolist(), keep, replays)
            if np.array_equal(sources, np.arange(wanted.size)):
                logits = kept
            elif len(keep):
                logits = self._zeros(wanted.size) if logits is None else logits
                places = to_device(np.stack([np.flatnonzero(inside), sources]), self.device)
                logits.index_copy_(0, places[0], kept.index_select(0, places[1]))
        return self._zeros(wanted.size) if logits is None else logits

    def _checked_step(self, *args: Any, **kwargs: Any) -> Tensor:
        failures = kwargs["failures"] = dict[int, Error]()
        logits = self.step(*args, **kwargs)
        if failures:
            raise failures[min(failures)]
        return logits

    def _zeros(self, count: int) -> Tensor:
        return torch.zeros(count, self.vocabulary, dtype=self.logits_dtype, device=self.device)

    @torch.no_grad()
    def step(
        self,
        pool: Pool,
        tokens: Tensor,
        starts: Sequence[int],
        counts: Sequence[int],
        keep: Sequence[int] | Numbers,
        replays: dict[int, Replay] | None = None,
        image_spans: ImageSpans = (),
        evicted: Sequence[int] = (),
        failures: dict[int, Error] | None = None,
    ) -> Tensor:
        """Append packed tokens [N] to a pool's rows, and return the logits of those whose indices are `keep`.

        `failures` gets the rows whose logits count for nothing. Evictions are for the caller to run.
        """
        stores, state_indices = pool.tensors, pool.state_indices
        longest = max(start + count for start, count in zip(starts, counts, strict=True))
        width = self.backend.padded_width(max(counts), self.chunk)
        pages = pool.pages
        bucket = self.bucket(longest, width > 1 or not all(own.is_regular for own in pages.values()))
        step = Step(starts, counts, width, bucket, self.device, pages, state_indices=state_indices)
        step.revision, step.replays, step.evicted = self.layout.revision, replays if state_indices else None, evicted
        self.shapes.add((len(starts), self.backend.width_class(width), step.bucket))
        ids, positions = tokens.to(self.device)[None], text_positions(image_spans, step)
        kept = to_device(keep if len(keep) else [0], self.device)  # No kernel is asked for an empty result.
        with without_autocast(self.device):
            if pieces := list(pieces_in(step, image_spans)):
                logits = self.images.run(pieces, ids, positions, kept, step, *stores)
            else:
                logits = self.execute(ids, to_device(positions, self.device), kept, step, *stores)
        step.finish()
        if self.ranks and failures is not None:
            faults = enumerate(step.derive(no_faults).tolist())
            failures |= {row: self._not_a_rank(fault - 1) for row, fault in faults if fault}
        return logits[0, : len(keep)]

    def _not_a_rank(self, layer: int) -> Error:
        return PlanError(
            f"in layer {layer}, {self.ranks[layer]} returned NaN, by which no page can be chosen. "
            "Check it, and the summary that it is given."
        )

    def as_traced(self, tokens: Tensor, traced: Tensor) -> Tensor:
        """Compiled code reads its input as the traced size and dtype. Embeddings made under autocast have another."""

        if tokens.shape[2:] != traced.shape[2:]:
            raise InputError(f"inputs_embeds has size {tokens.shape[-1]}, and the model's is {traced.shape[-1]}")
        return tokens.to(self.device, traced.dtype)

    def check_cache(self, cache: Cache, batch: int) -> None:
        if not isinstance(cache, Cache) or cache._layout is not self.layout:
            raise InputError("this cache does not come from this compiled model. Make one with its new_cache().")
        if cache.batch_size != batch:
            raise InputError(
                f"the cache has {cache.batch_size} rows and the input {batch}. Use new_cache(batch_size={batch})."
            )

    def check_ids(self, tokens: Tensor, columns: int) -> None:
        # On an accelerator the check would make every decode step wait for the one before.
        is_free = self.device.type == "cpu" or columns > 1
        if self.known_ids and is_free and len(tokens) and not tokens.is_floating_point():
            lowest, highest = map(int, tokens.aminmax()) if len(tokens) > 1 else tokens.tolist() * 2
            if lowest < 0 or highest >= self.known_ids:
                raise InputError(
                    f"token id {lowest if lowest < 0 else highest} is outside the model's {self.known_ids} ids. "
                    "Is the tokenizer the model's own?"
                )

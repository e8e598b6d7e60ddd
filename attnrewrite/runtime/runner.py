"""Feeds a padded batch through the graph, a chunk at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnrewrite.backends.base import Backend, Step
from attnrewrite.devices import to_device, without_autocast
from attnrewrite.errors import InputError
from attnrewrite.ir.nodes import aten, dtype_of, operand, shape_of, value_of
from attnrewrite.ir.program import Program
from attnrewrite.limits import MOST_ROWS, check_count
from attnrewrite.passes.buckets import Buckets
from attnrewrite.runtime.cache import Cache
from attnrewrite.runtime.layout import Layout
from attnrewrite.runtime.uncounted import check_absent

_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 2048


class Runner:
    def __init__(self, program: Program, backend: Backend, buckets: Buckets, fuse: bool = False) -> None:
        self.backend, self.device = backend, program.device
        self.execute = backend.lower(program, fuse)
        self.layout = Layout(program.stores, buckets, program.limit, program.device)
        self.chunk = buckets.chunk or (_CPU_CHUNK if self.device.type == "cpu" else _ACCELERATOR_CHUNK)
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
        return Cache(self.layout, check_count("batch_size", batch_size, MOST_ROWS))

    @torch.no_grad()
    def __call__(
        self, tokens: Tensor, mask: Tensor | None, cache: Cache, keep: int | Tensor = 0, generated: bool = False
    ) -> Tensor:
        """Append tokens [batch, columns] to the cache, and return the logits of the last `keep` columns (0: all).

        `generated` tokens may hold `padding_id`, which `generate` feeds to rows that have ended and checks afterwards.
        """
        batch, columns = tokens.shape[:2]
        self._check_cache(cache, batch)
        wanted = _wanted_columns(keep, columns).expand(batch, -1)
        real = _real_tokens(mask, batch, columns)
        if mask is not None:
            cache._check_past(mask, columns)
        if self.padding_id is not None and not generated and not tokens.is_floating_point():
            check_absent(self.padding_id, tokens, real)
        tokens = self._as_traced(tokens)
        if real is None:
            counts = [columns] * batch
        else:
            # Real tokens move to the front of their row. A masked column borrows the logits of a real neighbour.
            counts = real.sum(1).tolist()
            wanted = (real.cumsum(1) - 1).clamp(min=0).gather(1, wanted)
            order = to_device(real.argsort(dim=1, descending=True, stable=True), self.device)
            tokens = tokens.masked_fill(
                to_device(~real, self.device).view(batch, columns, *[1] * (tokens.dim() - 2)), 0
            )
            tokens = tokens[torch.arange(batch, device=self.device)[:, None], order]
        self._check_ids(tokens)

        state = cache._prepare(counts, self.chunk)
        logits = self._run(tokens, cache.lengths, counts, wanted, [x for store in state.stores for x in store])
        cache._commit(state, counts, columns, real)
        return logits

    def _run(
        self, tokens: Tensor, starts: Sequence[int], counts: Sequence[int], wanted: Tensor, stores: list[Tensor]
    ) -> Tensor:
        longest, shape = max(counts), (*wanted.shape, self.vocabulary)
        if 0 < longest <= self.chunk and wanted.numel():
            return self.step(tokens[:, :longest], starts, counts, wanted, stores).view(shape)
        logits = torch.zeros(shape, dtype=self.logits_dtype, device=self.device)
        for first in range(0, longest, self.chunk):
            stop = min(first + self.chunk, longest)
            done = [min(count, first) for count in counts]
            inside = (wanted >= first) & (wanted < stop)
            # Every row keeps equally many, the wanted ones first, so that the step has a regular shape.
            most = max(int(inside.sum(1).max()), 1)
            picks = inside.argsort(dim=1, descending=True, stable=True)[:, :most]
            local = (
                (wanted.gather(1, picks) - first).clamp(0, stop - first - 1)
                if wanted.numel()
                else wanted.new_zeros(len(counts), 1)
            )
            kept = self.step(
                tokens[:, first:stop],
                [start + count for start, count in zip(starts, done, strict=True)],
                [min(count, stop) - before for count, before in zip(counts, done, strict=True)],
                local,
                stores,
            ).view(len(counts), most, -1)
            rows, places = inside.gather(1, picks).nonzero(as_tuple=True)
            logits[rows, picks[rows, places]] = kept[rows, places]
        return logits

    def step(
        self, tokens: Tensor, starts: Sequence[int], counts: Sequence[int], wanted: Tensor, stores: list[Tensor]
    ) -> Tensor:
        batch, width = len(starts), self.backend.padded_width(tokens.shape[1], self.chunk)
        if width > tokens.shape[1]:
            tokens = torch.cat([tokens, tokens.new_zeros(batch, width - tokens.shape[1], *tokens.shape[2:])], 1)
        ends = [start + count for start, count in zip(starts, counts, strict=True)]
        # Padding repeats its row's last position, which is sure to be inside any table.
        positions = [
            min(start + column, max(end - 1, 0))
            for start, end in zip(starts, ends, strict=True)
            for column in range(width)
        ]
        keep = (wanted + torch.arange(0, batch * width, width)[:, None]).flatten()
        step = Step(starts, counts, width, self.bucket(max(ends)), self.device)
        self.shapes.add((batch, self.backend.width_class(width), step.bucket))
        packed = tokens.reshape(1, batch * width, *tokens.shape[2:])
        with without_autocast(self.device):
            return self.execute(packed, to_device(positions, self.device), to_device(keep, self.device), step, *stores)

    def bucket(self, length: int) -> int:
        """Once every ring is full, the bucket stops growing."""
        return min(self.layout.buckets.round_up(length), self.layout.largest_ring)

    def _as_traced(self, tokens: Tensor) -> Tensor:
        """Compiled code reads its input as the traced size and dtype. Embeddings made under autocast have another."""
        traced = self.traced_tokens
        if tokens.shape[2:] != traced.shape[2:]:
            raise InputError(f"inputs_embeds has size {tokens.shape[-1]}, and the model's is {traced.shape[-1]}")
        return tokens.to(self.device, traced.dtype)

    def _check_cache(self, cache: Cache, batch: int) -> None:
        if not isinstance(cache, Cache) or cache._layout is not self.layout:
            raise InputError("this cache does not come from this compiled model. Make one with its new_cache().")
        if cache.batch_size != batch:
            raise InputError(
                f"the cache has {cache.batch_size} rows and the input {batch}. Use new_cache(batch_size={batch})."
            )

    def _check_ids(self, tokens: Tensor) -> None:
        # On an accelerator the check would make every decode step wait for the one before.
        if self.known_ids and (self.device.type == "cpu" or tokens.shape[1] > 1) and not tokens.is_floating_point():
            lowest, highest = map(int, tokens.aminmax())
            if lowest < 0 or highest >= self.known_ids:
                raise InputError(
                    f"token id {lowest if lowest < 0 else highest} is outside the model's {self.known_ids} ids. "
                    "Is the tokenizer the model's own?"
                )


def _wanted_columns(keep: int | Tensor, columns: int) -> Tensor:
    if isinstance(keep, Tensor) and keep.dim() == 1 and not keep.is_floating_point():
        try:
            return torch.arange(columns)[keep.cpu()]
        except IndexError:
            raise InputError(f"logits_to_keep names a column outside the input's {columns}") from None
    if not isinstance(keep, int) or keep < 0:
        raise InputError(f"logits_to_keep is {keep!r}; give a count of last columns (0 for all) or a tensor of columns")
    return torch.arange(max(columns - keep, 0) if keep else 0, columns)


def _real_tokens(mask: Tensor | None, batch: int, columns: int) -> Tensor | None:
    """The mask's last columns on the host, or None if they hide nothing."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor) or mask.dim() != 2 or len(mask) != batch or mask.shape[1] < columns:
        found = list(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise InputError(f"attention_mask is {found}; it must be [{batch}, {columns} or more], with 1 for real tokens")
    own = mask[:, -columns:].cpu()
    real = own == 1
    if real.all():
        return None
    if not (real | (own == 0)).all():
        raise InputError("attention_mask must hold only 1 for real tokens and 0 for padding")
    return real

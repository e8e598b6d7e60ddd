"""The tensors behind the pages, and running a step on them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnrewrite.backends.pages import PAGE, Pages, gather, scatter, spread
from attnrewrite.cache.geometry import STATES, Ring
from attnrewrite.cache.image_spans import ImageSpans
from attnrewrite.runtime.runner import Runner
from attnrewrite.support.devices import to_device


class Work(NamedTuple):
    """One step, in plain numbers that are the same for every rank."""

    copies: Sequence[Sequence[Sequence[int]]]
    """For each ring, pairs of a page and the page that it is copied to before the step."""
    tokens: Sequence[int]
    starts: Sequence[int]
    counts: Sequence[int]
    keep: Sequence[int]
    tables: Sequence[Sequence[Sequence[int]]]
    """For each ring, the pages of each row."""
    image_spans: ImageSpans = ()
    """These hold tensors, so an engine that has other ranks takes no images."""


class Pool:
    def __init__(self, runner: Runner, counts: Mapping[Ring, int]) -> None:
        """`counts` has the pages of each ring, in the order of a `Work`. Some rings may be other ranks' alone."""
        self.counts, self._runner, self._rings, layout = counts, runner, list(counts), runner.layout
        self._places = {store.spec: self._rings.index(Ring.of(store.spec, layout)) for store in layout.stores}
        self._stores: list[Tensor] = []
        self.tensors: list[list[Tensor]] = [[] for _ in counts]
        """Those of each ring."""
        for store in layout.stores:
            place = self._places[store.spec]
            for _, size, dtype in store.parts:
                # Left unwritten, so that a CPU's memory costs nothing until it is used.
                with torch.inference_mode(False):
                    shape = (1, store.heads, counts[self._rings[place]] * PAGE, size)
                    self._stores.append(torch.empty(shape, dtype=dtype, device=layout.device))
                self.tensors[place].append(self._stores[-1])
        for mixer in layout.mixers:
            with torch.inference_mode(False):
                self._stores.append(torch.empty(counts[STATES], *mixer.shape, dtype=mixer.dtype, device=layout.device))
            self.tensors[self._rings.index(STATES)].append(self._stores[-1])

    @torch.no_grad()
    def run(self, work: Work) -> Tensor:
        device = self._runner.device
        for ring, tensors, copies in zip(self._rings, self.tensors, work.copies, strict=True):
            if copies and ring == STATES:
                sources, targets = to_device(copies, device).T // PAGE
                for tensor in tensors:
                    tensor.index_copy_(0, targets, tensor.index_select(0, sources))
            elif copies:
                ends = (spread(pages, [PAGE] * len(pages))[1] for pages in zip(*copies, strict=True))
                sources, targets = (to_device(slots, device) for slots in ends)
                # All are read before any is written: one copy's source may already be another's target.
                for tensor in tensors:
                    scatter(tensor, targets, gather(tensor, sources))
        pages = {spec: Pages(self._rings[place].capacity, work.tables[place]) for spec, place in self._places.items()}
        tokens = to_device(work.tokens, device)
        state_indices = (
            [page // PAGE for (page,) in work.tables[self._rings.index(STATES)]] if STATES in self.counts else None
        )
        return self._runner.step(
            tokens,
            work.starts,
            work.counts,
            work.keep,
            self._stores,
            pages,
            state_indices=state_indices,
            image_spans=work.image_spans,
        )

    def are_finite(self, pages: Sequence[Sequence[int]]) -> bool:
        """`pages` has some for each ring."""
        sums = []
        for ring, tensors, own in zip(self._rings, self.tensors, pages, strict=True):
            if own and ring != STATES:
                slots = to_device(spread(own, [PAGE] * len(own))[1], self._runner.device)
                sums += [gather(x, slots).float().sum() for x in tensors if x.is_floating_point()]
        return not sums or bool(torch.stack(sums).isfinite().all())

    def claim(self) -> None:
        """Write to every page, so that the process has from now on all the memory that it will ever need for them."""
        for tensor in self._stores:
            tensor.zero_()

    def free(self) -> None:
        self._stores, self.tensors = [], []

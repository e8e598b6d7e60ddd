"""Images as the runtime knows them: runs of tokens whose hidden states are given, and not looked up."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256

import torch
from torch import Tensor

from attnrewrite.analysis.seams import Seam
from attnrewrite.backends.base import Step
from attnrewrite.backends.pages import Numbers, spread


@dataclass(frozen=True, eq=False)
class ImageContent:
    """What the layers get for the tokens of one image span."""

    seams: tuple[Seam, ...]
    states: Tensor
    """[tokens, numbers] on the host: what each seam gets, side by side."""
    axes: tuple[int, ...]
    """Under M-RoPE, the axis that turns each channel. Otherwise empty."""
    shifts: Numbers
    """[tokens, axes]: how far each position is from the one that text would have there."""
    causal_layers: tuple[str, ...] = ()
    """The paths of the layers in which a two-way block stays causal."""

    @cached_property
    def digest(self) -> bytes:
        digest = sha256(repr((self.seams, self.axes, self.causal_layers)).encode() + self.shifts.tobytes())
        digest.update(self.states.contiguous().view(torch.uint8).numpy().data)
        return digest.digest()


@dataclass(frozen=True)
class ImageSpan:
    """The tokens of a row, from `first` to `stop`, that stand for an image or for a part of one."""

    first: int
    stop: int
    offset: int = 0
    """What it adds to the position of every later token."""
    is_two_way: bool = False
    """Its tokens also see the later ones among them."""
    content: ImageContent | None = None
    """None once it is in a cache."""

    @property
    def key(self) -> bytes:
        """Equal for image spans that give their tokens, and all later ones, the same keys and values."""
        assert self.content is not None
        return self.content.digest + repr((self.first, self.stop, self.offset, self.is_two_way)).encode()

    def moved(self, by: int) -> "ImageSpan":
        return replace(self, first=self.first + by, stop=self.stop + by)


ImageSpans = Sequence[Sequence[ImageSpan]]
"""Those of each row, in order. Empty where no row has any."""


def block_around(image_spans: Sequence[ImageSpan], length: int) -> ImageSpan | None:
    """The two-way block that would be cut if a chunk ended at this length."""
    return next((span for span in image_spans if span.is_two_way and span.first < length < span.stop), None)


def chunk_end(image_spans: Sequence[ImageSpan], start: int, stop: int) -> int:
    """`stop`, or else an edge of the block that it would cut. A block that is longer than a chunk still runs whole."""
    block = block_around(image_spans, stop)
    return stop if block is None else block.first if block.first > start else block.stop


def joined(held: ImageSpans, given: ImageSpans, lengths: Sequence[int]) -> ImageSpans:
    """What a cache of these lengths holds, and those of `given` that it has still to be fed."""
    if not given:
        return held
    rows = zip(held or [()] * len(lengths), given, lengths, strict=True)
    return [[*old, *(span for span in new if span.stop > length)] for old, new, length in rows]


def remembered(image_spans: ImageSpans, lengths: Sequence[int]) -> tuple[tuple[ImageSpan, ...], ...]:
    """What a cache of these lengths must know of them, to place later tokens and to refuse a crop."""
    rows = tuple(
        tuple(replace(x, content=None) for x in row if x.stop <= length and (x.offset or x.is_two_way))
        for row, length in zip(image_spans, lengths, strict=False)
    )
    return rows if any(rows) else ()


def text_positions(image_spans: ImageSpans, step: Step) -> Numbers:
    """The position that text would have at each of the step's packed tokens."""
    positions = spread(step.starts, step.counts)[1]
    for row, own in enumerate(image_spans):
        start, begin = step.starts[row], step.offsets[row]
        for span in own:
            positions[begin + max(span.stop - start, 0) : begin + step.counts[row]] += span.offset
    return positions

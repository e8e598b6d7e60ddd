"""What goes into a batcher and what comes out of it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.errors import Error


@dataclass(eq=False)
class Job:
    """One sequence of tokens to compute."""

    tokens: list[int]
    """The prompt. The caller appends each token of the answer."""
    most_tokens: int
    """The prompt and the longest answer together."""
    salt: str = ""
    """Jobs with different salts share no prefix."""
    scores_prompt: bool = False
    """Whether the logits after every token of the prompt are wanted."""
    image_spans: Sequence[ImageSpan] = ()
    """The images of the prompt."""
    request: Hashable = None
    """Jobs with the same one divide one request's part of each step. None is a request of its own."""
    drafts: list[int] = field(default_factory=list)
    """Tokens that may follow `tokens`. A step that decodes the job runs some first ones, or none, and scores them too.

    The caller then appends those that it accepts and one token of its own, and sets new drafts.
    """
    cached: int = field(default=0, init=False)
    """The prompt tokens that were reused when the job was first admitted."""


class Scored(NamedTuple):
    job: Job
    first: int
    logits: Tensor
    """[n, vocabulary]: those that follow the job's tokens `first` to `first + n - 1`, with the drafts that ran."""


class Unread(NamedTuple):
    """The next token of some jobs, which a card is still choosing. The next step can be queued behind that."""

    places: Mapping[Job, int]
    tokens: Tensor
    read: Callable[[], None]
    """Waits for them. It then appends each to its job, or removes the job."""


class Stats(NamedTuple):
    running: int
    waiting: int
    bytes_used: int
    """What running jobs hold."""
    bytes_cached: int
    """What only prefixes hold. It is given up when a job needs it."""
    bytes_total: int
    preemptions: int
    """How often a running job has had to give up its memory, in all."""
    clipped: int = 0
    """How many values have passed the range of their static FP8 scales, in all."""


class StepFailed(Error):
    """A step raised an error. Its jobs have been removed, and all others go on."""

    def __init__(self, jobs: Sequence[Job], cause: BaseException) -> None:
        super().__init__(f"a step failed with {type(cause).__name__}: {cause}")
        self.jobs, self.cause = list(jobs), cause

"""What the features (verify, export, bench, chat) may know of a compiled model. Users see none of it."""

from collections.abc import Callable
from dataclasses import dataclass

from attnrewrite.cache.image_spans import ImageSpan
from attnrewrite.cache.layout import Layout
from attnrewrite.hf.images import ImagePrompt
from attnrewrite.ir.program import Program
from attnrewrite.plan.planner import Planned
from attnrewrite.runtime.runner import Runner


@dataclass(frozen=True)
class Parts:
    """The working parts of a compiled model, without its transformers interface. `model.parts_of` gives it."""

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

"""What a step of one token a row reads from the host, as tensors. With others in their place, it is another step."""

from dataclasses import replace

from torch import Tensor

from attnrewrite.backends.base import Step


def numbers_of(step: Step) -> list[Tensor]:
    """No row of one token waits, so there is no chunk."""
    return [step.extents, *(tensor for table in step.tables.values() for tensor in (table.on_device, table.slots))]


def with_numbers(step: Step, numbers: list[Tensor]) -> Step:
    """A copy of the step whose `numbers_of` are these."""
    step = replace(step, memo={})
    step.extents = numbers[0]
    for table, on_device, slots in zip(step.tables.values(), numbers[1::2], numbers[2::2], strict=True):
        table.on_device = on_device
        table.slots = slots
    return step

"""Under `[parallel]`, the first rank schedules, and the others run what it sends them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum, auto
from typing import NamedTuple

from attnrewrite.cache.allocator import Ring
from attnrewrite.engine.executor import Work
from attnrewrite.support import ranks


class Order(StrEnum):
    """What all ranks do together, other than a step."""

    WARM_UP = auto()
    AFTER_CALL = auto()
    CLOSE = auto()


class Truncate(NamedTuple):
    lengths: Sequence[int]
    """What stays of each drafting row of the last step."""


class Ranks:
    """The processes that share a model. With only one, nothing is sent."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._channel = ranks.Channel() if count > 1 else None
        self.in_unison = True
        """False after a failure that has left the others somewhere inside a step. Nothing can call them back."""

    def agree(self, costs: dict[Ring, int], *limits: int) -> tuple[list[dict[Ring, int]], list[int]]:
        """Every rank's costs, and the least of each limit."""
        if self._channel is None:
            return [costs], list(limits)
        own = json.dumps([list(costs.items()), limits])
        all_costs, all_limits = zip(
            *(json.loads(self._channel.share(own, rank)) for rank in range(self._count)), strict=True
        )
        least = [min(values) for values in zip(*all_limits, strict=True)]
        return [{Ring(*ring): size for ring, size in items} for items in all_costs], least

    def send(self, order: Work | Truncate | Order) -> None:
        if self._channel is not None:
            self._channel.share(json.dumps(order))

    @contextmanager
    def together(self, order: Work | Truncate | Order) -> Iterator[None]:
        """On the first rank: have the others do what the body does."""
        self.in_unison = self._channel is None
        self.send(order)
        yield
        self.in_unison = True

    def receive(self) -> Work | Truncate | Order:
        """The first rank's next order. If that rank dies, this raises."""
        assert self._channel is not None
        order = json.loads(self._channel.share())
        if isinstance(order, str):
            return Order(order)
        return Truncate(*order) if len(order) == 1 else Work(*order)

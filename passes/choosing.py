"""What `Select` and `Evict` share: the checks of their arguments, and the layers to which they can apply."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from attnrewrite.errors import PlanError
from attnrewrite.ir import ops
from attnrewrite.ir.program import Program
from attnrewrite.ir.specs import FULL, AttentionSpec
from attnrewrite.passes.base import Pass, Phase, Planning
from attnrewrite.plan import keys
from attnrewrite.support.limits import MOST_TOKENS, check_count


def layer_numbers(key: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple | range | set) or not value:
        raise PlanError(f"{key} is {value!r}. Give a list of layers, counted from 0.")
    return tuple(sorted({check_count(f"an entry of {key}", x, MOST_TOKENS, 0, PlanError) for x in value}))


def named(function: Any) -> str:
    name = str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))
    return name if name.isidentifier() or name == "<lambda>" else "a function"


class Choosing(Pass, phase=Phase.CHOICE):
    first: int
    last: int
    layers: Sequence[int] | None
    _policy: str
    """The name of a plan's policy, which stands for its functions in messages and in saved caches."""

    rounds = True  # A near tie may tip either way.

    def _key(self, name: str) -> str:
        return f"{self.name}.{name}" if self._policy else f"the {name} of {type(self).__name__}"

    def _check_callable(self, name: str, function: Any) -> None:
        if not callable(function):
            raise PlanError(f"{self._key(name)} is {function!r}. Give a function, or name a policy in [{self.name}].")

    def _check_counts(self, **least: int) -> None:
        for name, lowest in least.items():
            object.__setattr__(self, name, keys.tokens(self._key(name), getattr(self, name), lowest))
        if self.layers is not None:
            object.__setattr__(self, "layers", layer_numbers(self._key("layers"), self.layers))

    def _check_pinned(self, keep: int) -> None:
        if self.first + self.last > keep:
            raise PlanError(
                f"{self._key('keep')} is {keep}, which is less than the {self.first} first and {self.last} last tokens "
                "that always stay. Raise it, or lower first or last."
            )

    def _checked_layers(self, planning: Planning) -> tuple[int, ...]:
        count = len(planning.layers)
        if not count:
            raise PlanError(f"the pass {self.name} changes attention, and this model has no attention. Remove it.")
        layers = tuple(self.layers or range(count))
        if layers[-1] >= count:
            raise PlanError(f"{self._key('layers')} has layer {layers[-1]}, and the model's are 0 to {count - 1}")
        if windowed := [index for index in layers if planning.layers[index].spec.reach < FULL]:
            planning.notes.append(
                f"{self.name.title()} also applies to {len(windowed)} layers that have a window of their own, such as "
                f"layer {windowed[0]}, and their cache no longer follows that window. Its `layers` can leave them out."
            )
        return layers

    def _applies(self, spec: AttentionSpec) -> bool:
        return self.layers is None or spec.layer in self.layers

    def _attentions(self, program: Program) -> Iterator[Node]:
        for node in program.attentions():
            if self._applies(spec := ops.spec_of(node)):
                if spec.chooses:
                    raise PlanError(
                        f"layer {spec.layer} already chooses its keys, by the model's own indexer or by another pass, "
                        f"and a layer can choose in one way only. Leave it out of {self._key('layers')}."
                    )
                if spec.distances:
                    raise PlanError(
                        f"in layer {spec.layer} each query computes a bias for each distance, which attention over "
                        f"chosen keys does not take. Leave it out of {self._key('layers')}."
                    )
                yield node

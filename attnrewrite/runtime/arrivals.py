"""Changes each weight of a model as it is loaded, so that the whole model is never held as it was saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules import module as registry

from attnrewrite.hf.internals import one_weight_at_a_time


@contextmanager
def on_arrival(change: Callable[[str, nn.Parameter], Tensor | None]) -> Iterator[None]:
    """`change` gets a weight with its path, and gives what to keep in its place, or None to keep it."""
    places: dict[int, tuple[nn.Module, str]] = {}

    def path_of(module: nn.Module, name: str) -> str:
        return path_of(parent[0], f"{parent[1]}.{name}") if (parent := places.get(id(module))) else name

    def remember(parent: nn.Module, name: str, child: nn.Module) -> None:
        places[id(child)] = parent, name

    def arrive(module: nn.Module, name: str, weight: nn.Parameter) -> Any:
        if weight.is_meta or (kept := change(path_of(module, name), weight)) is None:
            return None
        vars(kept).update(vars(weight))  # transformers marks the weights that it has loaded.
        return kept

    with (
        one_weight_at_a_time(),
        registry.register_module_module_registration_hook(remember),
        registry.register_module_parameter_registration_hook(arrive),
    ):
        yield

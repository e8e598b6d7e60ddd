"""A copy of the model whose decoder layers only record what they are given. The tower and the merge really run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from attnrewrite.capture.reachable import path_name
from attnrewrite.capture.shallow_copy import device_of, quantised_modules, shallow_copy
from attnrewrite.capture.snapshot import Snapshot
from attnrewrite.capture.untouched import restored
from attnrewrite.errors import UnsupportedModel
from attnrewrite.hf.internals import choose_plain_masks
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.torch_private import TRACING, tree_leaves


def refuse(reason: str) -> NoReturn:
    raise UnsupportedModel(f"images are not carried: {reason}. docs/images.md lists what a model may do with them.")


class LayerCall(NamedTuple):
    layer: str
    hidden: Tensor | None
    """None if it is just what the layer before returned."""
    arguments: dict[str, Any]


class Tables(NamedTuple):
    """A call of a module that makes tables from positions [axes, batch, tokens]."""

    module: str
    positions: Tensor
    results: list[Any]


@dataclass
class Record:
    calls: list[LayerCall] = field(default_factory=list)
    probe: Tensor | None = None
    """What every layer returns."""
    tables: list[Tables] = field(default_factory=list)
    decoder_inputs: tuple[Any, Any] = ((), {})
    ending: list[Tensor] = field(default_factory=list)
    """What the output head is given, and the last token's logits."""


class VisionStage:
    """One thread at a time may use it."""

    def __init__(self, model: nn.Module, attentions: Sequence[str]) -> None:
        """`attentions` has the paths of the modules that attend."""
        self._device, self._record = device_of(model), Record()
        head = getattr(model, "get_output_embeddings", lambda: None)()
        quantised = [module for path in quantised_modules(model) if (module := model.get_submodule(path)) is not head]
        with TRACING:
            self._clone = clone = shallow_copy(model, quantised)
        path = _stack_around(clone, attentions)
        owner = path.rpartition(".")[0]
        self._layers, self._decoder = clone.get_submodule(path), clone.get_submodule(owner)
        choose_plain_masks(self._decoder)
        for name, layer in self._layers.named_children():
            vars(layer)["replaced_forward"] = vars(layer).get("forward")  # So that what it reads is still watched.
            layer.forward = partial(self._layer, f"{path}.{name}")
        for name, module in self._decoder.named_modules(prefix=owner):
            if name.rpartition(".")[0] == owner and not any(True for _ in module.parameters()):
                module.register_forward_hook(partial(self._note_tables, name), with_kwargs=True)
        self._decoder.register_forward_pre_hook(self._note_decoder, with_kwargs=True)
        if head is not None:
            clone.get_output_embeddings().register_forward_pre_hook(self._note_head)  # type: ignore[operator]
        if unseen := self._take_snapshot().unseen:
            refuse(f"they may change {path_name(unseen[0])} inside the layers")
        with restored(model):  # A wrapped forward may lead back to the original.
            self._settle_results(path)

    def run(self, inputs: Mapping[str, Any]) -> Record:
        with self._recording(record := Record()):
            record.ending.append(self._clone(**inputs, use_cache=False).logits)
        return record

    def run_on_zeros(self, earlier: Record) -> Record:
        """The decoder alone once more, with layers that return zeros, so that it shows what it adds between them."""
        assert earlier.probe is not None
        args, kwargs = earlier.decoder_inputs
        with self._recording(record := Record(probe=torch.zeros_like(earlier.probe))):
            self._decoder(*args, **kwargs)
        return record

    @contextmanager
    def _recording(self, record: Record) -> Iterator[None]:
        self._record = record
        with torch.no_grad(), without_autocast(self._device), restored(self._clone, follows_code=False):
            self._before = self._take_snapshot()
            yield
        self._record = Record()

    def _take_snapshot(self) -> Snapshot:
        return Snapshot(self._layers, set(map(id, self._layers.parameters())))

    def _check_the_layers(self) -> None:
        """The graph has what they read when the model was traced on text."""
        if not self._before.is_current(thorough=False):
            for path, _, _ in self._before.differences(self._take_snapshot()):
                self._before.restore()
                refuse(f"they change {path_name(path[-2:])} inside the layers")

    def _settle_results(self, path: str) -> None:
        """A layer returns its hidden states, either bare or as the first of a tuple."""
        ids = torch.ones(1, 2, dtype=torch.long, device=self._device)
        for is_tuple in (False, True):
            self._returns_tuples = is_tuple
            with suppress(Exception):  # Given the wrong one, the model's code can raise anything.
                record = self.run({"input_ids": ids})
                given = [call.hidden for call in record.calls if call.hidden is not None] + record.ending
                if record.calls and all(x.dim() == 3 for x in given):
                    return
        refuse(f"a copy of the model does not run without its layers ({path})")

    def _layer(self, path: str, *args: Any, **kwargs: Any) -> Any:
        self._check_the_layers()
        record, (hidden, *others) = self._record, args or [kwargs.pop("hidden_states")]
        if record.probe is None:
            seeded = torch.Generator().manual_seed(0)
            record.probe = torch.randn(hidden.shape, generator=seeded, device="cpu").to(hidden)
        is_passed_on = bool(record.calls) and torch.equal(hidden, record.probe)
        arguments = {f"argument {place}": value for place, value in enumerate(others, 2)} | kwargs
        record.calls.append(LayerCall(path, None if is_passed_on else hidden, arguments))
        result = record.probe.clone()
        return (result,) if self._returns_tuples else result

    def _note_tables(self, path: str, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        whole = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor) and x.dtype == torch.int64]
        if len(whole) == 1 and whole[0].dim() == 3:
            self._record.tables.append(Tables(path, whole[0], tree_leaves(result)))

    def _note_decoder(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._record.decoder_inputs = args, dict(kwargs)

    def _note_head(self, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        """All logits would cost more than the rest of the vision pass."""
        self._record.ending.append(args[0])
        return args[0][:, -1:]


def _stack_around(model: nn.Module, attentions: Sequence[str]) -> str:
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and all(name.startswith(f"{path}.") for name in attentions):
            return str(path)
    refuse("the model's attention is not in one list of layers")

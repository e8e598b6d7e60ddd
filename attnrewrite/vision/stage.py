"""A copy of the model whose decoder layers only record what they are given. The tower and the merge really run."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from attnrewrite.capture.reachable import Reachable, path_name
from attnrewrite.capture.shallow_copy import device_of, quantised_modules, shallow_copy
from attnrewrite.capture.snapshot import Snapshot
from attnrewrite.capture.untouched import restored
from attnrewrite.errors import UnsupportedModel
from attnrewrite.hf.internals import choose_plain_masks, chosen_functions
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.libraries import words_in
from attnrewrite.support.torch_private import TRACING, tree_leaves

_TRIAL_TOKENS = 13
"""A size that no other axis of the hidden states is likely to have."""


def refuse(reason: str) -> NoReturn:
    raise UnsupportedModel(f"images are not carried: {reason}. docs/models.md lists what a model may do with them.")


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
    batch_axis: int = 0
    """That of the hidden states, which the tokens' follows. A model may keep several streams in front of it."""
    calls: list[LayerCall] = field(default_factory=list)
    probe: Tensor | None = None
    """What every layer returns."""
    tables: list[Tables] = field(default_factory=list)
    weightless_results: list[Any] = field(default_factory=list)
    """What the decoder's modules without weights have returned, such as RoPE's tables for any positions."""
    decoder_inputs: tuple[Any, Any] = ((), {})
    ending: list[Tensor] = field(default_factory=list)
    """What the output head is given, and the last token's logits."""


class VisionStage:
    """One thread at a time may use it."""

    def __init__(self, model: nn.Module, attentions: Sequence[str]) -> None:
        """`attentions` has the paths of the modules that attend."""
        self._device, self._record, self._batch_axis = device_of(model), Record(), 0
        head = getattr(model, "get_output_embeddings", lambda: None)()
        quantised = [module for path in quantised_modules(model) if (module := model.get_submodule(path)) is not head]
        with TRACING:
            self._clone = clone = shallow_copy(model, quantised)
        path = _stack_around(clone, attentions)
        owner = path.rpartition(".")[0]
        self._layers, self._decoder = clone.get_submodule(path), clone.get_submodule(owner)
        self._words = _words_of(self._layers)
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
        with self._recording(record := Record(self._batch_axis)):
            record.ending.append(self._clone(**inputs, use_cache=False).logits)
        return record

    def run_on_zeros(self, earlier: Record) -> Record:
        """The decoder alone once more, with layers that return zeros, so that it shows what it adds between them."""
        assert earlier.probe is not None
        args, kwargs = earlier.decoder_inputs
        with self._recording(record := Record(self._batch_axis, probe=torch.zeros_like(earlier.probe))):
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
        ids = torch.ones(1, _TRIAL_TOKENS, dtype=torch.long, device=self._device)
        for extra_results in (None, 0, 1):
            self._extra_results = extra_results
            with suppress(Exception):  # Given the wrong one, the model's code can raise anything.
                record = self.run({"input_ids": ids})
                (shape,) = {call.hidden.shape for call in record.calls if call.hidden is not None}
                (self._batch_axis,) = (at for at in range(len(shape)) if shape[at : at + 2] == ids.shape)
                if all(x.dim() == 3 for x in record.ending):
                    return
        refuse(f"a copy of the model does not run without its layers ({path})")

    def _layer(self, path: str, *args: Any, **kwargs: Any) -> Any:
        self._check_the_layers()
        record, (hidden, *others) = self._record, args or [kwargs.pop("hidden_states")]
        if record.probe is None:
            seeded = torch.Generator().manual_seed(0)
            record.probe = torch.randn(hidden.shape, generator=seeded, device="cpu").to(hidden)
        is_passed_on = bool(record.calls) and torch.equal(hidden, record.probe)
        arguments = {f"argument {place}": value for place, value in enumerate(others, 2)}
        # A model passes on to its layers whatever it does not know, such as the sizes of the images.
        arguments |= {name: value for name, value in kwargs.items() if self._words is None or name in self._words}
        record.calls.append(LayerCall(path, None if is_passed_on else hidden, arguments))
        result = record.probe.clone()
        return result if self._extra_results is None else (result, *[None] * self._extra_results)

    def _note_tables(self, path: str, _: nn.Module, args: Any, kwargs: Any, result: Any) -> None:
        self._record.weightless_results += tree_leaves(result)
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        whole = [x for x in tensors if torch.equal(x, x.long())]  # Some models keep their positions in floats.
        if len(whole) == 1 and whole[0].dim() == 3:
            self._record.tables.append(Tables(path, whole[0], tree_leaves(result)))

    def _note_decoder(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._record.decoder_inputs = args, dict(kwargs)

    def _note_head(self, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        """All logits would cost more than the rest of the vision pass."""
        self._record.ending.append(args[0])
        return args[0][:, -1:]


def _words_of(layers: nn.Module) -> set[str] | None:
    """Every name by which the layers may read a keyword argument. None if they run code that is not a library's."""
    if Reachable(layers).has_own_code:
        return None
    kinds = {kind for module in layers.modules() for kind in type(module).__mro__ if kind not in nn.Module.__mro__}
    chosen = [x for module in layers.modules() for _, x in chosen_functions(getattr(module, "config", None))]
    return words_in([*chosen, *(value for kind in kinds for value in vars(kind).values())])


def _stack_around(model: nn.Module, attentions: Sequence[str]) -> str:
    for path, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and all(name.startswith(f"{path}.") for name in attentions):
            return str(path)
    refuse("the model's attention is not in one list of layers")

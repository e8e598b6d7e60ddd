"""Notices when the original model changes after `compile`.

The graph reads the model's own weights, so it follows whatever is written into them. All else was copied, folded or
decided when the model was traced. If any of that differs, the model is traced again: a model may have updated a table
of its own, and only the graph can tell that from a change that matters. So it is for each prompt, if its code reads
anything that cannot be watched.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from attnrewrite.analysis.recognize import recognize
from attnrewrite.capture.opaque import OpaqueCall
from attnrewrite.capture.reachable import Path, path_name
from attnrewrite.capture.shallow_copy import plain_logits
from attnrewrite.capture.snapshot import MISSING, Held, Snapshot
from attnrewrite.capture.untouched import trial_copy
from attnrewrite.errors import InputError, UnsupportedModel
from attnrewrite.ir.comparison import Comparison
from attnrewrite.passes.pipeline import FIRST_STAGE
from attnrewrite.plan.planner import Planned
from attnrewrite.support import disk_cache
from attnrewrite.support.devices import without_autocast
from attnrewrite.support.identity import TensorSamples, quick_digest
from attnrewrite.support.torch_private import HOOK_TABLES, TRACING

_MOST_NAMED, _PATH_SHOWN = 3, 6
_UNDO, _AGAIN = "Undo that, or compile the model again.", "Compile the model again."

_EVERY_POSITION_UP_TO = 2**15
_FURTHER_POSITIONS = 256


class ModelChanged(InputError):
    """The model no longer computes what was compiled from it."""


class Watch:
    def __init__(self, planned: Planned) -> None:
        self.planned = planned
        self.traces = 0
        """How often the model has been traced again and found unchanged."""
        self.revision = 0
        """How often its weights have been seen to change."""
        running = planned.program.attributes.values()
        modules = [inner for value in running if isinstance(value, nn.Module) for inner in value.modules()]
        weights = [*running, *(weight for module in modules for weight in module.parameters(recurse=False))]
        traced = planned.stages[FIRST_STAGE]
        consulted = set(map(id, planned.program.consulted))
        weights = [weight for weight in weights if isinstance(weight, nn.Parameter) and id(weight) not in consulted]
        self._followed = {id(value) for value in (*modules, *weights)}
        self._stale = _addresses([*traced.attributes.values(), *planned.program.consulted]) - _addresses(weights)
        """Memory that the traced graph shares with the model, while the running one has copies or facts of it."""
        self._packed = {name: traced.attributes[name] for name in planned.program.packed if name in traced.attributes}
        """The weights of which the graph has packed copies."""
        self._followed |= set(map(id, self._packed.values()))
        watched = ((step.name, tensor) for step in planned.passes for tensor in step.watched_tensors)
        self.copied = [(name, tensor) for name, tensor in watched if id(tensor) not in self._followed]
        """The passes' tensors whose values are in the graph, each with its pass's name."""
        self._of_passes = [(name, Held.of(tensor, with_values=True)) for name, tensor in self.copied]
        learnt = [*planned.pass_parameters, *(x for step in planned.passes for x in step.table_parameters)]
        self._learnt = [Held.of(x, with_values=True) for x in {id(x): x for x in learnt}.values()]

        self._is_needed = not disk_cache.knows_all_code
        """Otherwise nobody else holds the model."""
        if self._is_needed:
            self._snapshot = self._take_snapshot()
            self._packed_samples = TensorSamples(self._packed)
            self._note_weights()
            planned.notes += [
                f"The model's own code reads {path_name(path[-_PATH_SHOWN:])}, which cannot be watched for changes. "
                "So the model is traced again for each prompt."
                for path in self._snapshot.unseen[:1]
            ]

    def check(self, thorough: bool = True) -> None:
        """Raise unless the compiled model still computes what the original does."""
        if not self._is_needed:
            return
        for name, held in self._of_passes:
            if held.has_changed(thorough):
                raise ModelChanged(
                    f"a tensor of shape {list(held.form[2])} that the pass {name} reads has changed since the model "
                    f"was compiled, and the graph holds its old values. {_UNDO}"
                )
        if any(held.has_changed(thorough) for held in self._learnt):
            self._follow_the_passes()
        if not self._snapshot.is_current(thorough) or (thorough and self._snapshot.unseen):
            with TRACING, torch.no_grad():
                self._catch_up()
        if thorough and self._samples.first_changed():
            self._note_new_weights()
        if thorough and (written := self._packed_samples.first_changed()):
            raise _changed(f"{written} has other values than its packed copy", _AGAIN)

    def check_every_weight(self) -> None:
        """`check` reads only a sample of each."""
        self.check()
        if self._is_needed and quick_digest(self.planned.model.parameters()) != self._digest:
            self._note_new_weights()

    @torch.no_grad()
    def _follow_the_passes(self) -> None:
        with without_autocast(self.planned.program.device):
            for step in self.planned.passes:
                for table, values in step.learnt_tables().items():
                    table.update(values)
        self._learnt = [Held.of(held.tensor, with_values=True) for held in self._learnt]
        self.revision += 1

    def _take_snapshot(self) -> Snapshot:
        unread = set(map(id, self._packed.values())) - set(map(id, self.planned.program.attributes.values()))
        return Snapshot(self.planned.model, self._followed, unread=unread)

    def _note_weights(self) -> None:
        """torch's count of writes is not enough: `.data`, fused optimizers and inference mode all bypass it."""
        weights = dict(self.planned.model.named_parameters())
        packed = set(map(id, self._packed.values()))
        self._samples = TensorSamples({name: weight for name, weight in weights.items() if id(weight) not in packed})
        self._digest = quick_digest(weights.values())

    def _note_new_weights(self) -> None:
        self.revision += 1
        self._note_weights()

    def _catch_up(self) -> None:
        now = self._take_snapshot()
        differences = list(self._snapshot.differences(now))
        doubtful = [path for path, old, new in differences if not self._is_harmless(path, old, new)]
        if doubtful or now.unseen:
            fixed = self._trace_again(doubtful or now.unseen)
            self._followed -= set(map(id, fixed))
            self._stale |= _addresses(fixed)
            self.traces += 1
            now = self._take_snapshot()
        if any(_is_weight(old) for _, old, _ in differences):
            self._note_new_weights()
        self._snapshot = now

    def _is_harmless(self, path: Path, old: Any, new: Any) -> bool:
        """False where only a new trace can tell. Raises where it is plain that the graph is out of date."""
        if path[-1:] == ("training",) and old is not MISSING and new is not MISSING:
            if new:
                advice = "Call model.eval(). To train, call train() on the compiled model."
                raise _changed(f"{path_name(path[:-1])} is in training mode", advice)
            return True
        # transformers adds hooks of its own when it is first asked for hidden states.
        if len(path) > 1 and path[-2] in HOOK_TABLES and not any(map(_is_from_transformers, (old, new))):
            raise _changed(f"a hook was {'removed from' if new is MISSING else 'added to'} {path_name(path[:-2])}")
        if not isinstance(old, Held) or not isinstance(new, Held):
            return False
        if old.form[:2] != new.form[:2] and (_is_weight(old) or old.tensor is new.tensor):
            raise _changed(f"{path_name(path)} is now {new.tensor.dtype} on {new.tensor.device}", _AGAIN)
        if id(old.tensor) in self._followed:
            if old.tensor is not new.tensor:
                return False
            if any(old.tensor is weight for weight in self._packed.values()):
                raise _changed(f"{path_name(path)} has other values than its packed copy", _AGAIN)
            # Compiled code has the strides written in, and a card's recorded graphs the addresses too.
            if old.form != new.form or (old.address != new.address and not new.tensor.is_cpu):
                raise _changed(f"{path_name(path)} has moved to other memory", _AGAIN)
            return True
        if old.form == new.form and old.has_the_values_of(new) and old.has_its_values():
            return True
        if old.address in self._stale and (old.tensor is new.tensor or not old.has_its_values()):
            raise _changed(f"{path_name(path)} has other values")
        return False

    def _trace_again(self, paths: list[Path]) -> list[Tensor]:
        paths = sorted(paths, key=lambda path: any(isinstance(part, type) for part in path))  # Modules before classes.
        others = f" and {len(paths) - _MOST_NAMED} more" if len(paths) > _MOST_NAMED else ""
        what = f"it differs in {', '.join(map(path_name, paths[:_MOST_NAMED]))}{others}"
        try:
            fixed = trace_again(self.planned)
        except Exception as error:  # The changed model's own code can raise anything.
            raise _changed(what) from error
        if fixed is None:
            raise _changed(what)
        return fixed


def _addresses(values: Iterable[Any]) -> set[int | None]:
    return {Held.of(value, with_values=False).address for value in values if isinstance(value, Tensor)} - {None}


def _is_weight(value: Any) -> bool:
    return isinstance(value, Held) and isinstance(value.tensor, nn.Parameter)


def _is_from_transformers(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("transformers.")


def _changed(what: str, advice: str = _UNDO) -> ModelChanged:
    return ModelChanged(f"the model has changed since it was compiled: {what}. {advice}")


def trace_again(planned: Planned) -> list[Tensor] | None:
    """None if the model now computes something else. Otherwise the tensors that must keep their values for that."""
    with suppress(UnsupportedModel):
        if (fixed := _compare(planned, planned.model)) is not None:
            return fixed
    # A short run undoes what long inputs leave behind, as in dynamic NTK.
    with trial_copy(planned.model) as clone, without_autocast(planned.program.device):
        plain_logits(clone, torch.ones(1, 2, dtype=torch.long, device=planned.program.device))
    return _compare(planned, clone)


def _compare(planned: Planned, model: nn.Module) -> list[Tensor] | None:
    def same_module(old: OpaqueCall, new: OpaqueCall) -> bool:
        weights = {id(weight) for module in (old, new) for weight in module.parameters()}
        return old.arguments == new.arguments and all(
            isinstance(a, Held) and isinstance(b, Held) and comparison.same_attribute(a.tensor, b.tensor)
            for _, a, b in Snapshot(old.module, weights).differences(Snapshot(new.module, weights))
        )

    new = recognize(replace(planned.request, model=model), planned.rules)
    needed = planned.fixed_length or planned.found.limit.tokens
    if new.limit.tokens < needed:
        return None
    comparison = Comparison(planned.stages[FIRST_STAGE], new, _positions(needed), same_module)
    return comparison.fixed if comparison.agrees() else None


def _positions(limit: int) -> Tensor:
    near = torch.arange(min(limit, _EVERY_POSITION_UP_TO))
    far = limit ** torch.linspace(0, 1, _FURTHER_POSITIONS, dtype=torch.float64)
    return torch.cat([near, far.round().long() - 1])

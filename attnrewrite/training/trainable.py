"""What optimizers, `Trainer` and DDP expect of a model: its parameters, its mode, and saving."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR
from transformers.utils import SAFE_WEIGHTS_NAME

from attnrewrite.capture.training import checkpoints_activations
from attnrewrite.errors import InputError
from attnrewrite.generation.generator import Generator
from attnrewrite.hf.internals import own_model
from attnrewrite.plan.plan import SAVED_PLAN
from attnrewrite.support.files import PathLike
from attnrewrite.support.limits import MOST_ROWS, check_count
from attnrewrite.support.tensor_files import TensorFormat
from attnrewrite.support.torch_private import adopt_members
from attnrewrite.training.graph import Checkpointing
from attnrewrite.training.uncached import Uncached

SAVED_PASSES = "attnrewrite_passes.safetensors"
_PASSES = TensorFormat("parameters", 1, (), "save_pretrained")
_OF_PASSES = "pass_parameters"


class Trainable(Generator):
    """Its members are the original's own under their own names, so that both have one `state_dict`."""

    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True

    def __init__(self, uncached: Uncached, vocabulary: int) -> None:
        planned = uncached.planned
        super().__init__(planned.model, vocabulary)
        self._uncached = uncached
        self.loss_type = getattr(own_model(planned.model), "loss_type", None)  # Trainer counts the labels by it.
        adopt_members(self, planned.model)
        if parameters := planned.pass_parameters:
            setattr(self, _OF_PASSES, nn.ParameterList(parameters))
        if checkpoints_activations(planned.model):
            self.activation_checkpointing_enable()

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        inside = [layer.module for layer in self._uncached.planned.layers] if isinstance(found, nn.Module) else []
        if any(f"{path}.".startswith(f"{name}.") for path in inside):
            raise AttributeError(f"{name} is the original's, and would run without the plan. Use base_model.")
        return found

    def get_submodule(self, target: str) -> nn.Module:
        owner = super().get_submodule if target in ("", _OF_PASSES) else self._uncached.planned.model.get_submodule
        return owner(target)

    def get_input_embeddings(self) -> Any:
        return self._uncached.planned.model.get_input_embeddings()  # type: ignore[operator]

    def get_output_embeddings(self) -> Any:
        return self._uncached.planned.model.get_output_embeddings()  # type: ignore[operator]

    def train(self, mode: bool = True) -> Self:
        """The original stays in its own mode."""
        self.training = mode
        return self

    def activation_checkpointing_enable(
        self, *_: Any, every_n_layers: int = 1, offload: bool = False, **__: Any
    ) -> None:
        """Layers keep only their inputs, and are computed again in the backward pass."""
        self._uncached.checkpointing = Checkpointing(check_count("every_n_layers", every_n_layers, MOST_ROWS), offload)

    def activation_checkpointing_disable(self) -> None:
        self._uncached.checkpointing = None

    @property
    def is_activation_checkpointing(self) -> bool:
        return self._uncached.checkpointing is not None

    # transformers' names for these up to 5.26.
    gradient_checkpointing_enable = activation_checkpointing_enable
    gradient_checkpointing_disable = activation_checkpointing_disable
    is_gradient_checkpointing = is_activation_checkpointing

    def enable_input_require_grads(self) -> None:
        """Our checkpointing needs no hook on the embeddings."""

    def tie_weights(self, *args: Any, **kwargs: Any) -> None:
        """They are the original's, and tied already."""

    def save_pretrained(self, save_directory: PathLike, *, state_dict: Any = None, **options: Any) -> None:  # type: ignore[override]
        """What the original's `save_pretrained` writes, and beside it the plan and the passes' parameters."""
        planned, folder = self._uncached.planned, Path(save_directory).expanduser()
        model: Any = planned.model
        if not hasattr(model, "save_pretrained") or planned.plan.parallel.tensor > 1:
            raise InputError("the original has no save_pretrained, or is split among ranks. Save state_dict() instead.")
        of_passes = self._of_passes()
        own = None if state_dict is None else {x: state_dict[x] for x in state_dict if x not in of_passes}
        # Trainer resumes from one file, whose tensors it takes by their names.
        resumes = re.fullmatch(rf"{PREFIX_CHECKPOINT_DIR}-\d+", folder.name)
        if resumes and isinstance(model, PreTrainedModel):
            own, options = (own or model.state_dict()) | of_passes, options | {"save_original_format": False}
        model.save_pretrained(str(folder), state_dict=own, **options)
        if not options.get("is_main_process", True):
            return
        if resumes and not isinstance(model, PreTrainedModel):
            save_file(_on_host(self._learning()), folder / SAFE_WEIGHTS_NAME, {"format": "pt"})
        planned.plan.save(folder / SAVED_PLAN)
        if of_passes:
            _PASSES.write(folder / SAVED_PASSES, {}, _on_host(of_passes))

    def load_pass_parameters(self, folder: PathLike) -> None:
        """Give the passes' parameters the values that `save_pretrained` wrote."""
        path, own = Path(folder) / SAVED_PASSES, self._of_passes()
        _, saved = _PASSES.read(path)
        theirs, ours = ([list(x[name].shape) for name in sorted(x)] for x in (saved, own))
        if theirs != ours or saved.keys() != own.keys():
            raise InputError(
                f"{path} has parameters of the shapes {theirs}, and these passes {ours}. Give the same passes."
            )
        with torch.no_grad():
            for name, parameter in own.items():
                parameter.copy_(saved[name])

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        result = super().load_state_dict(state_dict, strict, assign)
        if not isinstance(self._uncached.planned.model, PreTrainedModel):  # An adapter is saved without its model.
            self._keys_to_ignore_on_save = set(result.missing_keys) - self._learning().keys()
        return result

    def _of_passes(self) -> dict[str, Tensor]:
        return {f"{_OF_PASSES}.{at}": x for at, x in enumerate(getattr(self, _OF_PASSES, ()))}

    def _learning(self) -> dict[str, Tensor]:
        return {name: x for name, x in self.named_parameters() if x.requires_grad} | self._of_passes()


def _on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.detach().cpu().contiguous() for name, x in tensors.items()}

"""Loads checkpoints that bring their own code, most of which was written before transformers 5.

transformers 5 builds a model without memory, and leaves what the checkpoint lacks to `_init_weights`. Such code
fills its tables in the constructor instead, and its `_init_weights` may even draw loaded weights anew.
"""

import linecache
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from torch import Tensor, nn
from transformers.utils import TRANSFORMERS_DYNAMIC_MODULE_NAME

from attnrewrite.errors import InputError
from attnrewrite.support.torch_private import TENSOR_TABLES, tree_leaves, tree_map_only


@contextmanager
def without_initialisation() -> Iterator[None]:
    """Also stands in for `post_init`, which transformers 4 let a constructor leave out."""
    base = transformers.PreTrainedModel
    with (
        mock.patch.object(base, "initialize_weights"),
        mock.patch.object(base, "all_tied_weights_keys", {}, create=True),
    ):
        yield


def fill_unsaved(loaded: nn.Module, built: nn.Module) -> list[str]:
    """Gives `loaded` the tensors that the constructor made for `built`. Returns the weights that it still lacks."""
    device = next(loaded.parameters()).device
    for path, module in loaded.named_modules():
        unsaved = [name for name, buffer in module.named_buffers(recurse=False) if not _was_loaded(buffer)]
        plain = [name for name in vars(module) if name not in TENSOR_TABLES]
        for name in [*unsaved, *(name for name in plain if _is_blank(getattr(module, name)))]:
            value = getattr(built.get_submodule(path), name)
            if _is_blank(value):
                raise InputError(
                    f"{path}.{name} is not in the checkpoint, and the model's constructor makes it from weights that "
                    "are not loaded yet. Save it with the weights, or compute it in forward."
                )
            setattr(module, name, tree_map_only(Tensor, lambda tensor: tensor.to(device), value))
    return [
        name for name, weight in loaded.named_parameters() if type(weight) is nn.Parameter and not _was_loaded(weight)
    ]


def _was_loaded(tensor: Tensor) -> bool:
    return getattr(tensor, "_is_hf_initialized", False)


def _is_blank(value: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.is_meta for leaf in tree_leaves(value))


def failing_line(error: BaseException) -> str:
    """A sentence with the last line of a checkpoint's own code that the error passed through, else nothing."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] == TRANSFORMERS_DYNAMIC_MODULE_NAME:
            path = frame.f_code.co_filename
            return f"It fails in {Path(path).name}, line {number}: `{linecache.getline(path, number).strip()[:160]}`."
    return ""


def transformers_4_advice(error: BaseException, saved_by: str | None = None) -> str:
    """A sentence for an error that comes of code written for transformers 4, else nothing."""
    owner = getattr(error, "obj", None)
    kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
    homes = [getattr(owner, "__name__", ""), *(kind.__module__ for kind in kinds)]
    if isinstance(error, ImportError):
        homes = [error.name or ""]
    lost_a_name = any(str(home).partition(".")[0] == "transformers" for home in homes)
    # What else changed, such as the keys of a config or building on the meta device, could also be a plain bug.
    may_be_a_change = isinstance(error, AttributeError | KeyError | TypeError) or "meta" in str(error)
    if not (lost_a_name or (may_be_a_change and str(saved_by).startswith("4."))):
        return ""
    return (
        f"This code seems to need transformers 4, and attnrewrite runs only on transformers 5 (here "
        f"{transformers.__version__}). Use a release of the checkpoint for one of transformers' own architectures, "
        "which needs no --trust-remote-code, or copy it to a folder and make the edits in docs/migrating.md."
    )

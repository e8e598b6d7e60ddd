"""Finds the tensors of a checkpoint that the model has not loaded, and without which it may compute something else."""

from collections.abc import Iterable
from typing import Any

from torch import nn

_HARMLESS = {"inv_freq", "cos_cached", "sin_cached", "masked_bias", "causal_mask", "position_ids", "_extra_state"}
"""Tables that older code saved, and that the model makes for itself."""
_HARMLESS |= {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"}
"""For a cache in FP8, which is the plan's to choose."""


def unused_that_matter(model: Any, keys: Iterable[str]) -> list[str]:
    """Another head or tower lies beside the decoder, and changes nothing in it."""
    modules = dict(model.named_modules(remove_duplicate=False))
    return sorted(key for key in keys if _matters(model, modules, key))


def _matters(model: Any, modules: dict[str, nn.Module], key: str) -> bool:
    whole = key if key.partition(".")[0] in modules else f"{model.base_model_prefix}.{key}"
    path = whole
    while path not in modules:
        path = path.rpartition(".")[0]
    owner, rest = modules[path], whole.removeprefix(path).lstrip(".")
    is_stored_mask = rest == "bias" and any(True for _ in owner.children())
    if rest.rpartition(".")[2] in _HARMLESS or is_stored_mask or owner is model:
        return False
    if isinstance(owner, nn.ModuleList):  # Layers that predict further tokens follow the decoder's own.
        return not getattr(model.config.get_text_config(), "num_nextn_predict_layers", 0)
    return owner is not model.base_model

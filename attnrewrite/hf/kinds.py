"""Refuses a model of a kind that we cannot run, or that transformers has not loaded whole."""

import inspect
from collections.abc import Iterable
from typing import Any

import transformers
from torch import nn

from attnrewrite.errors import UnsupportedModel
from attnrewrite.support.libraries import is_library_class

_DECODERS_ONLY = "and only decoder-only language models are supported"

_HARMLESS = {"inv_freq", "cos_cached", "sin_cached", "masked_bias", "causal_mask", "position_ids", "_extra_state"}
"""Tables that older code saved, and that the model makes for itself."""
_HARMLESS |= {"q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale"}
"""For a cache in FP8, which is the plan's to choose."""


def refuse_encoder_decoders(config: Any) -> None:
    if getattr(config, "is_encoder_decoder", False):
        raise UnsupportedModel(f"this is an encoder-decoder model, {_DECODERS_ONLY}")


def refuse_other_inputs(model: nn.Module) -> None:
    """A model is traced on token ids alone."""
    if isinstance(model, transformers.PreTrainedModel) and is_library_class(type(model)):
        first, *others = inspect.signature(model.forward).parameters.values()
        needed = [x.name for x in others if x.default is x.empty and x.kind is x.POSITIONAL_OR_KEYWORD]
        if any(x.name == "input_ids" for x in others) or needed:
            name = first.name if first.name != "input_ids" else needed[0]
            raise UnsupportedModel(f"the model needs {name}, and only one that also runs on text alone is supported")


def refuse_other_kinds(config: Any) -> None:
    """For a model that is yet to be loaded, or that the rules have refused for some lesser reason."""
    refuse_encoder_decoders(config)
    kind = type(config)
    if not isinstance(config, transformers.PretrainedConfig) or not is_library_class(kind):
        return
    is_causal = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if kind in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_causal:
        raise UnsupportedModel(f"this is an encoder, in which each token sees the later ones, {_DECODERS_ONLY}")
    known = transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if not any(kind in mapping for mapping in known):
        raise UnsupportedModel(f"transformers has no causal language model for {kind.__name__}, {_DECODERS_ONLY}")


def refuse_skipped_quantisation(config: Any) -> None:
    """transformers at most warns of these, and loads the codes as if they were the weights."""
    settings = getattr(config, "quantization_config", None)
    if settings is None:
        return
    from transformers.quantizers.auto import AutoHfQuantizer

    settings = settings if isinstance(settings, dict) else _as_saved(config)
    groups = (settings.get("transform_config") or {}).get("config_groups", {}).values()
    if any(not use["location"].startswith("weight") for group in groups for use in group["apply"]):
        raise UnsupportedModel(
            "the checkpoint's transform_config rotates activations as the model runs, and transformers loads it "
            "without that. Use a checkpoint whose transforms are all fused into its weights."
        )
    if settings.get("quant_method") and not AutoHfQuantizer.supports_quant_method(settings):
        raise UnsupportedModel(
            f"the checkpoint is quantised by the method {settings['quant_method']!r:.80}, which transformers loads "
            "without its scales. Use the unquantised checkpoint, and pack it with [weights]."
        )


def _as_saved(config: Any) -> dict[str, Any]:
    """A loaded model's config has lost the settings that transformers does not know."""
    try:
        saved = transformers.PretrainedConfig.get_config_dict(config.name_or_path, local_files_only=True)[0]
    except (OSError, ValueError):
        return {}
    return saved.get("quantization_config") or {}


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

"""A tiny random-weight model of any family in transformers' two mappings, with its towers.

Every config inside the family's default one is shrunk by the names of its keys. All widths become equal, so that most
projectors fit by themselves. `family_settings.py` has what is left to say of a family.
"""

import re
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText, PretrainedConfig
from transformers.models.auto import modeling_auto

from tests.family_settings import IMAGE, IMAGE_END, IMAGE_START, SETTINGS, VIDEO, default_config, stand_in_towers
from tests.tiny_hybrids import HYBRIDS, MIXER_SIZES, _stirred
from tests.tiny_models import VOCAB, tiny_sizes
from tests.tiny_sparse import SPARSE

LOADERS = {"causal": AutoModelForCausalLM, "vision": AutoModelForImageTextToText}
FAMILIES = {
    "causal": sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "vision": sorted(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
MOST_PARAMETERS = 20_000_000
TOWER_SIZES: dict[str, Any] = {
    r"(?!attention)\w+_hidden_(size|dim)|adapter_(in_dim|out_dim|input_size)|output_(dim|channels)|projection_dim": 64,
    r"projector_(in|out)put_dim|vision_output_dim|mlp_dim|\w+_intermediate_size|encoder_ffn_dim": 64,
    r"depth|resampler_depth|num_blocks|encoder_layers|layers|conf_num_hidden_layers|num_global_layers": 2,
    r"encoder_attention_heads|resampler_n_heads|resampler_n_latents|num_query_tokens|latent_query_num": 4,
    r"image_size|crop_size|resolution|num_position_embeddings|num_patches|resampler_head_dim": 16,
    r"patch_size|pos_emb_height|pos_emb_width|posemb_grid_size": 4,
    r"base_channels|latent_channels|codebook_size|codebook_dim|num_embeddings": 32,
    r"num_res_blocks": 1,
}
TOKENS = {
    r"image_(token|patch)_(id|index)": IMAGE,
    r"(boi|vision_start|image_start|image_bos|im_start)_(token_)?(id|index)": IMAGE_START,
    r"(eoi|vision_end|image_end|im_end)_(token_)?(id|index)": IMAGE_END,
    r"(video|audio)\w*_token_(id|index)|[be]oa_token_(id|index)": VIDEO,
}


def shrunk(default: PretrainedConfig, given: dict[str, Any]) -> PretrainedConfig:
    known, family = default.to_dict(), default.model_type
    sizes = {}
    for key, value in known.items():
        size = next((size for name, size in TOWER_SIZES.items() if re.fullmatch(name, key)), None)
        if size and value is not None:
            sizes[key] = [size] * len(value) if isinstance(value, list | tuple) else size
        token = next((token for name, token in TOKENS.items() if re.fullmatch(name, key)), None)
        is_too_high = key.endswith("_id") and isinstance(value, int) and value >= VOCAB
        if token or is_too_high:
            sizes[key] = token or VIDEO
    sizes |= tiny_sizes(default) | {key: size for keys, size in MIXER_SIZES.items() for key in keys if key in known}
    sizes |= HYBRIDS.get(family, {}) | SPARSE.get(family, {}) | SETTINGS.get(family, {}) | given
    for name in default.sub_configs:
        own, part = dict(sizes.get(name) or {}), getattr(default, name, None)
        part = CONFIG_MAPPING[own.pop("model_type")]() if "model_type" in own else part
        if part is not None:
            sizes[name] = shrunk(part, own).to_dict()
    return type(default)(**sizes)


def tiny_family(family: str, kind: str = "causal", **overrides: Any) -> Any:
    config = shrunk(default_config(family), overrides)
    with stand_in_towers():
        with torch.device("meta"):
            size = sum(weight.numel() for weight in LOADERS[kind].from_config(config).parameters())
        if size > MOST_PARAMETERS:
            raise ValueError(f"{family} has a size that this builder does not shrink ({size:,} parameters)")
        torch.manual_seed(0)
        return _stirred(LOADERS[kind].from_config(config))


def missing_kinds(family: str, kind: str, model: Any) -> list[str]:
    """The kinds of layer and the classes of module that the default config's decoder has, and the tiny one's lacks."""
    default = default_config(family)
    ours, own = (config.get_text_config(decoder=True).to_dict() for config in (model.config, default))
    listed = {key: x for key, x in own.items() if re.search("(layer|block|indexer)_types?$", key) and x}
    missing = {f"{key} {x}" for key, kinds in listed.items() for x in kinds if x not in ours[key]}
    try:
        with stand_in_towers(), torch.device("meta"):
            whole = LOADERS[kind].from_config(default)
    except Exception:  # Some default configs leave sizes unset.
        return sorted(missing)
    classes = [{type(module).__name__ for module in x.get_decoder().modules()} - {"Identity"} for x in (whole, model)]
    return sorted(missing | classes[0] - classes[1])

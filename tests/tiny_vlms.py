"""Tiny random-weight vision-language models, and what their processors would give."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedModel

from tests.tiny_hybrids import _stirred, hybrid_config
from tests.tiny_models import VOCAB

IMAGE, IMAGE_START, IMAGE_END, VIDEO = range(VOCAB - 4, VOCAB)
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_VIT = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
_GRID = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 64}
_QWEN = {"vision_start_token_id": IMAGE_START, "vision_end_token_id": IMAGE_END, "video_token_id": VIDEO}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
_LLAMA4 = {"vision_output_dim": 32, "intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32}
_TABLE = _GRID | {"num_position_embeddings": 16}
_DEEP = _TABLE | {"deepstack_visual_indexes": [0, 1]}
# The text family and its settings, the vision tower's settings, and those of the whole.
VISION: dict[str, tuple[str, dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "llava": ("llama", {}, _VIT | {"model_type": "clip_vision_model"}, {}),
    "mistral3": ("mistral", {}, _VIT | {"model_type": "pixtral"}, {}),
    "idefics3": ("llama", {}, _VIT, {"pad_token_id": 0}),
    "smolvlm": ("llama", {}, _VIT, {"pad_token_id": 0}),
    "llama4": ("llama4_text", {}, _VIT | _LLAMA4, {}),
    "gemma3": ("gemma3_text", {}, _VIT, {"mm_tokens_per_image": 16}),
    "paligemma": ("gemma", {}, _VIT | {"projection_dim": 64}, {"projection_dim": 64, "hidden_size": 64}),
    "qwen2_5_vl": ("qwen2_5_vl_text", _MROPE, _GRID | {"fullatt_block_indexes": [1], "window_size": 16}, _QWEN),
    "qwen3_vl": ("qwen3_vl_text", _MROPE | {"num_hidden_layers": 3}, _DEEP, _QWEN),
    "qwen3_5": ("qwen3_5_text", _MROPE | {"partial_rotary_factor": 1.0}, _TABLE, _QWEN),
}


def tiny_vlm(family: str, seed: int = 0, image_id: int = IMAGE, **overrides: Any) -> PreTrainedModel:
    text_family, text, tower, whole = VISION[family]
    kind = type(AutoConfig.for_model(family))
    image = kind.attribute_map.get("image_token_id", "image_token_id")
    text_config = hybrid_config(text_family, **text | overrides)
    config = kind(text_config=text_config.to_dict(), vision_config=dict(tower), **{image: image_id}, **whole)
    torch.manual_seed(seed)
    return _stirred(AutoModelForImageTextToText.from_config(config))


def image_inputs(family: str, before: int = 5, after: int = 9, seed: int = 0) -> dict[str, Tensor]:
    """What the family's processor would give for `before` tokens of text, one image, and `after` more."""
    generator = torch.Generator().manual_seed(seed)
    inputs = {"pixel_values": torch.randn(1, 3, 16, 16, generator=generator)}
    count = 16 if family in ("llava", "gemma3", "paligemma") else 4
    if family.startswith("qwen"):  # 4 x 6 patches of two frames, merged 2 x 2.
        patches = torch.randn(24, 3 * 2 * 4 * 4, generator=generator)
        inputs, count = {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 6]])}, 6
    elif family in ("idefics3", "smolvlm"):
        inputs["pixel_values"] = inputs["pixel_values"][None]
    elif family == "mistral3":
        inputs["image_sizes"] = torch.tensor([[16, 16]])
    text = torch.randint(3, IMAGE, (before + after,), generator=generator).tolist()
    ids = torch.tensor([[*text[:before], IMAGE_START, *[IMAGE] * count, IMAGE_END, *text[before:]]])
    if family.startswith("qwen"):
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    elif family == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    elif family == "paligemma":  # 0 marks the prefix, which sees itself both ways.
        inputs["token_type_ids"] = (torch.arange(ids.shape[1]) >= ids.shape[1] - after // 2).long()[None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **inputs}


def padded_batch(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Rows as one batch, padded on the left. A row may have no image."""
    width, batch = max(row["input_ids"].shape[1] for row in rows), {}
    for name in {name for row in rows for name in row}:
        if name.endswith(("_ids", "attention_mask")):
            own = [row.get(name, 0 * row["input_ids"]) for row in rows]
            batch[name] = torch.cat([torch.nn.functional.pad(x, (width - x.shape[1], 0)) for x in own])
        else:
            batch[name] = torch.cat([row[name] for row in rows if name in row])
    return batch


def text_inputs(ids: Tensor) -> dict[str, Tensor]:
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def followed_by(inputs: dict[str, Tensor], later: dict[str, Tensor]) -> dict[str, Tensor]:
    """One row that goes on with more tokens, which may bring images of their own."""
    joined = {}
    for name in inputs | later:
        if name.endswith(("_ids", "attention_mask")):
            joined[name] = torch.cat([part.get(name, 0 * part["input_ids"]) for part in (inputs, later)], 1)
        else:
            own = [part[name] for part in (inputs, later) if name in part]
            joined[name] = torch.cat(own, 1 if own[0].dim() == 5 else 0)
    return joined

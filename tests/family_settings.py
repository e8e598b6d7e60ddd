"""What `tiny_families.py` cannot work out for a family: sizes that must fit each other, and kinds of layer.

Where published checkpoints have a kind of layer that the default config lacks, the settings here add it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import AutoConfig, AutoModel, PretrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tests.tiny_hybrids import FULL
from tests.tiny_models import VOCAB
from tests.tiny_sparse import INDEXED, LINEAR, SLIDING, SPARSE, _layers

IMAGE, IMAGE_START, IMAGE_END, VIDEO = range(VOCAB - 4, VOCAB)


def _mrope(*sections: int, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


def _each(families: str, settings: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(families.split(), settings)


_MIXED = _layers(SLIDING, FULL, sliding_window=12)
_ROUTED = {"mlp_layer_types": ["dense", "sparse"]}
_SHARING = _layers(SLIDING, FULL, SLIDING, FULL, num_kv_shared_layers=2)
_GLOBAL_HEADS = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 32}
_INDEXER = {"index_topk": 16, "index_head_dim": 16, "index_n_heads": 32}
_INKLING = {"rel_extent": 20, "d_rel": 4, "log_scaling_n_floor": 16, "unpadded_vocab_size": VOCAB}
_CODES = {f"IMGIMG{chr(65 + code // 10)}{chr(65 + code % 10)}Z": 100 + code for code in range(32)}
_QUANTISER = {"channel_multiplier": [1, 1, 1], "attn_resolutions": [], "embed_dim": 32, "hidden_size": 32}
_SAM = {"global_attn_indexes": [1], "window_size": 2}
_TILES = {"image_grid_pinpoints": [[16, 16], [16, 32]]}
_DEEP = {"deepstack_visual_indexes": [0, 1]}
_WINDOWED = {"fullatt_block_indexes": [1], "window_size": 16}
_ASSISTANT = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_BLT = {"hidden_size_global": 64}
_MINICPM = {"insert_layer_id": 0, "image_token_id": IMAGE, "video_token_id": VIDEO}

SETTINGS: dict[str, dict[str, Any]] = {
    # Decoders.
    "blt": {"encoder_hash_byte_group_vocab": 64, "encoder_config": _BLT, "decoder_config": _BLT},
    "cohere_compass_text": _layers(SLIDING, FULL, SLIDING, sliding_window=12)
    | {"rope_parameters": {SLIDING: _mrope(4, 2, 2)["rope_parameters"], FULL: None}},
    "dbrx": {"attn_config": {"rope_theta": 100.0, "kv_n_heads": 2, "clip_qkv": 8}, "ffn_config": {"moe_top_k": 2}},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"]},
    "dory": _layers(SLIDING, FULL, SLIDING, n_input_layers=1, n_output_layers=1, n_recurrent_layers=1),
    "dots1": {"n_shared_experts": 1},
    "falcon": {"new_decoder_architecture": True},
    "flint": {"mlp_only_layers": [0]},
    "gemma3n_text": _SHARING
    | {"intermediate_size": 96, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0], "laurel_rank": 8},
    "gemma4_text": _SHARING
    | _GLOBAL_HEADS
    | {"use_double_wide_mlp": True}
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": _GLOBAL_HEADS,
    "inkling_text": _INKLING | _ROUTED,
    "inkling2_text": _INKLING | {"n_layers_per_attn_res_block": 1},
    "inkling2_loop_text": _INKLING
    | _layers(*["hybrid_sliding", "hybrid"] * 2, n_layers_per_attn_res_block=2, loop_gate_rank=8)
    | {"loop_layer_index_start": 2, "loop_layer_index_end": 4, "loop_num_passes": 2},
    "jetmoe": {"num_key_value_heads": 2},
    "longcat_flash": {"head_dim": 8, "num_layers": 1, "zero_expert_num": 2},
    "mamba2": {"num_heads": 8},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "qwen4_exp_text": SPARSE["qwen4_text"],
    "reformer": {"axial_pos_embds_dim": [16, 48], "attn_layers": ["local", "lsh"]},
    "rwkv": {"attention_hidden_size": 64},
    "xlstm": {"embedding_dim": 64},
    "xmod": {"default_language": "en_XX", "hidden_dropout_prob": 0.0},  # Its dropout lies inside an opaque module.
    **_each("cohere glm4_moe", {"use_qk_norm": True}),
    **_each("phi3 starcoder2", {"sliding_window": 12}),
    "zaya": _layers("hybrid", "hybrid_sliding", num_experts_per_tok=1, sliding_window=12),
    "smollm3": {"no_rope_layers": [1, 0]},
    **_each("laguna mellum", _MIXED),
    # The decoders of vision-language models.
    "cosmos3_edge_text": _mrope(4, 2, 2),
    "deepseek_ocr2_text": _ROUTED,
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "ernie4_5_vl_moe_text": _mrope(3, 3, 2) | {"moe_intermediate_size": [32, 32]},
    "glm5_next_text": _layers(LINEAR, INDEXED, qk_rope_head_dim=0, index_kpool=4) | _INDEXER,
    "hunyuan_vl_text": _mrope(2, 2, 2, 2),
    "hy_v4_vl_text": SPARSE["hy_v4"] | _mrope(2, 1, 1),
    "mistral_large4_text": _layers(INDEXED, INDEXED, indexer_types=["full"] * 2, kv_source_layers=[0, 1]) | _INDEXER,
    "granite_docling_text": {"num_hidden_layers": 3},
    "molmo2_text": {"rope_scaling_layers": [0, 1]},
    "step3p5": _MIXED | {"share_expert_dim": 32},
    **_each("glm4v_text glm4v_moe_text", _mrope(2, 1, 1, partial_rotary_factor=0.5)),
    **_each("glm_ocr_text paddleocr_vl_text qwen2_5_omni_text qwen2_5_vl_text qwen2_vl_text", _mrope(4, 2, 2)),
    **_each("qwen3_omni_moe_text qwen3_vl_moe_text qwen3_vl_text", _mrope(4, 2, 2) | {"num_hidden_layers": 3}),
    **_each("muse_glimmer_text muse_spark_text", {"layer_rope_theta": [100.0, 0]}),
    # Towers.
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [16] * 4, "depths": [1] * 4},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "radio": {"video_temporal_patch_size": 2, "max_img_size": 32},
    "wavtokenizer_encoder": {"codebook_dim": 64, "num_filters": 4},
    **_each("cohere_compass_vision granite_docling_vision qwen3_omni_moe_vision_encoder", _DEEP),
    **_each("qwen3_vl_moe_vision qwen3_vl_vision", _DEEP),
    **_each("exaone4_5_vision qwen2_5_omni_vision_encoder qwen2_5_vl_vision", _WINDOWED),
    **_each("got_ocr2_vision pp_chart2table_vision sam_vision_model", _SAM),
    **_each("deepseek_ocr2_sam_vision_model unlimited_ocr_sam_vision_model", _SAM | {"downsample_channels": [64, 64]}),
    **_each("molmo2_adapter molmo3_adapter", {"vision_feature_layer": [1, 0]}),
    **_each("chameleon_vqgan emu3_vqgan janus_vqgan", _QUANTISER),
    # Whole models.
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 132},
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "chameleon": {"vocabulary_map": _CODES | {"<image>": IMAGE}},
    "emu3": {
        "vocabulary_map": {f"<|visual token {code:06d}|>": 100 + code for code in range(32)}
        | {"<image>": IMAGE, "<|extra_200|>": VIDEO}
    },
    "gemma3n": {
        "vision_config": {"vocab_offset": IMAGE, "vocab_size": 3},
        "audio_config": {"vocab_offset": VIDEO, "vocab_size": 1},
        "vision_soft_tokens_per_image": 16,
    },
    "gemma4": {
        "text_config": {"use_bidirectional_attention": "vision"},
        "vision_config": {"model_type": "gemma4_vision", "pooling_kernel_size": 2, "position_embedding_size": 16},
    },
    "gemma4_unified": {
        "text_config": {"use_bidirectional_attention": "vision", "sliding_window": 20},
        "vision_config": {"model_type": "gemma4_unified_vision", "pooling_kernel_size": 1, "mm_embed_dim": 64}
        | {"output_proj_dims": 64},
    },
    "gemma4_assistant": {
        "text_config": _ASSISTANT | {"enable_moe_block": False, "use_double_wide_mlp": False, "num_kv_shared_layers": 4}
    },
    "granite4_vision": _TILES
    | {"deepstack_layer_map": [[-1, 0]], "spatial_target_layers": [1], "downsample_rate": "1/2"},
    "llama4": {"vision_config": {"intermediate_size": 256}},
    "perception_lm": {"vision_config": {"model_args": {"embed_dim": 16}}, "vision_use_cls_token": False},
    "vipllava": {"vision_feature_layer": [-2, 0]},
    **_each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": IMAGE_START}),
    **_each("muse_glimmer muse_spark", {"out_hidden_size": 256}),
    **_each("gemma3 shieldgemma2", {"mm_tokens_per_image": 16}),
    **_each("llava_next llava_next_video llava_onevision", _TILES),
    **_each("minicpm_ocr minicpmv4_6 minicpmv4_7", _MINICPM),
}
_NEEDED = {"gemma4_assistant": {"text_config": _ASSISTANT}}
"""Without these, transformers rejects its own default config."""


def default_config(family: str) -> PretrainedConfig:
    return AutoConfig.for_model(family, **_NEEDED.get(family, {}))


class _Tower(nn.Module):
    """Stands in for a tower from timm, which needs torchvision. We only ever run a tower as it is."""

    def __init__(self, is_flat: bool) -> None:
        super().__init__()
        self.patches, self.is_flat = nn.Conv2d(3, 64, 4, 4), is_flat

    def forward(self, pixel_values: torch.Tensor, **_: Any) -> Any:
        features = self.patches(pixel_values)
        return BaseModelOutputWithPooling(last_hidden_state=features.flatten(2) if self.is_flat else features)


@contextmanager
def stand_in_towers() -> Iterator[None]:
    build = AutoModel.from_config

    def from_config(config: Any, **options: Any) -> nn.Module:
        return (
            _Tower("embed_dim" in (config.model_args or {}))
            if hasattr(config, "model_args")
            else build(config, **options)
        )

    with mock.patch.object(AutoModel, "from_config", from_config):
        yield

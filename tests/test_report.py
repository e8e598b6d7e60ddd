"""The report's figure for the original's cache, against the tensors that transformers holds after a real prompt."""

import json

import pytest

import attnrewrite
from attnrewrite.analysis.own_cache import OwnCache
from tests.helpers import random_ids, real_cache_bytes, run_cli, shared_model
from tests.plain_gpt import PlainGPT
from tests.tiny_models import tiny_config, tiny_model

SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("deepseek_v3", {}),  # latents
        ("gemma2", {}),  # a window in one layer
        ("llama4_text", {}),  # chunks
        ("gpt_neo", {}),  # a window in the mask alone
        ("falcon", {"new_decoder_architecture": True}),  # heads repeated before they are cached
        ("rembert", {}),  # a cache with room for an encoder
        ("gemma3n_text", SHARING | {"num_hidden_layers": 4, "intermediate_size": 96}),
    ],
)
def test_each_way_of_caching(family, overrides):
    model = tiny_model(family, **overrides).bfloat16()
    own = OwnCache.of(model)
    for length in (1, 11, 12, 40):
        assert own.bytes_by_layer(length, 3) == real_cache_bytes(model, random_ids(3, length))


def test_the_report_gives_it_by_layer():
    model = shared_model("gemma2")
    content = attnrewrite.compile(model, "fp8").report.to_dict(40, 2)
    real = real_cache_bytes(model, random_ids(2, 40))
    assert [layer["original_cache_bytes"] for layer in content["layers"]] == real == [11 * 512, 40 * 512]
    assert content["original_cache_bytes"] == sum(real) and content["original_cache_measured"]


def test_inspect_gives_it_without_weights(tmp_path):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 1024, "n_routed_experts": 16, "vocab_size": 1000}
    tiny_config("deepseek_v3", **sizes).save_pretrained(tmp_path)
    content = json.loads(run_cli("inspect", tmp_path, "--length", 64, "--dtype", "float32", "--json").out)
    assert content["original_cache_bytes"] == sum(real_cache_bytes(shared_model("deepseek_v3"), random_ids(1, 64)))


def test_a_model_without_a_cache_is_compared_with_a_plain_one():
    report = attnrewrite.compile(PlainGPT()).report
    content = report.to_dict(64)
    assert not content["original_cache_measured"] and content["original_cache_bytes"] == content["cache_bytes"] > 0

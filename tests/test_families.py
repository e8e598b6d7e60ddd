import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING

import attnrewrite
from attnrewrite.analysis.distance import why_positions_are_absolute
from attnrewrite.analysis.layers import find_layers
from attnrewrite.analysis.recognize import BUILT_IN, recognize
from attnrewrite.capture.trace import TraceRequest
from attnrewrite.ir import ops
from tests.helpers import assert_close, in_chunks, kept_tokens_logits, own_logits, random_ids
from tests.sweep import check_family, check_window, one_layer
from tests.sweep_page import PATH, Outcome, listed, worse_than_listed
from tests.tiny_families import FAMILIES, missing_kinds, tiny_family
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model

MOST_DIFFERENT = """
    gpt_neox gptj opt recurrent_gemma zaya inkling_text qwen2 gemma roberta openai-gpt granite_swa cohere2 phimoe
    ministral3 deepseek_v2 dbrx inkling2_text
"""
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}


@pytest.mark.parametrize("family", MOST_DIFFERENT.split())
@pytest.mark.first_cases(5)
def test_family_is_right(family):
    if family not in CONFIG_MAPPING:
        pytest.skip("this version of transformers does not have it")
    outcome = check_family(family)
    assert outcome.status == "right", outcome


def test_the_page_has_a_row_for_each_family():
    if f"transformers {transformers.__version__}." not in " ".join(PATH.read_text().split()):
        pytest.skip("`make families` wrote the page with another release of transformers")
    assert list(listed()) == [f"{kind}:{family}" for kind, families in FAMILIES.items() for family in families]


def test_the_sweep_sees_a_family_that_no_longer_runs_or_trains():
    right, refused = Outcome("right", gradient=0.0), Outcome("refused")
    outcomes = {"causal:llama": right, "causal:gpt2": refused, "causal:qwen2": Outcome("right", gradient="a reason")}
    outcomes |= {"vision:llava": refused, "causal:new": refused, "causal:phimoe": right}
    assert worse_than_listed(outcomes) == ["causal:gpt2", "causal:qwen2", "vision:llava"]


def test_the_sweep_sees_a_kind_of_layer_that_a_tiny_model_lacks():
    dense = tiny_family("deepseek_v3", first_k_dense_replace=2)
    assert "DeepseekV3MoE" in missing_kinds("deepseek_v3", "causal", dense)
    sliding = tiny_family("gemma2", layer_types=["sliding_attention"] * 2)
    assert missing_kinds("gemma2", "causal", sliding) == ["layer_types full_attention"]


@pytest.mark.parametrize("size", [6, 8])
def test_the_sweep_sees_a_window_that_is_off_by_one(size, monkeypatch):
    honest = attnrewrite.compile
    # With as many more or fewer sinks, the plan is still exact for as long.
    monkeypatch.setattr(
        attnrewrite, "compile", lambda model, _: honest(model, {"window": {"size": size, "sinks": 9 - size}})
    )
    oracle, error = check_window(one_layer("gpt2"), random_ids(1, 80))
    assert oracle == "forgetting" and error > 0.01


def test_the_tiny_lfm2_has_its_convolutions():
    convolutions = [module for module in tiny_hybrid("lfm2").modules() if isinstance(module, torch.nn.Conv1d)]
    assert len(convolutions) == 2


def test_mixers_alone_are_recognized():
    program = recognize(TraceRequest(tiny_hybrid("lfm2", layer_types=["conv", "conv"], num_hidden_layers=2)), BUILT_IN)
    assert [node.target for node in program.mixer_calls()] == [ops.causal_conv] * 2
    assert find_layers(program) == []
    assert why_positions_are_absolute(program, 64) is None


def test_a_model_that_mixes_no_tokens_is_refused():
    with pytest.raises(attnrewrite.UnsupportedModel, match="no attention to rewrite, and no convolution or scan"):
        recognize(TraceRequest(torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).eval()), BUILT_IN)


def test_a_mixer_does_not_excuse_attention_that_no_rule_knows():
    model = tiny_hybrid("lfm2")
    with pytest.raises(
        attnrewrite.UnsupportedModel, match=r"self_attn.*not part of any attention|self_attn.*mixes tokens"
    ):
        recognize(TraceRequest(model), [rule for rule in BUILT_IN if not rule.name.endswith("attention")])


@pytest.mark.parametrize(
    ("family", "reason"),
    [
        ("doge", r"model\.layers\.0\.self_attn"),
        ("jetmoe", r"self_attention\.experts"),
    ],
)
def test_refusal_names_the_module(family, reason):
    with pytest.raises(attnrewrite.UnsupportedModel, match=reason):
        attnrewrite.compile(tiny_model(family))


@pytest.mark.parametrize("family", ["granitemoe", "phimoe", "mixtral"])
def test_routing_is_not_frozen_at_capture(family):
    model = tiny_model(family)
    fast = attnrewrite.compile(model)
    assert sum(node.target is ops.routed_linear for node in fast.graph.graph.nodes) == 4
    for length in (1, 9, 40):
        assert_close(fast(ids := random_ids(1, length, seed=length)).logits, own_logits(model, ids))


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_experts_that_no_token_chose_are_not_computed(family):
    model, ids = tiny_model(family, num_hidden_layers=2), random_ids(1, 1)
    fast = attnrewrite.compile(model)
    expected, harmless = fast(ids).logits, 0
    weights = next(weight for weight in model.parameters() if weight.dim() == 3)
    for expert in weights:
        saved = expert.clone()
        expert.fill_(torch.nan)
        harmless += torch.equal(fast(ids).logits, expected)
        expert.copy_(saved)
    assert harmless == 2


def test_layers_that_share_keys_and_values_share_a_store():
    kinds = ["sliding_attention", "full_attention"] * 2
    model = tiny_model(
        "gemma3n_text", num_hidden_layers=4, num_kv_shared_layers=2, layer_types=kinds, intermediate_size=96
    )
    fast, ids = attnrewrite.compile(model), random_ids(2, 90)
    assert_close(in_chunks(fast, ids, [70, 1, 1]), own_logits(model, ids))
    assert [layer["cache_bytes"] > 0 for layer in fast.report.to_dict()["layers"]] == [True, True, False, False]


def llama_with(rope, **overrides):
    return tiny_model("llama", rope_parameters={"rope_theta": 100.0, **rope}, **overrides)


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64},
        {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_scaled_rope(rope):
    model, ids = llama_with(rope, num_hidden_layers=1), random_ids(1, 150)
    assert_close(in_chunks(attnrewrite.compile(model), ids, [99, 1]), own_logits(model, ids))
    streamed = attnrewrite.compile(model, {"window": {"size": 20, "sinks": 4}})(ids).logits
    assert_close(streamed[0, -1], kept_tokens_logits(model, ids[0], 149, 4, 20))


@pytest.mark.parametrize(
    ("rope", "trained"),
    [({"rope_type": "dynamic", "factor": 4.0}, 40), (LONG_ROPE | {"original_max_position_embeddings": 40}, 160)],
    ids=["dynamic", "longrope"],
)
@pytest.mark.filterwarnings("ignore:Sinks and window keep")
@pytest.mark.first_cases(1)
def test_rope_that_changes_with_the_total_length(rope, trained):
    def fresh():
        return llama_with(rope, max_position_embeddings=trained, num_hidden_layers=1)

    model, ids = fresh(), random_ids(1, 100)
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids[:, :40], [30, 1]), own_logits(fresh(), ids[:, :40]))
    with pytest.raises(attnrewrite.ContextOverflow, match=r"41 tokens .* allows 40"):
        in_chunks(fast, ids[:, :41], [40])
    fixed = attnrewrite.compile(model, {"buckets": {"max_length": 100}})
    assert_close(in_chunks(fixed, ids, [30, 1]), own_logits(fresh(), ids))
    for size in (20, 60):
        streamed = attnrewrite.compile(model, {"window": {"size": size, "sinks": 4}})(ids).logits
        assert_close(streamed[0, -1], kept_tokens_logits(fresh(), ids[0], 99, 4, size))

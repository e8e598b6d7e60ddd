"""What every backend must do. A backend's test class inherits this and says how to compile for it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import attnrewrite
from tests.helpers import (
    assert_close,
    dense_logits,
    in_chunks,
    kept_tokens_logits,
    mean_kl,
    own_logits,
    random_ids,
    through_fp8,
)
from tests.tiny_models import tiny_model

FP8_KL = 2e-3
HEAD_SPANS = [[8, 16, 32, None], [3, 3, 70, 9]]


def sizes(spans):
    return [[span or "full" for span in layer] for layer in spans]


class BackendContract:
    backend: str
    device = "cpu"
    fp8_max = 448
    half_dtypes = (torch.bfloat16, torch.float16)

    def model(self, family, **overrides):
        return tiny_model(family, **overrides).to(self.device)

    def compile(self, model, plan=None):
        return attnrewrite.compile(model, {"backend": self.backend, **(plan or {})})

    @pytest.mark.parametrize(
        "family",
        [
            "llama",
            "mixtral",  # experts and a native window
            "gpt2",  # learned positions
            "gemma2",  # softcap, local and global layers
            "gpt_oss",  # sink logits
            "bloom",  # ALiBi
            "deepseek_v3",  # values narrower than keys
            "llama4_text",  # chunks, interleaved RoPE, a layer without it
            "falcon",  # one KV head
        ],
    )
    def test_empty_plan_equals_the_model(self, family):
        model, ids = self.model(family), random_ids(2, 80)
        assert_close(in_chunks(self.compile(model), ids, [23, 1, 1, 38, 1, 1]), own_logits(model, ids))

    def test_softcap_is_applied(self):
        model, ids = self.model("gemma2", attn_logit_softcapping=0.05), random_ids(1, 30)
        assert_close(in_chunks(self.compile(model), ids, [20, 1]), own_logits(model, ids))

    def test_alibi_that_the_model_rounds_to_bfloat16(self):
        model = self.model("falcon", alibi=True, num_attention_heads=16)
        ids = random_ids(1, 300)
        assert_close(in_chunks(self.compile(model), ids, [298, 1]), own_logits(model, ids))

    @pytest.mark.parametrize("family", ["llama", "gpt_neox", "mpt", "mistral"])
    @pytest.mark.filterwarnings("ignore:The model's own window")
    def test_one_layer_under_a_window_equals_the_model_on_the_kept_tokens(self, family):
        layers = {"n_layers" if family == "mpt" else "num_hidden_layers": 1}
        model, ids = self.model(family, **layers), random_ids(1, 150)
        logits = in_chunks(self.compile(model, {"window": {"size": 10, "sinks": 4}}), ids, [2, 1, 9, 1, 1, 1, 90, 1, 1])
        for step in (0, 3, 12, 13, 14, 15, 63, 64, 65, 104, 105, 106, 149):
            assert_close(logits[0, step], kept_tokens_logits(model, ids[0], step, 4, 10))

    @pytest.mark.parametrize("mode", ["grouped", "expand"])
    def test_spans_for_each_head_equal_a_dense_mask(self, mode):
        model, ids = self.model("llama"), random_ids(2, 160)
        fast = self.compile(model, {"window": {"size": sizes(HEAD_SPANS), "sinks": 2}, "gqa": {"mode": mode}})
        assert_close(in_chunks(fast, ids, [70, 1, 1, 85, 1, 1]), dense_logits(model, ids, HEAD_SPANS, sinks=2))

    @pytest.mark.parametrize("mode", ["grouped", "expand"])
    def test_fp8_cache_equals_rounded_keys_and_values(self, mode):
        model, ids = self.model("llama"), random_ids(2, 90)
        plan = {"window": {"size": sizes(HEAD_SPANS), "sinks": 2}, "gqa": {"mode": mode}, "fp8": {"kv": True}}
        expected = dense_logits(model, ids, HEAD_SPANS, 2, store=lambda x: through_fp8(x, self.fp8_max))
        logits = in_chunks(self.compile(model, plan), ids, [70, 1, 1])
        assert mean_kl(expected, logits) < FP8_KL < mean_kl(dense_logits(model, ids, HEAD_SPANS, 2), logits)

    @pytest.mark.parametrize("attention", [False, True])
    def test_fp8_does_not_depend_on_chunking(self, attention):
        model, ids = self.model("llama"), random_ids(1, 100)
        window = {"window": {"size": 40, "sinks": 4}}
        fast = self.compile(model, window | {"fp8": {"attention": attention}})
        whole = in_chunks(fast, ids, [100])
        assert mean_kl(whole, in_chunks(fast, ids, [1, 1, 7, 32, 7, 32, 1, 1])) < FP8_KL
        assert 0 < mean_kl(in_chunks(self.compile(model, window), ids, [100]), whole) < 0.05

    def test_fp8_stays_finite_with_outliers_and_an_empty_head(self):
        model = self.model("qwen2")
        attention = model.model.layers[0].self_attn
        attention.k_proj.bias[3] = 1000
        attention.v_proj.weight[:16], attention.v_proj.bias[:16] = 0, 0
        assert in_chunks(self.compile(model, {"fp8": {"attention": True}}), random_ids(1, 64), [62, 1]).isfinite().all()

    @pytest.mark.parametrize("plan", [{}, {"window": {"size": 6, "sinks": 3}, "buckets": {"size": 16, "chunk": 8}}])
    def test_chunking_and_padding_change_nothing(self, plan):
        model = self.model("llama")
        fast, alone = self.compile(model, plan), attnrewrite.compile(model, plan | {"backend": "torch"})

        @settings(max_examples=8)
        @given(
            st.integers(0, 99), st.lists(st.integers(1, 12), min_size=1, max_size=3), st.sampled_from([0.0, 0.3, 0.9])
        )
        def check(seed, chunks, padding):
            ids = random_ids(3, 24, seed)
            mask = torch.rand(ids.shape, generator=torch.Generator().manual_seed(seed)) >= padding
            mask[0, : seed % 20], mask[1, 24 - seed % 7 :] = False, False
            logits = in_chunks(fast, ids, chunks, mask.long())
            assert logits.isfinite().all()
            for row, real in enumerate(mask):
                if real.any():
                    expected = alone(ids[row, real][None]).logits if plan else own_logits(model, ids[row, real][None])
                    assert_close(logits[row, real], expected[0])

        check()

    def test_generate_across_buckets(self):
        model, ids = self.model("llama", num_key_value_heads=1), random_ids(2, 15).to(self.device)
        options = {"max_new_tokens": 20, "min_new_tokens": 20, "attention_mask": torch.ones_like(ids)}
        fast = self.compile(model, {"buckets": {"lengths": [16, 32, 64]}})
        assert torch.equal(fast.generate(ids, **options), model.generate(ids, **options))

    def test_half_precision_is_as_close_as_the_model_itself(self):
        ids = random_ids(1, 70)
        for dtype in self.half_dtypes:
            model = self.model("llama").to(dtype)
            logits, own = in_chunks(self.compile(model), ids, [60, 1, 1]), own_logits(model, ids)
            exact = own_logits(model.float(), ids)
            assert (logits - exact).norm() < 1.5 * (own - exact).norm()

"""Real weights from the hub. `make test-models` runs these."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attnrewrite
from attnrewrite.chat.conversation import Chat, Template
from attnrewrite.hf.corpus import built_in_text
from attnrewrite.hf.text import Detokenizer
from attnrewrite.model import parts_of
from attnrewrite.verification.quality import perplexity
from tests.helpers import ROOT, assert_close, in_chunks, own_logits, run_cli
from tests.test_parallel import torchrun

pytestmark = pytest.mark.models
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STREAMING = {"window": {"size": 124, "sinks": 4}}


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)


def text_ids(tokenizer, length):
    return tokenizer(built_in_text()[: 16 * length], return_tensors="pt").input_ids[:, :length]


@pytest.mark.parametrize("name", [SMOL, "distilbert/distilgpt2"])
def test_the_empty_plan_equals_transformers(name):
    model, tokenizer = load(name)
    ids, fast = text_ids(tokenizer, 200), attnrewrite.compile(model)
    assert torch.equal(fast.generate(ids, max_new_tokens=24), model.generate(ids, max_new_tokens=24))
    assert_close(in_chunks(fast, ids, [150, 1, 1]), own_logits(model, ids), 2e-3)


def test_pythia_is_as_close_to_float64_as_transformers_is():
    """Its logits are near 1,000, and transformers' own cached and uncached runs differ by 0.025 in float32."""
    model, tokenizer = load("EleutherAI/pythia-70m")
    ids, fast = text_ids(tokenizer, 200), attnrewrite.compile(model)
    assert torch.equal(fast.generate(ids, max_new_tokens=24), model.generate(ids, max_new_tokens=24))
    ours, own = in_chunks(fast, ids, [150, 1, 1]), own_logits(model, ids)
    exact = model.double()(ids).logits
    assert (ours - exact).norm() < 1.5 * (own - exact).norm()


def test_generated_kernels_name_paris():
    plan, prompt = ROOT / "examples" / "all_passes.toml", "Name the capital of France."
    assert (
        "Paris"
        in run_cli(
            "generate", SMOL, "--backend", "triton", "--plan", plan, "--prompt", prompt, "--max-new-tokens", 8
        ).out
    )


def test_three_ranks_give_the_greedy_tokens(tmp_path):
    attnrewrite.Plan(parallel={"tensor": 3}).save(plan := tmp_path / "plan.json")
    model, tokenizer = load(SMOL)
    ids = tokenizer(prompt := "Once upon a time", return_tensors="pt").input_ids
    expected = tokenizer.decode(model.generate(ids, max_new_tokens=24)[0, ids.shape[1] :], skip_special_tokens=True)
    arguments = ["generate", SMOL, "--plan", plan, "--raw", "--prompt", prompt, "--max-new-tokens", 24]
    assert torchrun("attnrewrite", *arguments, ranks=3) == expected + "\n"


def test_twelve_turns_equal_one_stream(monkeypatch):
    model, tokenizer = load(SMOL)
    fast, fed = attnrewrite.compile(model, STREAMING), []
    chat, step = Chat(fast, Template(tokenizer, None, None), 16), parts_of(fast).runner.step
    with monkeypatch.context() as patch:
        patch.setattr(
            parts_of(fast).runner,
            "step",
            lambda tokens, *rest, **more: fed.extend(tokens.tolist()) or step(tokens, *rest, **more),
        )
        for turn in range(12):
            assert "".join(chat.reply(f"Tell me, in a few words, something about the number {turn}."))
    ids = torch.tensor([[*fed, tokenizer.eos_token_id]])
    assert tokenizer.decode(fed).count("<|im_start|>user") == 12
    assert_close(fast(ids[:, -1:], cache=chat.cache).logits, fast(ids, logits_to_keep=1).logits, 1e-3)


def test_an_fp8_cache_survives_the_window_moving_on():
    model, tokenizer = load(SMOL)
    ids = text_ids(tokenizer, 2000)
    wide, narrow = (
        perplexity(attnrewrite.compile(model, plan)(ids, logits_to_keep=500).logits[0], ids[0, -500:])
        for plan in (STREAMING, STREAMING | {"fp8": {}})
    )
    assert narrow == pytest.approx(wide, rel=0.03)


def test_characters_stream_whole():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    text, decoder = "".join(map(chr, [*range(0x1F600, 0x1F614), *range(0x4E2D, 0x4E41)])), Detokenizer(tokenizer)
    assert "".join(map(decoder.add, tokenizer(text).input_ids)) == text

"""Models that are not transformers' own: remote code, plain modules, quantised weights and adapters."""

import copy
import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import attnrewrite
from attnrewrite.hf.loading import Checkpoint
from tests import own_code
from tests.helpers import (
    assert_close,
    byte_tokenizer,
    in_chunks,
    kept_tokens_logits,
    own_logits,
    random_ids,
    run_cli,
    save_with_tokenizer,
)
from tests.plain_gpt import PlainGPT
from tests.tiny_models import tiny_model


def own_model(spelling, layers=2):
    torch.manual_seed(0)
    return own_code.OwnModel(own_code.OwnConfig(spelling, layers)).eval()


@pytest.mark.parametrize("spelling", own_code.SPELLINGS)
def test_each_spelling_equals_the_model(spelling):
    model, ids = own_model(spelling), random_ids(2, 60)
    before = {name: (id(x), x.clone()) for name, x in model.state_dict(keep_vars=True).items()}
    fast = attnrewrite.compile(model)
    after = model.state_dict(keep_vars=True)
    assert all(id(after[name]) == known and torch.equal(after[name], x) for name, (known, x) in before.items())
    assert_close(in_chunks(fast, ids, [30, 1, 1]), own_logits(model, ids))
    assert fast.report.layers[0].kv_heads == (4 if spelling in ("PackedRope", "BufferedAlibi", "ChosenBase") else 2)


@pytest.mark.parametrize("spelling", own_code.SPELLINGS)
def test_each_spelling_streams_past_its_table(spelling):
    model, ids = own_model(spelling, layers=1), random_ids(1, 200)
    logits = in_chunks(attnrewrite.compile(model, {"window": {"size": 12, "sinks": 4}}), ids, [150, 1])
    for step in (10, 150, 199):
        assert_close(logits[0, step], kept_tokens_logits(model, ids[0], step, 4, 12))


def test_a_table_that_grows_on_demand_sets_no_limit():
    model, ids = own_model("PackedRope"), random_ids(1, 130)
    fast = attnrewrite.compile(model)
    assert fast.report.max_tokens is None
    assert_close(in_chunks(fast, ids, [9]), own_logits(model, ids))


def test_an_ntk_base_chosen_in_python_holds_to_the_trained_length_or_is_fixed_past_it():
    model, ids = own_model("ChosenBase"), random_ids(1, 200)
    with pytest.raises(attnrewrite.ContextOverflow, match=r"200 tokens .* allows 96.*max_length"):
        attnrewrite.compile(model)(ids)
    fixed = attnrewrite.compile(model, {"buckets": {"max_length": 200}})
    assert_close(in_chunks(fixed, ids, [9, 1]), own_logits(model, ids))


@pytest.fixture
def published(tmp_path, monkeypatch):
    """Saves a model with its code, after replacing some lines of that."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))

    def publish(model, changes=()):
        folder, source = save_with_tokenizer(model, tmp_path / tmp_path.name), Path(own_code.__file__).read_text()
        for old, new in dict(changes).items():
            assert old in source
            source = source.replace(old, new)
        (folder / "own_code.py").write_text(source)
        config = json.loads((folder / "config.json").read_text())
        config |= {"transformers_version": "4.36.0", "tie_word_embeddings": "_tied_weights_keys" in source}
        config["auto_map"] = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"}
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return publish


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"        self.post_init()\n": ""},
        {"module):\n        pass": "module):\n        for x in module.parameters():\n            x.data.zero_()"},
    ],
    ids=["as it is", "no post_init", "draws the weights of its children"],
)
def test_remote_code_gets_what_its_constructor_made(published, changes):
    model, ids = own_model("ChosenBase"), random_ids(1, 40)
    loaded = Checkpoint(str(published(model, changes)), trust_remote_code=True).model(torch.device("cpu"), None)
    assert torch.equal(own_logits(loaded, ids), own_logits(model, ids))


IMPORTS, CONSTRUCTOR, FORWARD = "import math\n", "        self.post_init()\n", "        x, positions ="
OUTDATED = {
    "on import": (IMPORTS, "from transformers.utils.import_utils import is_torch_fx_available", "pass"),
    "a setting": (CONSTRUCTOR, "self.longest = config.max_length", "self.longest = config.layers"),
    "in forward": (FORWARD, "head_mask = self.get_head_mask(None, 2)", "head_mask = [None] * 2"),
}
"""A line of code for transformers 4, where it goes, and the edit that docs/migrating.md gives for it."""


@pytest.mark.parametrize("case", OUTDATED)
@pytest.mark.first_cases(2)
def test_code_for_transformers_4_is_told_its_line_and_runs_once_that_is_edited(published, case):
    place, outdated, edited = OUTDATED[case]

    def run(line):
        indent = place.removesuffix(place.lstrip())
        folder = published(own_model("Einsums"), {place: f"{indent}{line}\n{place}"})
        number = (folder / "own_code.py").read_text().splitlines().index(indent + line) + 1
        return run_cli("generate", folder, "--prompt", "Hi", "--max-new-tokens", 1, "--trust-remote-code"), number

    result, number = run(outdated)
    message = " ".join(result.err.split())
    assert result.code == 2 and f"own_code.py, line {number}: `{outdated}`" in message and "transformers 4" in message
    assert run(edited)[0].code == 0


def test_a_list_of_tied_weights_is_told_to_be_for_transformers_4(published):
    changes = {"= OwnConfig\n": "= OwnConfig\n    _tied_weights_keys = ['head.weight']\n"}
    result = run_cli("generate", published(own_model("Einsums"), changes), "--prompt", "Hi", "--trust-remote-code")
    assert result.code == 2 and "need transformers 4" in " ".join(result.err.split())


def test_remote_code_that_cannot_run_at_all_is_told_its_line(published):
    folder = published(own_model("Einsums"), {FORWARD: f"        assert not self.config\n{FORWARD}"})
    result = run_cli("generate", folder, "--prompt", "Hi", "--trust-remote-code")
    assert result.code == 2 and "`assert not self.config`" in " ".join(result.err.split())


def test_remote_code_runs_only_when_trusted(published, tmp_path):
    model = own_model("SequenceFirst")
    folder = published(model)
    command = ["generate", folder, "--prompt", "Hello", "--raw", "--max-new-tokens", 6]

    refused = run_cli(*command)
    assert refused.code == 2 and "--trust-remote-code" in refused.err and not (tmp_path / "modules").exists()
    ids = byte_tokenizer()("Hello", return_tensors="pt").input_ids
    for _ in range(6):
        ids = torch.cat([ids, own_logits(model, ids)[:, -1:].argmax(-1)], 1)
    assert (
        run_cli(*command, "--trust-remote-code").out
        == byte_tokenizer().decode(ids[0, 5:], skip_special_tokens=True) + "\n"
    )


@pytest.mark.parametrize("last_only", [False, True])
def test_plain_module(last_only):
    ids, fast = random_ids(2, 40), attnrewrite.compile(PlainGPT(positions=48, last_only=last_only))
    whole = PlainGPT(positions=48)
    assert_close(in_chunks(fast, ids, [17, 1]), whole(ids))
    generated = fast.generate(ids, max_new_tokens=5)
    assert torch.equal(generated[:, 40:], whole(generated)[:, 39:-1].argmax(-1))
    with pytest.raises(attnrewrite.ContextOverflow, match=r"49 tokens .* allows 48"):
        fast(random_ids(1, 49))


def test_a_model_that_asserts_on_a_single_token_still_decodes():
    def more_than_one(x):
        if x.shape[1] == 1:
            raise AssertionError
        return x

    model, ids = PlainGPT(before=more_than_one), random_ids(1, 20)
    assert_close(in_chunks(attnrewrite.compile(model), ids, [1, 9, 1]), model(ids))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_torchscript_module_is_named():
    with pytest.raises(attnrewrite.UnsupportedModel, match="mlp is TorchScript"):
        attnrewrite.compile(PlainGPT(mlp=lambda: torch.jit.script(torch.nn.ReLU())))


def test_a_model_in_training_mode_compiles_for_inference_and_stays_in_training_mode():
    model, ids = PlainGPT().train(), random_ids(1, 9)
    assert_close(attnrewrite.compile(model)(ids).logits, PlainGPT()(ids))
    assert all(module.training for module in model.modules())


def test_nf4_linears_stay_opaque(model_folder, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # With AVX-512, bitsandbytes repacks its weights for a kernel from the hub, and computes in bfloat16.
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)
    quantization = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=quantization, device_map={"": "cpu"})
    fast, ids = attnrewrite.compile(model), random_ids(2, 30)
    assert_close(in_chunks(fast, ids, [20, 1]), own_logits(model, ids), 2e-3)
    assert len(fast.graph.graph.find_nodes(op="call_module")) == 14
    assert {id(weight) for weight in fast.parameters()} == {id(weight) for weight in model.parameters()}
    assert run_cli("generate", model_folder, "--load-in-4bit", "--prompt", "Hi", "--max-new-tokens", 2).code == 0


def test_an_offloaded_model_is_refused(model_folder, tmp_path):
    places = {
        "model.embed_tokens": "cpu",
        "model.layers": "disk",
        "model.norm": "cpu",
        "model.rotary_emb": "cpu",
        "lm_head": "cpu",
    }
    model = AutoModelForCausalLM.from_pretrained(model_folder, device_map=places, offload_folder=tmp_path)
    with pytest.raises(attnrewrite.UnsupportedModel, match=r"offloaded.*single device"):
        attnrewrite.compile(model)


def test_lora_adapters():
    peft = pytest.importorskip("peft")
    base, ids = tiny_model("llama"), random_ids(1, 20)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config).eval()
    fast = attnrewrite.compile(model)
    assert_close(in_chunks(fast, ids, [9, 1]), own_logits(model, ids))
    assert not torch.allclose(own_logits(model, ids), own_logits(base, ids), atol=1e-2)
    assert torch.equal(fast.generate(ids, max_new_tokens=5), model.generate(ids, max_new_tokens=5))


@pytest.mark.parametrize("kind", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_virtual_tokens_are_named(kind):
    peft = pytest.importorskip("peft")
    config = getattr(peft, kind)(task_type="CAUSAL_LM", num_virtual_tokens=5)
    with pytest.raises(attnrewrite.UnsupportedModel, match=r"adds 5 .*virtual tokens"):
        attnrewrite.compile(peft.get_peft_model(tiny_model("llama"), config).eval())

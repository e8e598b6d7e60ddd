"""The original model changes after `compile`: the compiled one follows, or says to compile again."""

import copy
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import attnrewrite
from attnrewrite import InputError
from attnrewrite.runtime import watch
from tests.helpers import assert_close, own_logits, random_ids
from tests.plain_gpt import PlainGPT
from tests.tiny_models import tiny_model

IDS = random_ids(1, 20)


def refused(match=""):
    return pytest.raises(InputError, match=f"changed since it was compiled: .*{match}.*ompile the model again")


def llama(**overrides):
    return tiny_model("llama", num_hidden_layers=1, **overrides)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, nn.Linear(base.in_features, base.out_features)
        self.on, self.gains = True, {"default": 1.5}

    def forward(self, x):
        return self.base(x) + self.extra(x) * self.gains["default"] if self.on else self.base(x)


@pytest.fixture(scope="module")
def adapted():
    model = tiny_model("mistral", num_hidden_layers=1, sliding_window=100)
    attention = model.model.layers[0].self_attn
    attention.v_proj = Adapted(attention.v_proj).eval()
    return model, attnrewrite.compile(model)


@contextmanager
def scaled(tensor):
    tensor.mul_(2)
    yield
    tensor.div_(2)


@contextmanager
def training(model):
    model.train()
    yield
    model.eval()


def attention(model):
    return model.model.layers[0].self_attn


CHANGES = {
    "v_proj.on": lambda m: mock.patch.object(attention(m).v_proj, "on", False),
    "gains.default": lambda m: mock.patch.dict(attention(m).v_proj.gains, default=3.0),
    # No short input shows this one.
    "config.sliding_window": lambda m: mock.patch.object(m.config, "sliding_window", 99),
    "o_proj.weight": lambda m: mock.patch.dict(attention(m)._modules, o_proj=nn.Linear(64, 64, False).eval()),
    "model.norm": lambda m: mock.patch.object(type(m.model.norm), "forward", lambda _, x: x),
    "hook was added to lm_head": lambda m: m.lm_head.register_forward_hook(lambda *call: call[2] * 2),
    "rotary_emb.inv_freq": lambda m: scaled(m.model.rotary_emb.inv_freq.data),
}


def test_an_original_in_training_mode_is_refused(adapted):
    model, fast = adapted
    with training(model), pytest.raises(InputError, match=r"training mode\. Call model\.eval"):
        fast(IDS)


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_is_refused_until_it_is_undone(adapted, named):
    model, fast = adapted
    cache = fast.new_cache()
    fast(IDS[:, :19], cache=cache)
    with CHANGES[named](model), refused(named):
        fast(IDS[:, 19:], cache=cache)
    assert_close(fast(IDS[:, 19:], cache=cache).logits, own_logits(model, IDS)[:, 19:])


def test_switches_outside_the_modules_are_refused():
    class Switched(PlainGPT):
        gain = 1

        def forward(self, ids):
            return super().forward(ids) * self.gain

    model, steering = Switched(), 1
    model.attention.register_forward_hook(lambda *call: call[2] * steering)
    fast = attnrewrite.compile(model)
    with mock.patch.object(Switched, "gain", 2), refused("Switched.gain"):
        fast(IDS)
    assert_close(fast(IDS).logits, model(IDS))
    steering = 2
    with refused("steering"):
        fast(IDS)


def test_weights_written_in_place_are_followed_without_a_trace(monkeypatch):
    model = llama()
    fast = attnrewrite.compile(model)
    monkeypatch.setattr(watch, "trace_again", None)
    for seed, write in enumerate(
        (torch.Tensor.copy_, lambda a, b: a.data.copy_(b), lambda a, b: setattr(a, "data", b))
    ):
        other = llama(seed=seed + 1)
        for weight, value in zip(model.parameters(), other.parameters(), strict=True):
            write(weight, value.data.clone())
        model.generation_config = other.generation_config
        assert_close(fast(IDS).logits, own_logits(other, IDS))


def test_weights_that_are_replaced_or_converted_are_refused():
    model = llama()
    fast = attnrewrite.compile(model)
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert_close(fast(IDS).logits, own_logits(model, IDS))
    with scaled(model.model.embed_tokens.weight.data[7]), refused("embed_tokens.weight"):
        fast(IDS)  # The graph still has the earlier tensor.
    model.load_state_dict(llama(seed=1).state_dict(), assign=True)
    with refused("embed_tokens.weight"):
        fast.generate(IDS, max_new_tokens=1)
    model.bfloat16()
    with refused("is now torch.bfloat16"):
        fast.warmup()


def test_a_large_buffer_written_through_data_is_refused():
    class Placed(PlainGPT):
        def forward(self, ids):
            x = self.tokens(ids) + self.table[: ids.shape[1]]
            return self.head(x + self.attention(x))

    model = Placed()
    model.register_buffer("table", torch.randn(10_000, 32))
    fast = attnrewrite.compile(model)
    model.table.data[900] = model.table[900].flip(0)
    with refused("table"):
        fast(IDS)


def test_a_peft_adapter_is_switched_off_and_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(), config).eval()
    fast, expected = attnrewrite.compile(model), own_logits(model, IDS)
    with model.disable_adapter(), refused("_disable_adapters"):
        fast(IDS)
    assert_close(fast(IDS).logits, expected)
    model.merge_adapter()
    with refused("merged_adapters"):
        fast(IDS)


def test_running_the_original_changes_nothing():
    model = llama(max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "factor": 2, "rope_theta": 1e4})
    fast, ids = attnrewrite.compile(model, {"buckets": {"max_length": 100}}), random_ids(1, 100)
    expected = own_logits(copy.deepcopy(model), ids)
    model(random_ids(1, 200), output_hidden_states=True)  # New frequencies, and transformers' own hooks.
    assert_close(fast(ids).logits, expected)


class ThroughNumpy(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.inner = mlp

    def forward(self, x):
        if self.training:
            warnings.warn("published code often does this", stacklevel=1)
        return self.inner(torch.from_numpy(x.numpy()))


def test_what_lies_inside_an_opaque_module_is_left_alone():
    model, ids = tiny_model("llama", num_hidden_layers=1), random_ids(1, 20)
    layer = model.model.layers[0]
    layer.mlp, before = ThroughNumpy(layer.mlp), copy.deepcopy(vars(model.config))
    fast = attnrewrite.compile(model.train())
    assert "stay opaque" in fast.report.notes[0] and not any("traced again" in note for note in fast.report.notes)
    assert vars(model.config) == before and all(module.training for module in model.modules())
    model.eval().unread = 1  # So it is traced again, and found to be the same.
    assert_close(fast(ids).logits, own_logits(model, ids))


def test_a_table_and_a_weight_that_the_model_rewrites_itself():
    class Lazy(PlainGPT):
        table, length, normalised = None, 0, False

        def forward(self, ids):
            if ids.shape[1] > self.length:
                self.length = ids.shape[1]
                self.table = torch.outer(torch.arange(self.length).float(), torch.arange(32) / 32).sin()
            if not self.normalised:
                self.head.weight, self.normalised = nn.Parameter(nn.functional.normalize(self.head.weight)), True
            x = self.tokens(ids) + self.table[: ids.shape[1]]
            return self.head(x + self.attention(x))

    model, ids = Lazy(), random_ids(1, 90)
    fast = attnrewrite.compile(model)
    model(ids[:, :50])
    assert_close(fast(ids).logits, copy.deepcopy(model)(ids))
    with scaled(model.head.weight), refused("head.weight"):
        fast(ids)  # The model would not normalise it again.


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(32, 32)

    def forward(self, x):
        return super().forward(x) if self.bias.sum() < 50 else x


def test_a_weight_that_decided_a_branch_is_not_followed():
    model = PlainGPT(mlp=Gated)
    fast = attnrewrite.compile(model)
    model.mlp.weight.mul_(2)
    assert_close(fast(IDS).logits, model(IDS))
    model.mlp.bias.add_(9)
    with refused("mlp.bias"):
        fast(IDS)


def test_torch_compile_compiles_a_changed_model_again():
    model = PlainGPT()
    through_dynamo = torch.compile(model, backend="attnrewrite")
    through_dynamo(IDS)
    model.mlp = nn.Tanh().eval()
    assert_close(through_dynamo(IDS), model(IDS))
    with mock.patch.object(watch.Watch, "check", autospec=True) as check:
        through_dynamo(IDS)
    assert check.call_count == 1


def test_a_decode_step_notices_a_new_hook():
    model = PlainGPT()
    fast = attnrewrite.compile(model)
    fast(IDS, cache=(cache := fast.new_cache()))
    model.head.register_forward_hook(lambda module, args, result: -result)
    for _ in range(2):
        with refused("a hook was added to head"):
            fast(IDS[:, :1], cache=cache)


def test_generate_checks_each_step_only_if_the_callers_code_runs_between_them():
    model = PlainGPT()
    fast = attnrewrite.compile(model)
    with mock.patch.object(watch.Watch, "check", autospec=True, side_effect=watch.Watch.check) as check:
        fast.generate(IDS, max_new_tokens=20)
    assert 0 < check.call_count <= 3

    def narrowing(ids, scores):
        model.half()
        return scores

    with refused("float16"):
        fast.generate(IDS, max_new_tokens=3, logits_processor=[narrowing])

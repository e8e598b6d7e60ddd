"""Training mode against the unmodified model, whose attention is a dense float64 formula where the plan changes it."""

import copy
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.attention import flex_attention

import attnrewrite
from attnrewrite import InputError, PlanError, UnsupportedModel
from attnrewrite.ir import codecs, packed
from attnrewrite.passes import Editor, Evict, MaskMod, Operands, Pass, ScoreMod, Select
from attnrewrite.passes.evict import h2o
from attnrewrite.passes.select import quest_rank, quest_summary
from attnrewrite.training import attention, uncached
from tests.choosing import chosen_logits, evicting, selecting
from tests.gradients import assert_same_gradients, gradient_gap, gradients, next_token_loss
from tests.helpers import (
    DEVICE,
    assert_close,
    byte_tokenizer,
    dense_logits,
    gap,
    kept_tokens_logits,
    modded_logits,
    own_logits,
    random_ids,
    shared_model,
    through_fp8,
)
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model
from tests.tiny_sparse import tiny_sparse

pytestmark = pytest.mark.usefixtures("capture_each_model_once")
IDS = random_ids(2, 45)
WINDOW = {"window": {"size": 9, "sinks": 2, "positions": "absolute"}}


@pytest.fixture(autouse=True)
def _with_gradients_and_small_blocks(_without_gradients, monkeypatch):
    monkeypatch.setattr(attention, "_CPU_BLOCK", 16)
    with torch.enable_grad():
        yield


def training(model, plan=None, passes=()):
    return attnrewrite.compile(model, plan, passes=passes).train()


def windowed(model, ids, **options):
    return dense_logits(model, ids, [[9] * 4] * 2, sinks=2, **options)


def check(fast, expected, ids=IDS, tolerance=1e-4):
    assert_same_gradients(fast, fast(ids, labels=ids).loss, next_token_loss(expected, ids), tolerance)


def learnt(*shape):
    return nn.Parameter(torch.randn(shape, generator=torch.Generator().manual_seed(1)))


def with_lora(model, **options):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False, **options)
    return get_peft_model(model, config).eval()


def test_the_mode_decides_whether_there_is_a_gradient():
    model = shared_model("llama")
    fast = attnrewrite.compile(model)
    assert not fast(IDS, labels=IDS).loss.requires_grad
    assert [*map(id, fast.parameters())] == [*map(id, model.parameters())]
    assert list(fast.state_dict()) == list(model.state_dict())
    check(fast.train(), own_logits(model, IDS))
    assert not model.training and fast.generate(IDS[:1], max_new_tokens=2).shape == (1, 47)
    with pytest.raises(InputError, match="a call with a cache gives no gradients"):
        fast(IDS, cache=fast.new_cache(2))
    with pytest.raises(AttributeError, match="would run without the plan"):
        fast.model(IDS)


@pytest.mark.parametrize("spans", [[[9] * 4] * 2, [[None, None, 5, 20], [3] * 4]], ids=["window", "spans"])
def test_a_window(spans):
    model, sizes = shared_model("llama"), [[size or "full" for size in layer] for layer in spans]
    fast = training(model, {"window": WINDOW["window"] | {"size": sizes}})
    check(fast, dense_logits(model, IDS, spans, sinks=2))


def test_a_window_with_cache_positions():
    model = shared_model("llama", num_hidden_layers=1)
    fast = training(model, {"window": {"size": 9, "sinks": 2}})
    assert fast.report.positions == "cache"
    check(fast, torch.stack([kept_tokens_logits(model, IDS[0], t, 2, 9) for t in range(45)])[None], IDS[:1])


def test_a_mask_that_leaves_some_queries_no_key_and_a_score_that_is_not_finite_at_hidden_ones():
    model, gain = shared_model("llama"), learnt(4)
    mask = lambda b, h, q, k: ((q - k) % (h + 2) == 1) & (q % 7 != 3)  # noqa: E731
    fast = training(model, passes=[MaskMod(mask), ScoreMod(lambda s, b, h, q, k: s - gain[h] * torch.log(q - k))])
    check(fast, modded_logits(model, IDS, mask, lambda s, b, h, q, k: s - gain[h] * (q - k).clamp(min=1).log()))


def learnt_scores():
    table, rates, scale = nn.Parameter(torch.zeros(4, 8)), learnt(4), nn.Parameter(torch.tensor(1.0))
    return lambda s, b, h, q, k: s * scale + table[h, (q - k).clamp(0, 7)] - rates.exp()[h] * (q - k) / 50


@pytest.mark.parametrize("plan", [{}, {"backend": "triton"}, {"fuse": True}], ids=["torch", "triton", "fused"])
def test_parameters_of_a_score_function_learn_and_inference_follows(plan):
    model, score = shared_model("llama", num_hidden_layers=1), learnt_scores()
    fast, ids = training(model, plan, [ScoreMod(score)]), IDS[:1, :20]
    own = list(fast.parameters())[len(list(model.parameters())) :]
    assert sorted(x.numel() for x in own) == [1, 4, 32]
    fast.eval().generate(ids, max_new_tokens=4)
    for _ in range(2):
        check(fast.train(), before := modded_logits(model, ids, score_mod=score), ids)
        for x, gradient in zip(own, gradients(fast(ids, labels=ids).loss, own)[1:], strict=True):
            x.data -= gradient.sign() / 2
        expected = modded_logits(model, ids, score_mod=score).detach()
        assert gap(expected, before.detach()) > 0.01
        cache, shapes = fast.eval().new_cache(), fast.compiled_shapes
        assert_close(torch.cat([fast(x, cache=cache).logits for x in ids.split([16, 1, 1, 1, 1], 1)], 1), expected)
    assert fast.compiled_shapes == shapes


def test_an_update_drops_the_engines_prefixes_and_a_saved_cache(tmp_path):
    table = learnt(4, 8)
    score = ScoreMod(lambda s, b, h, q, k: s + table[h, (q - k).clamp(max=7)])
    fast, prompt = attnrewrite.compile(shared_model("llama"), passes=[score]), random_ids(1, 140)
    fast(prompt, cache=(cache := fast.new_cache()))
    cache.save(tmp_path / "cache")
    with attnrewrite.Engine(fast, byte_tokenizer()) as engine:

        def cached_tokens():
            return next(engine.generate([attnrewrite.Request(prompt[0].tolist(), max_tokens=1)])).cached_tokens

        assert [cached_tokens(), cached_tokens()] == [0, 128]
        table.data *= 2
        assert cached_tokens() == 0
    with pytest.raises(InputError, match="plan"):
        fast.load_cache(tmp_path / "cache")


class GateValues(Pass):
    def __init__(self, gates, copies=False):
        self.gates, self.copies = gates, copies

    def apply(self, program):
        for node in program.attentions():
            editor = Editor(program, node)
            gates = editor.constant("gates", self.gates + 0 if self.copies else self.gates)
            Operands(node).v = editor.emit(torch.ops.aten.mul.Tensor, Operands(node).v, gates)


def test_a_parameter_of_a_graph_pass_learns():
    model, gates = shared_model("llama"), learnt(16)
    fast = training(model, WINDOW, [GateValues(gates)])
    assert list(fast.parameters())[-1] is gates

    def expected():
        sides = iter([1, gates] * 2)
        return windowed(model, IDS, store=lambda x: x * next(sides))

    check(fast, expected())
    gates.data += 1
    assert_close(fast.eval()(IDS).logits, expected().detach())


def test_what_would_get_no_gradient_is_refused():
    model, weight, plain = shared_model("llama"), learnt(16), torch.ones(4, requires_grad=True)
    copies = [
        GateValues(weight, copies=True),
        ScoreMod(lambda s, b, h, q, k: s * plain[h]),
        ScoreMod(lambda s, b, h, q, k: s * weight[0].item()),
    ]
    for current in copies:
        with pytest.raises(PlanError, match="needs a gradient and cannot get one"):
            training(model, passes=[current])(IDS)
    with pytest.raises(PlanError, match=r"\[weights\] has packed .*Freeze it"):
        training(model, {"weights": {"format": "int8"}})(IDS)


@pytest.mark.parametrize(
    "family", ["mixtral", "gpt_oss", "deepseek_v3", "gemma2", "qwen3_next", "jamba", "deepseek_v32", "deepseek_v4"]
)
@pytest.mark.first_cases(6)
def test_kinds_of_model_in_padded_rows_and_packed_documents(family):
    make = {"qwen3_next": tiny_hybrid, "jamba": tiny_hybrid, "deepseek_v32": tiny_sparse, "deepseek_v4": tiny_sparse}
    model, ids = make.get(family, tiny_model)(family), random_ids(2, 80)
    fast, mask, positions = training(model), torch.ones_like(ids), torch.arange(80).repeat(2, 1)
    mask[0, 70:], positions[1, 7:] = 0, torch.arange(73)
    labels = ids.masked_fill((mask == 0) | (positions == 0), -100)
    documents = ids[:1, :70], ids[1:, :7], ids[1:, 7:]
    total = sum(next_token_loss(own_logits(model, x), x) * (x.shape[1] - 1) for x in documents)
    loss = fast(ids, mask, position_ids=positions, labels=labels, num_items_in_batch=200).loss
    assert_same_gradients(fast, loss, total / 200)
    logits = fast.eval()(ids, mask, position_ids=positions).logits
    assert_close(logits[1:, 7:], own_logits(model, documents[2]).detach(), 1e-3)


def test_a_cast_that_changes_nothing_keeps_its_gradient_under_no_grad():
    def scaled(module, given, out):
        with torch.no_grad():
            size = out.to(torch.float32).norm(dim=-1, keepdim=True)
        return out / size

    model = tiny_model("llama", num_hidden_layers=1)
    model.model.layers[0].mlp.register_forward_hook(scaled)
    check(training(model), own_logits(model, IDS))


def test_positions_that_are_no_documents_are_refused():
    fast = training(shared_model("llama"))
    for positions in (torch.arange(45) + 3, torch.arange(45) * 2, torch.arange(44)):
        with pytest.raises(InputError, match="position_ids must"):
            fast(IDS, position_ids=positions[None])


@pytest.mark.parametrize("kind", ["select", "evict"])
def test_a_choice_is_held_fixed(kind):
    select = quest_rank, 8, 4, quest_summary
    evict = {"keep": 12, "every": 8, "first": 2, "last": 4, "queries": 8}
    current, sees = (
        (Select(*select), selecting(*select)) if kind == "select" else (Evict(h2o, **evict), evicting(h2o, **evict))
    )
    model = shared_model("llama")
    check(training(model, passes=[current]), torch.stack([chosen_logits(model, row, sees) for row in IDS]))


def straight(rounding):
    return lambda x: x + (rounding(x) - x).detach()


def test_rounding_passes_the_gradient_straight_through():
    model = shared_model("llama", num_hidden_layers=1)
    check(training(model, {"fp8": {"kv": True}}), modded_logits(model, IDS, store=straight(through_fp8)))
    codec = codecs.Integers(8)
    fast = training(model, passes=[attnrewrite.passes.Encode(codec)])
    check(fast, modded_logits(model, IDS, store=straight(lambda x: codec.decode(*codec.encode(x)))))


@pytest.mark.parametrize(
    ("family", "plan"),
    [
        ("llama", {"kv": {"format": "int4", "exact": 4}, "window": {"size": 20, "sinks": 2}}),
        ("llama", {"fp8": {"kv": True, "attention": True}}),
        ("deepseek_v3", {"kv": {"format": "int8"}}),
    ],
)
def test_a_rounded_cache_trains_with_the_logits_that_it_serves(family, plan):
    model = shared_model(family, num_hidden_layers=1)
    fast, wide = attnrewrite.compile(model, plan), training(model, {"window": plan.get("window")})
    served, result = fast(IDS).logits, fast.train()(IDS, labels=IDS)
    assert (result.logits - served).abs().mean() < 0.1 * (wide(IDS).logits - served).abs().mean()
    assert_same_gradients(fast, result.loss, wide(IDS, labels=IDS).loss, tolerance=0.15)


def test_lora_over_packed_weights():
    model = with_lora(tiny_model("llama"))
    fast, rounded = training(model, WINDOW | {"weights": {"format": "int8", "skip": ["lm_head"]}}), copy.deepcopy(model)
    for name, weight in rounded.named_parameters():
        if "proj" in name and "lora" not in name:
            weight.data = packed.pack_weight(weight, 8, 32).unpacked(weight.dtype)
    expected = gradients(next_token_loss(windowed(rounded, IDS), IDS), rounded.parameters())
    assert gradient_gap(gradients(fast(IDS, labels=IDS).loss, fast.parameters()), expected) < 1e-4


def test_lora_over_nf4_weights(model_folder):
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = with_lora(AutoModelForCausalLM.from_pretrained(model_folder, quantization_config=config, device_map="cpu"))
    check(training(model, WINDOW), windowed(model, IDS), tolerance=1e-3)


def test_dropout_draws_the_models_own_numbers():
    model, ids = with_lora(tiny_model("llama"), lora_dropout=0.3), IDS[:1]
    fast = training(model)
    torch.manual_seed(5)
    loss = fast(ids, labels=ids).loss
    torch.manual_seed(5)
    assert_same_gradients(fast, loss, model.train()(ids, labels=ids).loss)
    assert abs(loss - model.eval()(ids, labels=ids).loss) > 1e-3


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_attention_dropout_is_the_same_in_both_passes(implementation):
    model = tiny_model("llama", attention_dropout=0.25, num_hidden_layers=1)
    model.set_attn_implementation(implementation)
    fast = training(model, WINDOW)
    result = fast(IDS, labels=IDS, output_attentions=True)
    (dropped,), (whole,) = result.attentions, fast.eval()(IDS, output_attentions=True).attentions
    assert abs((dropped[whole > 0] == 0).float().mean() - 0.25) < 0.03

    def attend(module, q, k, v, *_, scaling, **__):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        weights = (q @ k.mT * scaling).masked_fill(whole == 0, -torch.inf).softmax(-1) * (dropped != 0) / 0.75
        return (weights @ v).transpose(1, 2), None

    with mock.patch("transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS.get_interface", lambda *_: attend):
        assert_same_gradients(fast, result.loss, model(IDS, labels=IDS).loss)


def test_a_routers_loss():
    model, mask = tiny_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), torch.ones_like(IDS)
    mask[0, 30:] = 0
    given = {"input_ids": IDS, "attention_mask": mask, "labels": IDS.masked_fill(mask == 0, -100)}
    fast, expected = training(model), model(**given)
    assert_close((result := fast(**given)).aux_loss, expected.aux_loss)
    assert_close(fast.eval()(**given).loss, expected.loss.detach())
    assert_same_gradients(fast, result.loss, expected.loss)


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [("mixtral", {"router_jitter_noise": 0.1}, "uniform"), ("opt", {"layerdrop": 0.1}, "LayerDrop")],
)
def test_other_random_numbers_are_refused_by_name(family, options, cause):
    with pytest.raises(UnsupportedModel, match=f"in training mode.*{cause}"):
        training(tiny_model(family, **options))(IDS)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1.5)
    backward = staticmethod(lambda ctx, given: -given)


@pytest.mark.parametrize("how", ["detach", "no_grad", "own"])
def test_the_models_own_changes_to_the_gradient_are_kept_or_refused(how):
    model = tiny_model("llama", num_hidden_layers=1)
    change = {"detach": lambda x: x.detach() * x, "no_grad": lambda x: torch.no_grad()(torch.sin)(x) * x}
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, out: change.get(how, Reversed.apply)(out))
    if how == "own":
        with pytest.raises(UnsupportedModel, match="a backward pass of its own"):
            training(model)(IDS)
    else:
        check(training(model), own_logits(model, IDS))


def test_autocast_rounds_the_products_and_leaves_rope_alone():
    model, ids = shared_model("llama"), random_ids(1, 600)
    fast, expected = training(model), own_logits(model, ids)
    with torch.autocast("cpu", torch.bfloat16):
        ours, theirs = fast(ids, labels=ids), own_logits(model, ids)
    error, own_error = ((x - expected).abs().mean() for x in (ours.logits, theirs))
    assert own_error / 3 < error < own_error * 1.2
    assert_same_gradients(fast, ours.loss, next_token_loss(expected, ids), 0.1)


def kept_for_backward(fast, ids):
    memory = {}

    def note(x):
        memory[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = fast(ids, labels=ids).loss
    return loss, sum(memory.values())


def test_memory_follows_the_length_and_checkpointing_changes_no_gradient():
    fast = training(tiny_model("gpt2", n_positions=400), passes=[ScoreMod(learnt_scores())])
    (_, short), (_, long) = (kept_for_backward(fast, random_ids(1, length)) for length in (200, 400))
    assert long < 2 * short
    torch.manual_seed(0)
    expected, _ = kept_for_backward(fast, ids := random_ids(1, 400))
    fast.gradient_checkpointing_enable()
    torch.manual_seed(0)
    loss, kept = kept_for_backward(fast, ids)
    assert kept < long / 3
    assert_same_gradients(fast, loss, expected, 1e-6)


def test_embeddings_get_a_gradient():
    model = shared_model("llama")
    embeds = model.get_input_embeddings()(IDS).detach().requires_grad_()
    got, expected = (gradients(x(inputs_embeds=embeds, labels=IDS).loss, [embeds]) for x in (training(model), model))
    assert gradient_gap(got, expected) < 1e-4


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_flex_attention_agrees_with_the_blocks(family, monkeypatch):
    """Without a card, FlexAttention runs uncompiled, and torch must be told to allow its backward pass."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    model, table = tiny_model(family, num_hidden_layers=2).to(DEVICE), nn.Parameter(learnt(4, 8).to(DEVICE).detach())
    plan = {"window": {"size": 9, "sinks": 2}} | ({"kv": {"format": "int8", "exact": 3}} if family == "llama" else {})
    losses, positions = [], torch.arange(45)[None] % 30
    for uses_flex in (True, False):
        monkeypatch.setattr(uncached.Uncached, "_uses_flex", lambda *_, uses=uses_flex: uses)
        fast = training(model, plan, [ScoreMod(lambda s, b, h, q, k: s + table[h, (q - k).clamp(max=7)])])
        losses.append(fast(IDS, labels=IDS, position_ids=positions).loss)
    assert_same_gradients(fast, *losses, tolerance=1e-3)


def test_hidden_states_and_attention_weights_are_the_models_own():
    model, mask = tiny_model("llama"), torch.ones_like(IDS)
    model.set_attn_implementation("eager")
    mask[1, :5] = 0
    asked = {"output_hidden_states": True, "output_attentions": True}
    fast, expected = attnrewrite.compile(model), model(IDS[1:, 5:], **asked)
    result = fast(IDS, mask, **asked)
    assert not result.logits.requires_grad
    for got, own in zip(result.hidden_states, expected.hidden_states, strict=True):
        assert_close(got[1:, 5:], own.detach())
    for got, own in zip(result.attentions, expected.attentions, strict=True):
        assert_close(got[1:], nn.functional.pad(own.detach(), (5, 0, 5, 0)))
    some = fast(IDS, mask, output_hidden_states=[-1], output_attentions=[0])
    assert [x is None for x in (*some.hidden_states, *some.attentions)] == [True, True, False, False, True]
    with pytest.raises(InputError, match="from 0 to 1"):
        fast(IDS, output_attentions=[2])
    with pytest.raises(InputError, match="a call with a cache gives no output_attentions"):
        fast(IDS, cache=fast.new_cache(2), output_attentions=True)


def test_attention_weights_show_what_the_plan_hides():
    sizes = [["full", "full", 5, 20], 3]
    fast = attnrewrite.compile(shared_model("llama"), {"window": {"size": sizes, "sinks": 2}, "kv": {"format": "int4"}})
    weights, (q, k) = (
        fast(IDS, output_attentions=True).attentions[0],
        torch.meshgrid(*[torch.arange(45)] * 2, indexing="ij"),
    )
    seen = (k <= q) & ((k < 2) | (q - k < torch.tensor([45, 45, 5, 20])[:, None, None]))
    assert torch.equal(weights > 0, seen.expand_as(weights))
    assert_close(weights.sum(-1), torch.ones(2, 4, 45))

"""What `compile` leaves alone, what it checks before it returns, and what it says when it cannot trace."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F
from transformers import AttentionInterface

import attnrewrite
from attnrewrite.analysis.recognize import BUILT_IN, recognize
from attnrewrite.capture.trace import TraceRequest
from attnrewrite.ir import ops
from attnrewrite.passes.window import SlideWindow
from attnrewrite.support.progress import no_progress
from attnrewrite.verification.checks import verify_compiled
from tests.helpers import assert_close, default_dtype, in_chunks, own_logits, random_ids
from tests.plain_gpt import PlainGPT, future
from tests.tiny_models import tiny_model

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.first_cases(1)
def test_a_model_reached_through_a_closure_stays_as_it_was(fails):
    model, ids = tiny_model("llama", rope_parameters=DYNAMIC, max_position_embeddings=32), random_ids(1, 20)
    inner, expected, rope = model.model.forward, own_logits(model, ids), model.model.rotary_emb
    before = dict(vars(rope)), dict(rope._buffers)

    def wrapped(*args, **kwargs):
        result = inner(*args, **kwargs)
        if fails:
            raise ValueError("after the damage")
        return result

    model.model.forward = wrapped
    with pytest.raises(attnrewrite.UnsupportedModel) if fails else contextlib.nullcontext():
        attnrewrite.compile(model, {"buckets": {"max_length": 64}})
    del model.model.forward
    for then, now in zip(before, (vars(rope), rope._buffers), strict=True):
        assert then.keys() == now.keys() and all(now[name] is value for name, value in then.items())
    assert torch.equal(own_logits(model, ids), expected)


def test_weights_reached_through_a_closure_are_shared_not_copied():
    model, ids = PlainGPT(), random_ids(1, 20)
    inner = model.attention.forward
    model.attention.forward = lambda x: inner(x)
    fast = attnrewrite.compile(model)
    model.attention.qkv.weight.mul_(2)
    assert_close(fast(ids).logits, model(ids))


def test_threads_compile_at_once():
    models, ids = [PlainGPT(scores=lambda s, gain=gain: gain * s) for gain in (1, 2, 3)], random_ids(1, 30)
    with ThreadPoolExecutor(4) as pool:
        compiled = list(pool.map(attnrewrite.compile, [*models, models[0]]))
    for fast, model in zip(compiled, [*models, models[0]], strict=True):
        assert_close(fast(ids).logits, model(ids))


@pytest.mark.parametrize(
    "ambient",
    [
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: default_dtype(torch.bfloat16),
        lambda: default_dtype(torch.float64),
        torch.inference_mode,
    ],
    ids=["autocast", "bfloat16", "float64", "inference mode"],
)
@pytest.mark.parametrize("family", ["llama", "mpt"])
def test_the_state_around_compile_does_not_stay_in_the_graph(ambient, family):
    model, ids = tiny_model(family, num_hidden_layers=1), random_ids(1, 300)
    with ambient():
        fast = attnrewrite.compile(model, {"window": {"size": 400, "sinks": 2}})
    assert_close(in_chunks(fast, ids, [270, 1]), own_logits(model, ids))


def test_a_registered_attention_function_is_traced_as_it_is():
    def windowed(module, q, k, v, mask, scaling=None, **_):
        distance = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
        seen = (distance >= 0) & (distance < 50)
        return F.scaled_dot_product_attention(q, k, v, seen, scale=scaling, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("windowed", windowed)
    model, ids = tiny_model("llama"), random_ids(1, 80)
    model.set_attn_implementation("windowed")
    assert_close(in_chunks(attnrewrite.compile(model), ids, [60, 1]), own_logits(model, ids))


def test_a_stock_attention_function_is_replaced_by_one_that_traces():
    model = tiny_model("llama", num_hidden_layers=1)
    model.set_attn_implementation("flex_attention")
    assert len(recognize(TraceRequest(model), BUILT_IN).attentions()) == 1
    assert model.config._attn_implementation == "flex_attention"


def test_a_token_that_the_model_does_not_count_must_be_masked():
    model, ids = tiny_model("roberta"), random_ids(2, 12)
    fast, padding = attnrewrite.compile(model), model.config.pad_token_id
    ids[1, 4] = padding
    with pytest.raises(attnrewrite.InputError, match=f"token {padding} is in the input"):
        fast(ids)
    with pytest.raises(attnrewrite.InputError, match=f"token {padding} is in the input"):
        verify_compiled(fast, ids[1], None, None, no_progress)
    mask = ids != padding
    assert_close(fast(ids, mask).logits[mask], model(ids, mask).logits[mask])

    # A row that has ended is fed the same token, which harms nobody.
    prompt = random_ids(2, 5)
    generated = fast.generate(prompt, max_new_tokens=3, eos_token_id=int(own_logits(model, prompt)[0, -1].argmax()))
    assert generated[0, -2:].tolist() == [padding] * 2
    assert torch.equal(generated[1, 5:], own_logits(model, generated[1:])[0, 4:-1].argmax(-1))
    with pytest.raises(attnrewrite.InputError, match="was generated"):
        fast.generate(prompt, max_new_tokens=6, begin_suppress_tokens=list(range(1, 211)), no_repeat_ngram_size=1)


def test_a_late_change_of_the_keys_rules_out_cache_positions():
    def stream(size):
        model = PlainGPT(before=lambda x: x * (1 + (torch.arange(x.shape[1]) == 5001)[:, None]))
        return attnrewrite.compile(model, {"window": {"size": size}}).report.positions

    assert (stream(5000), stream(6000)) == ("cache", "absolute")


@pytest.mark.parametrize("plan", [{}, {"fp8": {"kv": True}}], ids=["exact", "fp8"])
def test_the_self_check_runs_the_passes_too(monkeypatch, plan):
    apply = SlideWindow.apply

    def faulty(self, program):
        apply(self, program)
        ops.update_spec(program.attentions()[0], scale=3.0)

    monkeypatch.setattr(SlideWindow, "apply", functools.wraps(apply)(faulty))
    with pytest.raises(attnrewrite.UnsupportedModel, match="logits differ"):
        attnrewrite.compile(PlainGPT(), plan | {"window": {"size": 20}})


def test_the_self_check_runs_the_graph_for_embeddings():
    model = tiny_model("llama", num_hidden_layers=1)

    def differs_when_traced(module, args, kwargs):
        if kwargs.get("inputs_embeds") is not None and torch.compiler.is_exporting():
            kwargs["inputs_embeds"] = -kwargs["inputs_embeds"]

    model.model.register_forward_pre_hook(differs_when_traced, with_kwargs=True)
    fast = attnrewrite.compile(model)
    with pytest.raises(attnrewrite.UnsupportedModel, match="logits differ"):
        fast(inputs_embeds=model.get_input_embeddings()(random_ids(1, 5)))


def row_by_row(length):
    hidden = torch.ones(length, length, dtype=torch.bool)
    for row in range(length):
        hidden[row, : row + 1] = False
    return hidden


def token_by_token(x):
    states = [x[:, 0]]
    for token in range(1, x.shape[1]):
        states.append(states[-1].tanh() + x[:, token])
    return torch.stack(states, 1)


@pytest.mark.parametrize(
    ("hooks", "cause"),
    [
        ({"hidden": row_by_row}, r"test_capture.py, line \d+ turns the length into a plain number"),
        ({"hidden": lambda n: future(int(n))}, "turns the length into a plain number"),
        ({"before": token_by_token}, "attention takes the tokens one by one"),
    ],
)
def test_a_trace_for_one_length_names_its_cause(hooks, cause):
    with pytest.raises(attnrewrite.UnsupportedModel, match=cause):
        attnrewrite.compile(PlainGPT(**hooks))


def test_a_mask_that_cannot_be_proved_holds_as_far_as_it_was_computed():
    model, ids = PlainGPT(hidden=lambda n: torch.eye(n).roll(0, 0).cumsum(0) == 0), random_ids(1, 600)
    with pytest.raises(attnrewrite.ContextOverflow, match="allows 512: past it, the model's mask may change"):
        attnrewrite.compile(model)(ids)
    assert_close(attnrewrite.compile(model, {"buckets": {"max_length": 600}})(ids).logits, model(ids))

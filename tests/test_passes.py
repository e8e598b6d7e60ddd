"""What users are promised of MaskMod, ScoreMod and Pass, on the torch backend."""

import json
from dataclasses import dataclass

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import attnrewrite
from attnrewrite import ContextOverflow, InputError, PlanError
from attnrewrite.passes import Editor, MaskMod, Operands, Pass, Phase, ScoreMod
from attnrewrite.passes.base import Section
from attnrewrite.patterns import named, op, tensor
from tests.helpers import assert_close, in_chunks, modded_logits, own_logits, random_ids, run_cli, shared_model
from tests.tiny_models import tiny_model

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("capture_each_model_once")
IDS = random_ids(2, 90)
CHUNKS = [33, 1, 1, 40, 1]
SLOPES = torch.tensor([0.9, 0.5, 0.2, 0.0])


def compiled(*passes, plan=None, family="llama"):
    return attnrewrite.compile(shared_model(family), plan, passes=passes)


def strided(b, h, q, k):
    return (q - k < 6 + h) | (k % 8 == 0)


def log_bias(score, b, h, q, k):
    return score - SLOPES[h] * torch.log1p(q - k)


def test_functions_apply_in_order_and_to_their_layers():
    doubled = ScoreMod(lambda score, b, h, q, k: 2 * score, layers=[1])
    fast = compiled(ScoreMod(log_bias), MaskMod(strided, layers=[0]), doubled)
    expected = modded_logits(shared_model("llama"), IDS, [strided, None], [log_bias, lambda *x: 2 * log_bias(*x)])
    assert_close(in_chunks(fast, IDS, CHUNKS), expected)
    assert fast.report.passes == ["gqa", "mask", "score", "score 2", "retention", "buckets", "rows"]
    assert fast.report.layers[0].mask.startswith("mask (q - k < h + 6) | (k % 8 == 0), score score - ")


def test_a_score_function_follows_the_models_cap_and_mask():
    model = tiny_model("gemma2", attn_logit_softcapping=0.5)
    model.set_attn_implementation("eager")  # In transformers 5.17, SDPA drops the cap.
    fast = attnrewrite.compile(model, passes=[ScoreMod(lambda score, b, h, q, k: 9 * score), MaskMod(strided)])
    masks = [lambda b, h, q, k: strided(b, h, q, k) & (q - k < 12), strided]
    assert_close(in_chunks(fast, IDS, CHUNKS), modded_logits(model, IDS, masks, lambda s, *_: 4.5 * (2 * s).tanh()))


def test_h_is_the_models_head_where_a_window_splits_a_layer():
    spans = torch.tensor([8, 16, 70, 400])
    fast = compiled(MaskMod(strided), ScoreMod(log_bias), plan={"window": {"size": [spans.tolist()] * 2, "sinks": 2}})
    expected = modded_logits(
        shared_model("llama"), IDS, lambda b, h, q, k: strided(b, h, q, k) & ((q - k < spans[h]) | (k < 2)), log_bias
    )
    assert_close(in_chunks(fast, IDS, CHUNKS), expected)


def test_under_cache_positions_the_functions_see_those():
    model, table = tiny_model("llama", num_hidden_layers=1), torch.randn(14, 14)
    mods = (lambda b, h, q, k: (k % 3 != 1) | (k == q)), (lambda score, b, h, q, k: score + table[q, k])
    fast = attnrewrite.compile(
        model, {"window": {"size": 10, "sinks": 4}}, passes=[MaskMod(mods[0]), ScoreMod(mods[1])]
    )
    logits = in_chunks(fast, IDS[:1], CHUNKS)
    assert fast.report.max_tokens is None
    for step in (5, 13, 14, 33, 34, 89):
        kept = [j for j in range(step + 1) if j < 4 or step - j < 10]
        assert_close(logits[0, step], modded_logits(model, IDS[:1, kept], *mods)[0, -1])


def test_flexattentions_own_helpers_and_a_query_that_sees_nothing():
    documents = torch.arange(90) // 25
    mask = and_masks(noop_mask, lambda b, h, q, k: k < q, or_masks(lambda b, h, q, k: documents[q] == documents[k]))
    expected = modded_logits(shared_model("llama"), IDS, lambda b, h, q, k: (k < q) & (q // 25 == k // 25))
    assert_close(in_chunks(compiled(MaskMod(mask)), IDS, [25, 1, 1]), expected)


def test_a_mask_that_is_a_window_needs_only_a_ring():
    by_mask = compiled(MaskMod(lambda b, h, q, k: (q - k).abs() < 20))
    by_plan = compiled(plan={"window": {"size": 20, "positions": "absolute"}})
    assert by_mask.report.to_dict(500)["cache_bytes"] == by_plan.report.to_dict(500)["cache_bytes"]
    assert_close(in_chunks(by_mask, IDS, CHUNKS), by_plan(IDS).logits)


def test_the_context_ends_with_a_table_unless_a_mask_keeps_inside_it():
    table = torch.randn(40)
    bias = ScoreMod(lambda score, b, h, q, k: score + table[q - k])
    fast = compiled(bias)
    assert fast(IDS[:, :40]).logits.isfinite().all()
    with pytest.raises(ContextOverflow, match=r"allows 40: .* past the end of axis 0 of a tensor of shape \[40\]"):
        fast(IDS[:, :41])
    assert compiled(bias, MaskMod(lambda b, h, q, k: q - k < 40)).report.max_tokens is None


def test_a_tensor_that_changes_after_compile_is_refused():
    table = torch.ones(4)
    fast = compiled(ScoreMod(lambda score, b, h, q, k: score * table.square()[h]))
    fast(IDS[:, :5], cache=(cache := fast.new_cache(2)))
    table[2] = 3
    with pytest.raises(InputError, match=r"shape \[4\] that the pass score reads has changed"):
        fast(IDS[:, :1], cache=cache)


class Editing(Pass):
    def __init__(self, change):
        self.change = change

    def apply(self, program):
        node = program.attentions()[0]
        self.change(Editor(program, node), node, Operands(node))


class NeverMatches(Pass):
    pattern = op.erf(tensor("x"))


class Late(Pass, phase=Phase.CACHE):
    pass


class Impostor(Pass, name="window"):
    pass


@dataclass(frozen=True)
class ScaleActivation(Pass, name="activation"):
    factor: float

    pattern = named("result", op.silu(tensor("x")))

    def rewrite(self, match):
        return match.emit(aten.mul.Tensor, match["result"], self.factor)


class Harmless(ScaleActivation):
    exact = True


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (MaskMod(lambda b, h, q, k: k > b), "uses b, and a row's result"),
        (ScoreMod(lambda s, b, h, q, k: s + SLOPES[b]), "uses b"),
        (ScoreMod(lambda s, b, h, q, k: torch.erf(s)), "uses erf"),
        (ScoreMod(lambda s, b, h, q, k: s.softmax(-1)), "uses _softmax"),
        (ScoreMod(lambda s, b, h, q, k: s + torch.rand(())), "rand, which draws random"),
        (ScoreMod(lambda s, b, h, q, k: s + SLOPES), r"a whole tensor of shape \[4\]"),
        (ScoreMod(lambda s, b, h, q, k: s + torch.ones(4, 9)[h]), "only some of its axes"),
        (ScoreMod(lambda s, b, h, q, k: s + SLOPES[:3][h]), "past the end of axis 0.*4 query heads"),
        (ScoreMod(lambda s, b, h, q, k: s + SLOPES[s.long()]), "cannot be shown to avoid"),
        (ScoreMod(lambda s, b, h, q, k: s + torch.zeros(2**20 + 1)[k]), "1,048,577 entries"),
        (ScoreMod(lambda s, b, h, q, k: s + torch.log(k - q)), "not finite. Check what its passes"),
        (ScoreMod(strided), "ScoreMod strided raised TypeError"),
        (MaskMod(lambda b, h, q, k: q > 3 and k > 3), "a Python branch"),
        (MaskMod(lambda b, h, q, k: q - k), "truth value is needed"),
        (MaskMod(lambda b, h, q, k: q % k == 0), "divides by zero"),
        (MaskMod(strided, layers=[2]), "a layer of the MaskMod strided is 2; use a whole number from 0 to 1"),
        (MaskMod(strided, layers=1), "Give a list of layers"),
        (strided, "is not a pass. Wrap a function"),
        (Late, "Give an instance"),
        (Late(), "phase CACHE. Use one of GRAPH, MASK, SCORE"),
        (Impostor(), "the name window is taken"),
        (NeverMatches(), "matches nothing"),
        (Harmless(2.0), "Harmless is wrong, or it should not be declared exact"),
        (Editing(lambda edit, node, _: edit.replace(edit.emit(aten.cumsum.default, node, 2))), "cumsum.*mixes tokens"),
        (Editing(lambda edit, _, x: setattr(x, "v", edit.emit(aten.slice.Tensor, x.v, 3, 0, 8))), "do not fit"),
        (Editing(lambda _, node, x: node.graph.call_function(aten.neg.default, (node,))), "with an Editor"),
        (
            Editing(lambda edit, *_: edit.program.attributes["lm_head.weight"].data[0].zero_()),
            "writes to lm_head.weight",
        ),
        (Editing(lambda _, node, x: x.values), "Editing failed: AttributeError: attention has no operand values"),
    ],
)
def test_what_cannot_be_right_is_refused(given, message):
    with pytest.raises(PlanError, match=message):
        compiled(given)


def test_unknown_phases_and_repeated_sections_are_refused():
    with pytest.raises(PlanError, match="Use a member of Phase"):
        type("Own", (Pass,), {}, phase="graph")
    with pytest.raises(PlanError, match=r"section \[window\], since that name is taken"):
        type("Own", (Section,), {}, section="window", phase=Phase.WINDOW)


def test_a_pass_with_a_pattern_on_ids_and_embeddings():
    model = tiny_model("llama")
    fast = compiled(ScaleActivation(0.5))
    for layer in model.model.layers:
        layer.mlp.up_proj.weight *= 0.5
    assert_close(in_chunks(fast, IDS, CHUNKS), own_logits(model, IDS))
    assert_close(fast(inputs_embeds=model.model.embed_tokens(IDS)).logits, own_logits(model, IDS))


def test_a_weight_that_a_pass_has_read_may_not_change():
    def scale_values(edit, _, attention):
        factor = float(edit.program.attributes["model.norm.weight"].mean())
        attention.v = edit.emit(aten.mul.Tensor, attention.v, factor)

    model = tiny_model("llama")
    fast = attnrewrite.compile(model, passes=[Editing(scale_values)])
    model.lm_head.weight *= 2
    assert fast(IDS).logits.isfinite().all()
    model.model.norm.weight *= 2
    with pytest.raises(InputError, match=r"model\.norm\.weight has other values"):
        fast(IDS)


def test_functions_are_traced_alike_in_any_mode():
    mods = [MaskMod(lambda b, h, q, k: torch.where(h > 1, q - k < 5, (k / 2).long() > 1)), ScoreMod(log_bias)]
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        fast = compiled(*mods)
    assert torch.equal(fast(IDS).logits, compiled(*mods)(IDS).logits)


def test_after_cache_positions_only_masks_and_scores_may_change():
    class LateEditing(Editing, phase=Phase.SCORE):
        pass

    class Named(MaskMod, name="strided"):
        pass

    halved = LateEditing(lambda edit, _, x: setattr(x, "q", edit.emit(aten.mul.Tensor, x.q, 0.5)))
    plan = {"window": {"size": 9, "sinks": 2}}
    with pytest.raises(PlanError, match=r"Put the pass in Phase\.GRAPH"):
        compiled(halved, plan=plan)
    assert "strided" in compiled(Named(strided), plan=plan).report.passes


def test_a_pass_that_reads_positions_makes_them_absolute():
    def place_values(edit, _, attention):
        positions = edit.reshape(edit.program.input("positions"), [*attention.v.meta["val"].shape[2:3], 1])
        attention.v = edit.emit(aten.add.Tensor, attention.v, positions)

    assert compiled(Editing(place_values), plan={"window": {"size": 9}}).report.positions == "absolute"


@pytest.mark.parametrize(
    ("make", "one", "other"),
    [(ScaleActivation, 1.0, 1.00001), (lambda n: MaskMod(lambda b, h, q, k: k != n), 200, 201)],
)
def test_a_saved_cache_opens_only_under_equal_passes(tmp_path, make, one, other):
    fast = compiled(make(one))
    fast(IDS[:, :9], cache=(cache := fast.new_cache(2)))
    cache.save(path := tmp_path / "cache.safetensors")
    again = compiled(make(one))
    assert torch.equal(again(IDS[:, 9:], cache=again.load_cache(path)).logits, fast(IDS[:, 9:], cache=cache).logits)
    for unlike in (compiled(), compiled(make(other))):
        with pytest.raises(InputError, match="plan"):
            unlike.load_cache(path)


def test_verify_and_calibrate_take_passes(tmp_path):
    model, passes = shared_model("llama"), [MaskMod(strided), ScoreMod(log_bias)]
    result = attnrewrite.verify(model, passes=passes, length=40)
    assert result.ok and not result.cost.exact_plan and result.cost.kl > 1e-3
    assert attnrewrite.verify(model, passes=[Harmless(1.0)], length=20).cost.exact_plan

    def measured(passes):
        attnrewrite.calibrate(model, IDS[:1], tmp_path / "scales.json", passes=passes)
        return json.loads((tmp_path / "scales.json").read_text())["layers"]

    with_passes, without = measured(passes), measured([])
    assert with_passes[0]["k"] == without[0]["k"] and with_passes[1]["k"] != without[1]["k"]


def test_the_command_line_takes_a_file_of_passes(model_folder, tmp_path):
    file = tmp_path / "own.py"
    text = "from attnrewrite.passes import MaskMod\r\npasses = [MaskMod(lambda b, h, q, k: k % 2 == 0)]\r\n"
    file.write_bytes(text.encode("utf-8-sig"))
    shown = json.loads(run_cli("inspect", model_folder, "--passes", file, "--mask", "--length", 4, "--json").out)
    assert shown["layers"][0]["mask"] == "mask k % 2 == 0" and shown["mask"][-1].endswith("██··██··")
    for content, message in (("x = 1", "defines no `passes`"), ("passes = 1", "Give a list"), ("1 +", "SyntaxError")):
        file.write_text(content)
        outcome = run_cli("generate", model_folder, "--passes", file, "--prompt", "Hi")
        assert outcome.code and message in " ".join(outcome.err.split())

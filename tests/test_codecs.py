"""A user's codec and section, FP8 on a latent, and a mask that decides what a cache keeps."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import attnrewrite
from attnrewrite import InputError, Plan, PlanError
from attnrewrite.passes import Codec, Encode, MaskMod, Section
from attnrewrite.passes.base import SECTIONS
from attnrewrite.plan.precision import LayerFp8
from examples.own_codec import Bell, BellSection
from tests.helpers import assert_close, in_chunks, modded_logits, random_ids, shared_model, through_fp8
from tests.single_layer import dense, make_spec, with_latent
from tests.test_kv import TRITON, expected, inputs, run

pytestmark = pytest.mark.usefixtures("capture_each_model_once")
CASES = {
    "all tokens": (make_spec(), 0),
    "ring, exact tokens": (make_spec(sinks=2, span=50, softcap=5.0), 12),
    "plain window, exact tokens": (make_spec(sinks=2, span=50), 12),
    "latent": (with_latent(make_spec(4, 4, 24, 16, span=70), 40, 8), 0),
}


def on_the_bell(x):
    levels = 1.45 * torch.distributions.Normal(0, 1).icdf((torch.arange(16.0) + 0.5) / 16).double()
    size = x.double().norm(dim=-1, keepdim=True) / x.shape[-1] ** 0.5
    return (levels[((x / size)[..., None] - levels).abs().argmin(-1)] * size).float()


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        *(("torch", case) for case in CASES),
        *((backend, "ring, exact tokens") for backend in ("reference", "c++")),
        ("c++", "plain window, exact tokens"),
        pytest.param("triton", "ring, exact tokens", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.usefixtures("only_our_kernels")
def test_a_codec_that_no_kernel_knows_matches_its_formula(backend, case):
    spec, recent = CASES[case]
    qkv, kv = inputs(spec, 2) + 1 / 64, Encode(Bell(), recent, rotate=True)  # No channel then lies between two levels.
    qkv[..., ::16] += 1 / 128
    wanted = expected(spec, kv, qkv, rounding=on_the_bell)
    assert_close(run(backend, spec, qkv, kv=kv), wanted, 2e-5)
    assert (wanted - dense(spec, qkv)).abs().max() > 0.05, "rounding must show"


@pytest.mark.parametrize("backend", ["torch", "c++", TRITON])
@pytest.mark.usefixtures("only_our_kernels")
def test_a_latent_in_fp8_matches_its_formula(backend):
    spec = CASES["latent"][0]
    q, *stored = inputs(spec).split([4 * 24, 40, 8], -1)
    wanted = dense(spec, torch.cat([q, *map(through_fp8, stored)], -1))
    assert_close(run(backend, spec, inputs(spec), fp8=LayerFp8()), wanted, 2e-5)


def test_a_section_is_a_table_of_the_plan(tmp_path):
    plan = Plan(bell={"exact": 8}, window={"size": 20})
    assert plan.bell == BellSection(8) and Plan().bell is None
    assert plan.to_dict() == {"bell": {"exact": 8}, "window": {"size": 20}}
    plan.save(tmp_path / "plan.toml")
    assert Plan.load(tmp_path / "plan.toml") == plan
    for wrong, message in [
        ({"bell": {"exakt": 1}}, "Did you mean bell.exact"),
        ({"bel": {}}, "Did you mean bell"),
        ({"bell": {}, "kv": {"format": "int8"}}, r"both \[bell\] and \[kv\]"),
        ({"sections": {}}, "no key sections"),
    ]:
        with pytest.raises(PlanError, match=message):
            Plan.load(wrong)
    for name in ("window", "fuse", "Two words"):
        with pytest.raises(PlanError, match="name"):
            type("Own", (Section,), {}, section=name)


def test_an_installed_section_is_loaded_when_a_plan_names_it(monkeypatch):
    def load():
        @dataclass(frozen=True)
        class Late(Section, section="late"):
            size: int

            def choose_passes(self, planning):
                return 1 / self.size

    monkeypatch.setattr("attnrewrite.plan.plan.entry_points", lambda group: [SimpleNamespace(name="late", load=load)])
    with pytest.raises(PlanError, match="Did you mean late"):
        Plan.load({"lat": {}})
    assert "late" not in SECTIONS
    with pytest.raises(PlanError, match=r"late\.size is missing"):
        Plan.load({"late": {}})
    with pytest.raises(PlanError, match=r"the section \[late\] failed: ZeroDivisionError"):
        attnrewrite.compile(shared_model("llama"), {"late": {"size": 0}})
    del SECTIONS["late"]


class Made(Codec):
    def __init__(self, encode, decode=lambda x: x):
        self.encode, self.decode = encode, decode


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        (Codec(), "needs an encode method"),
        (Made(lambda x: [x / x.abs().max().clamp(min=1)]), "another result alone"),
        (Made(lambda x: [x + torch.rand_like(x)]), "another result alone"),
        (Made(lambda x: [x, x.amax(-1)], lambda x, _: x), "keep all axes but the last"),
        (Made(lambda x: [x.long()]), "one of the dtypes"),
        (Made(lambda x: [x[..., :3]]), r"as \[2, 3, 4, 3\]"),
        (Made(lambda x: [x / x.norm(dim=-1, keepdim=True)]), "NaN or infinity"),
    ],
)
def test_a_faulty_codec_is_refused_by_name(codec, message):
    with pytest.raises(PlanError, match=f"the codec {type(codec).__name__} .*{message}"):
        attnrewrite.compile(shared_model("llama"), passes=[Encode(codec)])


@pytest.mark.parametrize("plan", ["int8", "fp8"])
def test_a_layer_has_one_format(plan):
    with pytest.raises(PlanError, match="two cache formats"):
        attnrewrite.compile(shared_model("llama"), plan, passes=[Encode(Bell())])


def test_a_saved_cache_opens_only_under_a_codec_that_computes_the_same(tmp_path):
    def compiled(factor):
        codec = Made(lambda x: [x.mul_(factor).half()], lambda x: x.div_(factor))  # Both write to what they are given.
        return attnrewrite.compile(shared_model("llama"), passes=[Encode(codec)])

    fast, ids, path = compiled(2), random_ids(1, 30), tmp_path / "cache"
    fast(ids[:, :20]).past_key_values.save(path)
    again = compiled(2)
    assert_close(again(ids[:, 20:], cache=again.load_cache(path)).logits, fast(ids).logits[:, 20:], 2e-3)
    with pytest.raises(InputError, match="another plan"):
        compiled(3).load_cache(path)


def test_a_mask_with_sinks_keeps_only_what_it_can_see():
    def mask(b, h, q, k):
        return (q - k < 50) | (k < 4)

    model, ids = shared_model("llama"), random_ids(1, 300)
    fast = attnrewrite.compile(model, passes=[MaskMod(mask)])
    assert_close(in_chunks(fast, ids, [3, 1, 100, 1, 1, 70]), modded_logits(model, ids, mask_mod=mask))
    assert fast(ids).past_key_values.nbytes == 64 * 2 * 2 * 2 * 16 * 4

"""A program goes to a file and comes back whole. A file that is not what we wrote is refused before anything runs."""

import json
import math
from dataclasses import dataclass, fields, replace
from functools import cache

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from attnrewrite import InputError, Plan
from attnrewrite.analysis.recognize import all_rules
from attnrewrite.backends.torch import TorchBackend
from attnrewrite.ir import serialisation
from attnrewrite.ir.encoding import NotSerialisable
from attnrewrite.ir.program import Program
from attnrewrite.ir.serialisation import load_program, save_program
from attnrewrite.plan.planner import plan_model
from attnrewrite.runtime.runner import Runner
from tests.helpers import assert_close, own_logits, random_ids, shared_model
from tests.tiny_models import tiny_model

PLANS = {"llama": {"window": {"size": 9, "sinks": 2}, "fp8": {"attention": True}}, "mixtral": {}, "bloom": {}}
IDS = random_ids(2, 30)


@cache
def planned(family):
    return plan_model(shared_model(family), Plan.load(PLANS[family]), all_rules(()))


def logits(program):
    runner = Runner(program, TorchBackend(), Plan().buckets)
    cache = runner.new_cache(len(IDS))
    return torch.cat([runner(chunk, None, cache) for chunk in IDS.tensor_split([20, 21], 1)], 1)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "program.safetensors"


def saved(family, file, **changes):
    save_program(replace(planned(family).program, **changes), shared_model(family), file)
    return file


@pytest.mark.parametrize("family", PLANS)
def test_a_loaded_program_gives_the_same_logits(family, file):
    program = planned(family).program
    model = tiny_model(family)
    loaded = load_program(saved(family, file), model)
    assert torch.equal(logits(loaded), logits(program))
    assert loaded.module().code == program.module().code
    for field in fields(Program):
        if field.name not in ("graph", "attributes"):
            assert repr(getattr(loaded, field.name)) == repr(getattr(program, field.name))
    for old, new in zip(program.graph.nodes, loaded.graph.nodes, strict=True):
        assert {key: repr(x) for key, x in new.meta.items()} == {key: repr(x) for key, x in old.meta.items()}
    weights = {id(x) for x in loaded.attributes.values() if isinstance(x, nn.Parameter)}
    assert weights == set(map(id, model.parameters()))


@pytest.mark.parametrize("family", PLANS)
def test_no_stage_keeps_meaning_in_meta(family):
    for stage in planned(family).stages.values():
        assert {key for node in stage.graph.nodes for key in node.meta} == {"val", "varies", "module"}


def test_an_early_stage_follows_the_weights_of_the_model_that_it_is_loaded_for(file):
    other = tiny_model("llama", seed=1)
    save_program(planned("llama").found, shared_model("llama"), file)
    module = load_program(file, other).module()
    assert_close(module(IDS[:1], torch.arange(IDS.shape[1])), own_logits(other, IDS[:1]))


def test_a_rank_takes_its_part_of_each_weight(file, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    program = plan_model(shared_model("llama"), Plan.load({"parallel": {"tensor": 2}}), all_rules(()), rank=1).program
    save_program(program, shared_model("llama"), file)
    doubled = tiny_model("llama")
    for weight in doubled.parameters():
        weight.data *= 2
    loaded = load_program(file, doubled)
    assert program.parts and loaded.parts == program.parts
    assert all(torch.equal(loaded.attributes[name], 2 * program.attributes[name]) for name in program.parts)


def test_constants_of_any_dtype_come_back_and_stay_shared(file):
    counter = torch.tensor(3)
    constants = {
        "a": counter,
        "b": counter,
        "c": torch.randn(2, 3, dtype=torch.complex128).T,
        "d": torch.ones(3).to(torch.float8_e4m3fn),
        "e": torch.tensor([True, False]),
        "f": torch.zeros(0, 2),
        "g": (math.inf, 1j, torch.strided),
    }
    saved("bloom", file, attributes=planned("bloom").program.attributes | constants)
    loaded = load_program(file, shared_model("bloom")).attributes
    assert loaded["a"] is loaded["b"] and loaded["g"] == constants.pop("g")
    torch.testing.assert_close({name: loaded[name] for name in constants}, constants, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: shared_model("llama"), "has no weight"),
        (lambda: tiny_model("bloom").half(), "was torch.float32 .* it is torch.float16"),
        (lambda: tiny_model("bloom", tie_word_embeddings=False), "was tied to"),
        (lambda: tiny_model("bloom", seed=1), "decided by the values of transformer.ln_f.weight"),
    ],
)
def test_another_model_is_refused(other, message, file):
    saved("bloom", file, consulted=(shared_model("bloom").transformer.ln_f.weight,))
    load_program(file, shared_model("bloom"))
    with pytest.raises(InputError, match=f"belongs to another model: .*{message}"):
        load_program(file, other())


def test_what_a_file_cannot_hold_is_refused(file):
    @dataclass
    class Wider(Program):
        extra: range = range(3)

    def refused(message, program, model=None):
        with pytest.raises(NotSerialisable, match=message):
            save_program(program, model or shared_model("bloom"), file)

    program = planned("bloom").program
    refused("cannot hold a range", Wider(**vars(program)))
    refused("opaque module opaque.mlp", replace(program, attributes={"opaque.mlp": nn.ReLU()}))
    refused("is not this model's", program, tiny_model("bloom"))
    for name, value, message in [
        ("meta", {"hint": 1}, "keeps hint in its meta"),
        ("args", (slice(1),), "cannot hold a slice"),
        ("target", print, "not a registered op"),
    ]:
        changed = program.copy()
        setattr(changed.logits, name, value)
        refused(message, changed)
    assert not file.exists()


def rewrite(file, change):
    with safe_open(file, "pt") as opened:
        header = opened.metadata()
        stored = {key: opened.get_tensor(key).clone() for key in opened.keys()}  # noqa: SIM118
    save_file(stored, file, header | change(header["program"], stored))


CODE = "x = print('ran') #"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"name":"input_ids"', f'"name":"{CODE}"', "not a plain name"),
        ('"target":"input_ids"', f'"target":"{CODE}"', "not a plain name"),
        ('"target":"input_ids"', '"target":"torch"', "cannot be called torch"),
        ('"target":"lm_head.weight"', f'"target":"{CODE}"', "not a plain path"),
        ('"target":"lm_head.weight"', '"target":"training"', "has no tensor training"),
        ('["lm_head.weight",', '["__class__.forward",', "not a plain path"),
        ('"op":"call_function"', '"op":"call_method"', "no nodes of the kind"),
        ("aten.linear.default", "builtins.print.default", "not a registered op"),
        ("aten.linear.default", "aten.linear.op", "not a registered op"),
        ("aten.linear.default", "aten.from_file.default", "not a registered op"),
        ("aten.linear.default", "attrgetter", "not a registered op"),
        ('"kwargs":{"', f'"kwargs":{{"{CODE}":1,"', "takes no"),
        (r"\"heads\":4", rf"\"heads\":\"{CODE}\"", "AttentionSpec.heads is not of type"),
        ('"half"', f'"{CODE}"', "not a plain name"),
        ('["traced_length",20]', '["traced_length","20"]', "traced_length is not of type"),
        ('["traced_length",20]', '["colour",20]', "differs from ours in the fields"),
        ('{"node":0}', '{"node":9999}', "9999"),
    ],
)
def test_an_edited_file_is_refused(old, new, message, file):
    def change(text, stored):
        assert old in text
        text = json.dumps(json.loads(text.replace(old, new, 1)))
        return {"program": text, "checksum": serialisation.FORMAT.checksum({"program": text}, stored)}

    rewrite(saved("llama", file), change)
    with pytest.raises(InputError, match=f"cannot be loaded: .*{message}"):
        load_program(file, shared_model("llama"))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: rewrite(file, lambda *_: {"version": "2"}), "has format version 2"),
        (lambda file: rewrite(file, lambda *_: {"format": "pt"}), "is not a saved program"),
        (lambda file: rewrite(file, lambda text, _: {"program": text + " "}), "checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\xa5"), "checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:-1]), "cut off"),
        (lambda file: file.unlink(), "cannot read"),
    ],
)
def test_a_damaged_file_is_refused(spoil, message, file):
    spoil(saved("llama", file))
    with pytest.raises(InputError, match=message):
        load_program(file, shared_model("llama"))

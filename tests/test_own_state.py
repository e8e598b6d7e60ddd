"""What a model's own code reads and writes outside its modules: it is watched, traced again, or refused."""

import collections
import dataclasses
import functools
import importlib
import inspect
import os
import sys
import time
import types
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AttentionInterface, PretrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama
from transformers.models.mixtral import modeling_mixtral
from transformers.models.qwen3_next import modeling_qwen3_next
from transformers.utils import is_flash_attn_2_available

import attnrewrite
from attnrewrite import InputError, UnsupportedModel
from attnrewrite.capture.reachable import Reachable
from attnrewrite.hf.internals import undecorated
from attnrewrite.support.libraries import runs_library_code
from tests.helpers import assert_close, own_logits, random_ids
from tests.plain_gpt import PlainGPT
from tests.tiny_hybrids import tiny_hybrid
from tests.tiny_models import tiny_model
from tests.tiny_vlms import IMAGE, image_inputs, tiny_vlm

IDS = random_ids(1, 20)
STRENGTH = 1
SETTINGS = types.ModuleType("settings")
RECORDED = []


def by_partial(patch):
    held = {"strength": 1}
    return functools.partial(lambda own: own["strength"], held), lambda: held.update(strength=2)


def by_default(patch):
    held = collections.deque([1])
    return lambda own=held: own[0], lambda: held.appendleft(2)


def by_slots(patch):
    held = dataclasses.make_dataclass("Held", ["strength"], slots=True)(1)
    return lambda: held.strength, lambda: setattr(held, "strength", 2)


def by_class(patch):
    class Steering:
        strength = 1

        def __call__(self):
            return self.helper()

        def helper(self):
            return STRENGTH * self.strength

    return Steering(), lambda: patch.setitem(globals(), "STRENGTH", 2)


def by_constructor(patch):
    class Steering:
        def __init__(self):
            self.strength = STRENGTH

    earlier = Steering()
    return (lambda own=earlier: (own, Steering())[1].strength), lambda: patch.setitem(globals(), "STRENGTH", 2)


def by_new_module(patch):
    class Steering(nn.Module):
        def __init__(self):
            super().__init__()
            self.strength = STRENGTH

    return lambda: Steering().strength, lambda: patch.setitem(globals(), "STRENGTH", 2)


def by_new_object(patch):
    class Steering:
        def __new__(cls):
            return STRENGTH

    return lambda: Steering(), lambda: patch.setitem(globals(), "STRENGTH", 2)


def by_computed_name(patch):
    return lambda: getattr(SETTINGS, "x".join("ab"), 1), lambda: patch.setattr(SETTINGS, "axb", 2, raising=False)


def deep_inside(patch):
    held = inner = {}
    for _ in range(9):
        inner = inner.setdefault("more", {"strength": 1})

    def read(part):
        return read(part["more"]) if "more" in part else part["strength"]

    return lambda: read(held), lambda: inner.update(strength=2)


def by_environment(patch):
    return lambda: int(os.getenv("STRENGTH", "1")), lambda: patch.setenv("STRENGTH", "2")


def by_array(patch):
    held = np.ones(1)
    return lambda: float(held[0]), lambda: held.fill(2)


def by_cached_function(patch):
    held = {"strength": 1}
    read = functools.cache(lambda: held["strength"])
    return read, lambda: (held.update(strength=2), read.cache_clear())


def by_record(patch):
    held = [time.gmtime(1)]
    return lambda: held[0].tm_sec, lambda: held.insert(0, time.gmtime(2))


def by_proxy(patch):
    held = nn.Identity()
    held.strength, proxy = 1, weakref.proxy(held)
    return lambda: proxy.strength, lambda: setattr(held, "strength", 2)


def by_class_without_a_home(patch):
    held = type("Held", (), {"__module__": property(), "strength": 1})()  # As Cython's metaclass has it.
    return lambda: held.strength, lambda: setattr(held, "strength", 2)


def by_import(patch):
    def read():
        from os import environ

        return int(environ.get("STRENGTH", "1"))

    return read, lambda: patch.setenv("STRENGTH", "2")


WATCHED = by_partial, by_default, by_slots, by_class, by_computed_name, deep_inside
WATCHED += by_constructor, by_new_module, by_new_object, by_class_without_a_home
UNSEEN = by_environment, by_array, by_cached_function, by_record, by_proxy, by_import


@pytest.mark.parametrize("setting", WATCHED + UNSEEN)
def test_a_hook_is_retuned(setting, monkeypatch):
    model, (read, retune) = PlainGPT(), setting(monkeypatch)
    model.attention.register_forward_hook(lambda *call: call[2] * read())
    fast = attnrewrite.compile(model)
    assert any("traced again for each prompt" in note for note in fast.report.notes) == (setting in UNSEEN)
    assert_close(fast(IDS).logits, model(IDS))
    retune()
    with pytest.raises(InputError, match="changed since it was compiled"):
        fast(IDS)
    assert_close(attnrewrite.compile(model)(IDS).logits, model(IDS))


def test_neither_a_constructor_that_has_run_nor_a_librarys_cached_function_costs_a_trace():
    class Config(PretrainedConfig):
        def __init__(self):
            super().__init__()

    class Published(PlainGPT):
        config_class = Config

        def __init__(self):
            super().__init__()
            self.strength = int(os.getenv("STRENGTH", "1"))

        def forward(self, idx):
            return super().forward(idx) * (self.strength + is_flash_attn_2_available())

    found = Reachable(Published())
    assert found.has_own_code and not found.unseen


def test_a_package_is_looked_into_only_if_the_model_holds_a_part_of_it(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    source = "from sys import modules\nKEPT = []\ndef hook(*call):\n    return call[2] if KEPT and modules else None\n"
    (folder / "steering.py").write_text(source)
    monkeypatch.syspath_prepend(folder)
    package = importlib.import_module("steering")
    hooks = {package.hook: True, torch.no_grad()(package.hook): True, lambda *call: package.hook(*call): False}
    for hook, is_held in hooks.items():
        found = Reachable(hook)
        holders = set(map(id, found.holders))
        assert found.has_own_code and found.unseen and id(sys.modules) not in holders
        assert (id(package.KEPT) in holders) == is_held


def test_a_registered_function_and_a_patched_one_are_watched(monkeypatch):
    def attend(module, q, *args, **kwargs):
        return sdpa_attention_forward(module, q * STRENGTH, *args, **kwargs)

    AttentionInterface.register("steered", attend)
    fast = attnrewrite.compile(tiny_model("llama", num_hidden_layers=1, attn_implementation="steered"))
    with mock.patch.dict(globals(), STRENGTH=2), pytest.raises(InputError, match="STRENGTH"):
        fast(IDS)
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda x: x)
    with pytest.raises(InputError, match="rotate_half"):
        fast(IDS)


@pytest.mark.parametrize("build", [lambda: tiny_model("gpt2"), lambda: tiny_hybrid("bamba"), lambda: tiny_vlm("llava")])
def test_a_librarys_model_has_no_own_code_whatever_lies_unread_on_it(build):
    model = build()
    model.counter = iter(range(5))
    found = Reachable(model)
    assert not found.has_own_code and not found.unseen


class Recorder:
    def __init__(self):
        self.kept = {}

    def keep(self, module, inputs, result):
        self.kept["latest"] = result
        return result + 1


@pytest.mark.parametrize("way", ["closure", "method", "global", "file", "forward"])
def test_code_that_records_is_refused_and_its_records_stay(way, tmp_path):
    model, recorder, kept = PlainGPT(), Recorder(), {"latest": "earlier"}
    hooks = {
        "closure": lambda *call: kept.update(latest=call[2]),
        "method": recorder.keep,
        "global": lambda *call: RECORDED.append(call[2]),
        "file": lambda *call: call[2].numpy().tofile(tmp_path / "activations"),
    }
    if way == "forward":
        model.mlp.forward = lambda x: RECORDED.append(x) or x
    else:
        model.attention.register_forward_hook(hooks[way])
    with pytest.raises(UnsupportedModel, match="To record activations, run the original"):
        attnrewrite.compile(model)
    assert (kept, recorder.kept, RECORDED) == ({"latest": "earlier"}, {}, [])


def test_a_hook_that_is_switched_off_or_writes_in_place_is_kept():
    def steer(module, inputs, result):
        result[..., 0] += 1

    model = PlainGPT()
    model.attention.register_forward_hook(lambda *call: 2 * call[2] if STRENGTH > 1 else None)
    model.attention.register_forward_hook(steer)
    assert_close(attnrewrite.compile(model)(IDS).logits, model(IDS))


def test_what_images_change_inside_a_layer_is_refused_even_if_it_is_undone_afterwards():
    model, noted = tiny_vlm("llava"), {"image": None}

    def note(_, args, given):
        if given.get("pixel_values") is not None:
            noted["image"] = (given["input_ids"] == IMAGE)[..., None]

    model.model.register_forward_pre_hook(note, with_kwargs=True)
    model.model.register_forward_hook(lambda *_: noted.update(image=None))
    values = model.model.language_model.layers[0].self_attn.v_proj
    values.register_forward_hook(lambda _, args, v: v if noted["image"] is None else v * (1 + noted["image"]))
    fast = attnrewrite.compile(model)
    with pytest.raises(UnsupportedModel, match=r"they change noted\.image inside the layers"):
        fast(**image_inputs("llava"))
    assert noted == {"image": None}


def edited(home, name, old, new):
    source, names = inspect.getsource(inspect.unwrap(getattr(home, name))), dict(vars(home))
    assert source.count(old) == 1
    exec(source.replace(old, new), names)
    return mock.patch.object(home, name, names[name])


def test_an_edited_loop_over_experts_is_not_replaced():
    where = "torch.where(expert_mask[expert_idx])"
    with edited(modeling_mixtral, "MixtralExperts", where, f"(x[:48] for x in {where})"):
        model = tiny_model("mixtral", num_hidden_layers=1, experts_implementation="eager")
        with pytest.raises(UnsupportedModel, match="another result among other tokens"):
            attnrewrite.compile(model)


@pytest.mark.parametrize("trained", [256, 9999])
def test_an_edited_scan_is_tried_as_far_as_it_will_run(trained):
    stock = undecorated(modeling_qwen3_next.torch_chunk_gated_delta_rule)

    @functools.wraps(stock)
    def stretched(query, key, value, g, **rest):
        return stock(query, key, value, g=g * min(1, trained / g.shape[1]), **rest)

    assert runs_library_code(stock) and not runs_library_code(stretched)
    with mock.patch.object(modeling_qwen3_next, "torch_chunk_gated_delta_rule", stretched):
        model = tiny_hybrid("qwen3_next")
        if trained < 4096:
            with pytest.raises(UnsupportedModel, match="on random inputs of 4,096 tokens"):
                attnrewrite.compile(model)
        else:
            fast = attnrewrite.compile(model)
            assert fast.report.max_tokens == 4096
            assert_close(fast(IDS).logits, own_logits(model, IDS))

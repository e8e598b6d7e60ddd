"""A second start traces nothing, and anything that could change a trace makes it a first start again."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch import nn
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama

import attnrewrite
from attnrewrite.capture.description import Indescribable, digest_of
from attnrewrite.disk_cache import Entry
from attnrewrite.ir import ops
from attnrewrite.ir.serialisation import load_program, save_program
from attnrewrite.model import parts_of
from tests.helpers import assert_close, own_logits, random_ids
from tests.tiny_models import tiny_model

WINDOW = 5000
"""A global that only a long input would show."""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_DISK_CACHE", str(tmp_path / "kept"))
    return tmp_path / "kept"


def llama(**overrides):
    return tiny_model("llama", num_hidden_layers=1, **overrides)


def is_recalled(model, plan=None):
    fast, ids = attnrewrite.compile(model, plan), random_ids(1, 9)
    assert_close(fast(ids).logits, own_logits(model, ids))
    return parts_of(fast).planned.is_recalled


def test_the_graph_serves_other_weights_and_other_plans(folder):
    assert [is_recalled(llama()), is_recalled(llama(seed=1), {"window": {"size": 99}})] == [False, True]


def limited(x):
    return x * (x.shape[1] < WINDOW)


class Limited(nn.Module):
    def forward(self, x):
        return limited(x)


CHANGES = {
    "config": lambda model, patch: patch.setattr(model.config, "sliding_window", 4096, raising=False),
    "attribute": lambda model, patch: patch.setattr(model.model.layers[0].self_attn, "scaling", 0.3),
    "dtype": lambda model, patch: model.lm_head.double(),
    "buffer": lambda model, patch: model.model.rotary_emb.inv_freq[-1:].mul_(1.001),
    "tie": lambda model, patch: patch.setattr(model.lm_head, "weight", model.model.embed_tokens.weight),
    "hook": lambda model, patch: model.model.register_forward_hook(lambda *_: None),
    "method": lambda model, patch: patch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x),
    "function": lambda model, patch: patch.setattr(modeling_llama, "rotate_half", modeling_cohere.rotate_half),
    "torch": lambda model, patch: patch.setattr(nn.functional, "silu", lambda x, inplace=False: x),
    "shared code": lambda model, patch: patch.setattr("transformers.masking_utils.causal_mask_function", limited),
    "own global": lambda model, patch: patch.setitem(globals(), "WINDOW", 6000),
    "own function": lambda model, patch: patch.setitem(globals(), "limited", lambda x: x),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_key_covers(change, monkeypatch):
    model, alike = llama(), llama(seed=1)
    model.model.norm, alike.model.norm = Limited(), Limited()
    before = digest_of(model)
    assert digest_of(alike) == before
    CHANGES[change](model, monkeypatch)
    assert digest_of(model) != before


def test_what_cannot_be_keyed_is_not_kept(folder):
    model = llama()
    model.model.counter = iter(range(5))
    with pytest.raises(Indescribable):
        digest_of(model)
    assert not is_recalled(model) and not any(folder.iterdir())


def with_another_scale(path):
    program = load_program(path, model := llama())
    ops.update_spec(program.attentions()[0], scale=2.0)
    save_program(program, model, path)


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(path.read_bytes()[:-9]), with_another_scale])
def test_a_graph_that_is_cut_off_or_wrong_is_traced_again(folder, harm):
    is_recalled(llama())
    harm(*folder.iterdir())
    assert [is_recalled(llama()), is_recalled(llama())] == [False, True]


def test_an_entry_is_whole_or_absent_while_others_write_it(folder):
    contents, together = [bytes([writer]) * 2**18 for writer in range(4)], threading.Barrier(4)

    def write_and_read(content):
        together.wait()
        return {Entry("kernel", "key").write(content) or Entry("kernel", "key").read() for _ in range(10)}

    with ThreadPoolExecutor(4) as pool:
        assert set().union(*pool.map(write_and_read, contents)) <= set(contents)
    (path,) = folder.iterdir()
    path.write_bytes(b"x" + path.read_bytes()[1:])
    assert Entry("kernel", "key").read() is None


def test_the_entries_used_longest_ago_make_room_and_other_files_stay(folder, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_DISK_CACHE_BYTES", "2500")
    entries = [Entry("kernel", number) for number in range(3)]
    (folder / "notes.txt").write_bytes(bytes(9999))
    for age, entry in enumerate(entries[:2]):
        entry.write(bytes(1000))
        os.utime(entry.path, (age, age))
    entries[0].read()
    entries[2].write(bytes(1000))
    assert [bool(entry.read()) for entry in entries] == [True, False, True] and (folder / "notes.txt").exists()


def test_it_can_be_turned_off_and_shuns_a_folder_that_anyone_may_write(folder, monkeypatch):
    folder.mkdir()
    folder.chmod(0o777)
    assert Entry("kernel").path is None
    monkeypatch.setenv("ATTNREWRITE_DISK_CACHE", "off")
    assert Entry("kernel").path is None

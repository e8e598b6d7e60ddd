"""A second start of a command traces nothing, and only where nothing but the config can have decided the graph."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnrewrite
from attnrewrite.ir import ops
from attnrewrite.ir.serialisation import load_program, save_program
from attnrewrite.model import parts_of
from attnrewrite.support import disk_cache
from attnrewrite.support.disk_cache import Entry
from tests.helpers import assert_close, own_logits, random_ids, run_cli
from tests.plain_gpt import PlainGPT, future
from tests.tiny_models import tiny_model


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_DISK_CACHE", str(tmp_path / "kept"))
    return tmp_path / "kept"


def llama(**overrides):
    return tiny_model("llama", num_hidden_layers=1, **overrides)


def is_recalled(model, plan=None):
    """As under the command line."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk_cache, "knows_all_code", True)
        fast, ids = attnrewrite.compile(model, plan), random_ids(1, 9)
    assert_close(fast(ids).logits, own_logits(model, ids))
    return parts_of(fast).planned.is_recalled


def test_the_graph_serves_other_weights_and_other_plans(folder):
    assert [is_recalled(llama()), is_recalled(llama(seed=1), {"window": {"size": 99}})] == [False, True]


def test_the_key_covers_the_config_the_buffers_and_the_libraries_settings(folder, monkeypatch):
    is_recalled(llama())
    (other := llama()).model.rotary_emb.inv_freq[-1:].mul_(1.001)
    assert not is_recalled(other) and not is_recalled(llama(max_position_embeddings=5000))
    import setuptools  # As building a kernel does.

    monkeypatch.syspath_prepend(f"{setuptools.__path__[0]}/_vendor")
    assert is_recalled(llama())
    monkeypatch.setenv("TRANSFORMERS_ANY_SETTING", "1")
    assert not is_recalled(llama())


def test_a_program_gets_no_graph_from_the_disk(folder, monkeypatch):
    def hidden(length):
        return future(length) | (torch.arange(length)[:, None] - torch.arange(length) >= int(os.environ["KEEP"]))

    for keep in ("32", "64"):
        monkeypatch.setenv("KEEP", keep)
        model, ids = PlainGPT(hidden=hidden), random_ids(1, 100)
        assert_close(attnrewrite.compile(model)(ids).logits, model(ids))
    assert not list(folder.glob("*.program"))


def test_only_a_command_that_has_run_no_other_code_keeps_its_graph(folder, model_folder, tmp_path):
    (passes := tmp_path / "own.py").write_text("passes = []")
    command = [sys.executable, "-m", "attnrewrite", "inspect", model_folder]
    assert run_cli(*command[3:]).code == 0  # This process is a program's.
    subprocess.run([*command, "--passes", passes], check=True, capture_output=True)
    assert not list(folder.glob("*.program"))
    subprocess.run(command, check=True, capture_output=True)
    assert len(list(folder.glob("*.program"))) == 1


def with_another_scale(path):
    program = load_program(path, model := llama())
    ops.update_spec(program.attentions()[0], scale=2.0)
    save_program(program, model, path)


@pytest.mark.parametrize("harm", [lambda path: path.write_bytes(path.read_bytes()[:-9]), with_another_scale])
def test_a_graph_that_is_cut_off_or_wrong_is_traced_again(folder, harm):
    is_recalled(llama())
    harm(*folder.glob("*.program"))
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

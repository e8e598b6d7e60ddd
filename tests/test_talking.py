"""`attnrewrite chat` in a real pseudo-terminal, and saved chats."""

import json
import os
import re
import shutil
import signal
import sys
from functools import partial

import pexpect
import pytest
from transformers import GenerationConfig

import attnrewrite
from attnrewrite import InputError
from attnrewrite.cache.storage import notes_in
from attnrewrite.chat.conversation import Chat, Template, load_chat, save_chat
from tests.data import released
from tests.helpers import ROOT, byte_tokenizer, run_cli, shared_model

UP, BEGIN_PASTE, END_PASTE = "\x1b[A", "\x1b[200~", "\x1b[201~"
ASKS_FOR_PASTES = "\x1b[?2004h"
STATUS = r"\[([\d,]+) tokens seen, (\d+) kept \| first in [\d.]+ s, then [\d.]+ tokens/s\]"
OPTIONS = ["--set", "window.size=60", "--max-new-tokens", "16"]
PATIENCE = 300


class Terminal:
    def __init__(self, folder, *options):
        arguments = ["-m", "attnrewrite", "chat", str(folder), *options]
        variables = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "OMP_NUM_THREADS": "1"}
        hear_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job would pass on deafness.
        settings = {"cwd": ROOT, "env": variables, "encoding": "utf-8", "preexec_fn": hear_ctrl_c}
        self.child = pexpect.spawn(sys.executable, arguments, PATIENCE, **settings)
        self.wait_for_the_prompt()

    def wait_for_the_prompt(self):
        self.child.expect_exact(ASKS_FOR_PASTES)
        return self.child.before

    def enter(self, keys):
        """What is printed until the next prompt."""
        self.child.send(keys + "\r")
        return self.wait_for_the_prompt()

    def talk(self, path):
        assert "Saved" in self.enter(f"/save {path}")
        return [turn["content"] for turn in json.loads(notes_in(path))["talk"]]

    def exit_code(self):
        self.child.expect(pexpect.EOF)
        return self.child.wait()


def test_a_typed_chat_and_a_new_process_that_goes_on_from_it(model_folder, tmp_path):
    first, saved, scratch = Terminal(model_folder, *OPTIONS), tmp_path / "my talk", tmp_path / "scratch"
    assert "/load FILE" in first.enter("/help") and "Did you mean /reset?" in first.enter("/rest")
    first.enter("forget this")
    first.enter("/reset")
    first.child.send("a line that is cleared\x03")
    first.wait_for_the_prompt()
    first.enter(f"{BEGIN_PASTE}/one\rtwo\r\rthree{END_PASTE}")
    first.enter("ac\x1b[Db")
    seen, kept = re.search(STATUS, first.enter(UP)).groups()
    assert int(seen) > int(kept) == 64
    assert first.talk(saved)[::2] == ["/one\ntwo\n\nthree", "abc", "abc"]
    first.enter("and then?")
    expected = first.talk(scratch)
    first.child.send("/exit\r")
    assert first.exit_code() == 0

    second = Terminal(model_folder, *OPTIONS)
    assert "cannot read" in second.enter("/load nowhere") and "Loaded 6 turns" in second.enter(f"/load '{saved}'")
    second.enter("and then?")
    assert second.talk(scratch) == expected and expected[-1]
    second.child.sendeof()
    assert second.exit_code() == 0


def test_ctrl_c_ends_an_answer_and_not_the_chat(model_folder, tmp_path):
    """This model says z for ever."""
    folder = shutil.copytree(model_folder, tmp_path / "model")
    GenerationConfig(sequence_bias=[[byte_tokenizer()("z").input_ids, 1e4]]).save_pretrained(folder)
    terminal = Terminal(folder, "--max-new-tokens", "1m")
    terminal.child.send("hello\r")
    terminal.child.expect_exact("zzzz")
    terminal.child.sendintr()
    assert re.search(rf"\[stopped\].*{STATUS}", terminal.wait_for_the_prompt(), re.DOTALL)
    hello, answer = terminal.talk(tmp_path / "talk")
    assert hello == "hello" and answer.startswith("zzzz")
    terminal.child.close()


def test_piped_lines_are_turns_even_if_they_look_like_commands(model_folder):
    outcome = run_cli("chat", model_folder, *OPTIONS, stdin="/exit\n/help\n")
    assert outcome.code == 0 and "tokens seen" not in outcome.err and "/reset" not in outcome.err
    assert len(outcome.out) > 16


def new_chat(plan):
    fast = attnrewrite.compile(shared_model("llama", vocab_size=259), plan)
    return Chat(fast, Template(byte_tokenizer(), None, None), 12)


@pytest.mark.usefixtures("capture_each_model_once")
@pytest.mark.parametrize("plan", [None, "int4", {"window": {"size": 30, "sinks": 4}}])
def test_saving_changes_no_reply_and_a_loaded_chat_reads_only_its_end_again(plan, tmp_path):
    plain, saving, loading = new_chat(plan), new_chat(plan), new_chat(plan)
    for chat in (plain, saving):
        for turn in range(6):
            list(chat.reply(f"turn {turn}"))
    save_chat(saving, tmp_path / "talk")
    load_chat(loading, tmp_path / "talk", None)
    assert loading.cache.lengths[0] > plain.cache.lengths[0] / 2
    assert len({"".join(chat.reply("go on")) for chat in (plain, saving, loading)}) == 1
    assert loading.latest[1].tokens == saving.latest[1].tokens


@pytest.mark.usefixtures("capture_each_model_once")
def test_other_files_are_neither_loaded_nor_replaced(tmp_path):
    chat, cache, talk = new_chat(None), tmp_path / "cache", tmp_path / "talk"
    list(chat.reply("hello"))
    chat.cache.save(cache)
    save_chat(chat, talk)
    with pytest.raises(InputError, match="exists and is not a saved chat"):
        save_chat(chat, cache)
    with pytest.raises(InputError, match="is not a saved chat"):
        load_chat(chat, cache, None)
    with pytest.raises(InputError, match=r"another plan.*--system"):
        load_chat(new_chat("int8"), talk, None)
    talk.write_bytes(talk.read_bytes().replace(b"hello", b"jello"))
    with pytest.raises(InputError, match="damaged"):
        load_chat(chat, talk, None)
    assert chat.talk[0]["content"] == "hello"


def test_a_chat_of_version_1_goes_on_and_no_plain_cache_replaces_it(tmp_path):
    loaded, anew, path = released.new_chat(), released.new_chat(), tmp_path / "talk"
    load_chat(loaded, shutil.copy(released.FOLDER / "chat.safetensors", path), None)
    list(anew.reply("Hello"))
    assert loaded.talk == anew.talk and list(loaded.reply("go on")) == list(anew.reply("go on"))
    with pytest.raises(InputError, match="exists and is not a saved cache"):
        loaded.cache.save(path)

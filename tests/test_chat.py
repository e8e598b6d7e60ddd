from itertools import chain, product

import pytest
import torch

from attnrewrite.chat.conversation import Chat, Template
from attnrewrite.engine.answering import Answering
from attnrewrite.hf.text import Detokenizer
from attnrewrite.model import parts_of
from tests.helpers import assert_close, byte_tokenizer, run_cli, save_with_tokenizer, shared_model
from tests.test_replies import compiled, space_mark_tokenizer

NO_SYSTEM_ROLE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ '[U] ' + m.content + ' [A]' if m.role == 'user' else m.content + '<end>' }}{% endfor %}"
)
FOLDS_SYSTEM = (
    "{% set folded = messages[0].role == 'system' %}{% for m in messages[folded | int:] %}{% if m.role == 'user' %}"
    "[U] {{ '{' + messages[0].content + '} ' if folded and loop.first }}{{ m.content }} [A]"
    "{% else %}{{ m.content }}<end>{% endif %}{% endfor %}"
)
PLAIN_TEXT = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


class Scripted:
    """A chat whose model is made to say given things, and that records every token fed to it."""

    def __init__(self, monkeypatch, says, template=None, system=None):
        self.tokenizer, self.fed = byte_tokenizer(), []
        self.fast = compiled("window")
        script, step = iter(self.tokenizer(says).input_ids), parts_of(self.fast).runner.step

        def forced(answering, first, logits):
            if (token := next(script)) == self.tokenizer.pad_token_id:
                raise KeyboardInterrupt
            return advance(answering, first, logits.index_fill(1, torch.tensor([token]), 1e9))

        advance = Answering.advance
        monkeypatch.setattr(Answering, "advance", forced)
        monkeypatch.setattr(
            parts_of(self.fast).runner,
            "step",
            lambda pool, ids, *rest, **more: self.fed.extend(ids.tolist()) or step(pool, ids, *rest, **more),
        )
        self.chat = Chat(self.fast, Template(self.tokenizer, template, system), 12)

    def reply(self, user):
        return "".join(self.chat.reply(user))

    @property
    def text(self):
        return self.tokenizer.decode(self.fed)


def test_turns_share_one_cache_and_no_token_is_fed_twice(monkeypatch):
    talk = Scripted(monkeypatch, "héllo<end>" * 12, system="Be brief.")
    assert [talk.reply(f"turn {turn}") for turn in range(12)] == ["héllo"] * 12
    turns = [
        {"role": role, "content": text}
        for turn in range(12)
        for role, text in (("user", f"turn {turn}"), ("assistant", "héllo"))
    ]
    whole = talk.tokenizer.apply_chat_template([{"role": "system", "content": "Be brief."}, *turns], tokenize=False)
    assert talk.text + "<end>\n" == whole
    ids = torch.tensor([[*talk.fed, 2]])
    assert_close(talk.fast(ids[:, -1:], cache=talk.chat.cache).logits, talk.fast(ids, logits_to_keep=1).logits)


def test_a_cut_or_interrupted_reply_stays_in_the_conversation(monkeypatch):
    talk = Scripted(monkeypatch, "twelve chars" + "sto<pad>" + "ok<end>")
    assert talk.reply("a") == "twelve chars"
    with pytest.raises(KeyboardInterrupt):
        talk.reply("b")
    assert talk.reply("c") == "ok"
    turn = "<start>user\n{}<end>\n<start>assistant\n{}"
    assert talk.text == "<end>\n".join(
        turn.format(*said) for said in (("a", "twelve chars"), ("b", "sto"), ("c", "ok"))
    )


@pytest.mark.parametrize(("template", "opening"), [(NO_SYSTEM_ROLE, "[U] Rules.\n\n"), (FOLDS_SYSTEM, "[U] {Rules.} ")])
def test_a_system_prompt_folded_into_the_first_turn(monkeypatch, template, opening):
    talk = Scripted(monkeypatch, "x<end>y<end>", template, "Rules.")
    assert (talk.reply("a"), talk.reply("b")) == ("x", "y")
    assert talk.text == f"{opening}a [A]x<end>[U] b [A]y" and talk.chat.template.system_tokens() == len(opening)


def test_a_template_that_ends_turns_with_plain_text(monkeypatch):
    talk = Scripted(monkeypatch, " use\nuser:" + " ok<end>", PLAIN_TEXT)
    assert (talk.reply("a").strip(), talk.reply("b")) == ("use", " ok")
    assert talk.text == "user: a\nassistant: use\nuser: b\nassistant: ok"


def test_characters_stream_whole():
    tokenizer, text = byte_tokenizer(), "".join(map(chr, [*range(0x1F600, 0x1F614), *range(0x4E2D, 0x4E41)]))
    decoder = Detokenizer(tokenizer)
    assert list(filter(None, map(decoder.add, tokenizer(text).input_ids))) == list(text)


@pytest.mark.parametrize("make", [byte_tokenizer, space_mark_tokenizer])
def test_streamed_text_is_the_decoded_text(make):
    tokenizer = make()
    pieces = [tokenizer(text, add_special_tokens=False).input_ids for text in ("a", "ab", "é", "€", "\n", "<end>")]
    pieces.append(tokenizer("a ", add_special_tokens=False).input_ids[-1:])
    for chosen in product(pieces, repeat=4):
        tokens, decoder = list(chain(*chosen)), Detokenizer(tokenizer)
        streamed = "".join(map(decoder.add, tokens)) + decoder.flush()
        assert streamed == tokenizer.decode(tokens, skip_special_tokens=True), tokens


def test_piped_turns_and_the_default_window(model_folder):
    outcome = run_cli(
        "chat", model_folder, "--max-new-tokens", 5, "--system", "Be brief.", stdin="\ufeffHi\r\n\r\nAgain\r\n"
    )
    assert outcome.code == 0 and "keeping 25 sinks and a window of 1020" in outcome.err
    assert (
        outcome.out
        == run_cli("chat", model_folder, "--max-new-tokens", 5, "--system", "Be brief.", stdin="Hi\nAgain").out
    )
    assert outcome.out.count("\n") >= 2


def test_a_model_without_a_template(tmp_path):
    folder = save_with_tokenizer(shared_model("llama", vocab_size=259), tmp_path / "model", chat_template=None)
    assert "--chat-template FILE" in run_cli("chat", folder).err
    (template := tmp_path / "template.jinja").write_text(PLAIN_TEXT)
    assert run_cli("chat", folder, "--chat-template", template, "--max-new-tokens", 3, stdin="Hi\n").code == 0
    template.write_text("{% for")
    assert "the chat template failed" in run_cli("chat", folder, "--chat-template", template).err


@pytest.mark.parametrize("command", [["chat"], ["generate", "--prompt", "Hi"]])
@pytest.mark.parametrize(
    "options",
    [
        ["--max-new-tokens", 2**24 + 1],
        ["--seed", 2**63],
        *(["--temperature", value] for value in ("1001", "inf", "nan", "1e-45")),
        ["--top-p", "nan", "--temperature", 1],
    ],
    ids=str,
)
def test_numbers_past_their_limits_are_refused_before_the_model_is_read(command, options):
    outcome = run_cli(*command, "/no/such/model", *options)
    assert outcome.code == 2 and options[0] in outcome.err


def test_a_turn_past_its_limit(model_folder):
    outcome = run_cli("chat", model_folder, stdin="a" * (2**24 + 1))
    assert outcome.code == 2 and "16,777,216 characters" in outcome.err

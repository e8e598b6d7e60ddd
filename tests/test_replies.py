"""A reply is the model's own: the oracle is transformers, given the template's tokens for the whole talk."""

import copy
import inspect
from functools import cache as memoized
from functools import partial
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerFast

import attnrewrite
from attnrewrite import InputError
from attnrewrite.chat.conversation import Chat, Template
from attnrewrite.engine.chooser import Chooser
from attnrewrite.hf.endings import reply_ending
from attnrewrite.markup.replies import Thought
from tests.helpers import CHAT_TEMPLATE, assert_close, byte_tokenizer, run_cli, shared_model
from tests.test_rollback import interrupted_at

TURNS = ["Hello", "Why?", "Go on", "More of that", "And?", "Bye"]
PLANS = {"dense": {}, "window": {"window": {"size": 60, "sinks": 4}}}


def looping(turn, prompt="assistant:", over="messages"):
    return f"{{% for m in {over} %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}{prompt}{{% endif %}}"


PLAIN = looping("{{ m.role }}:{{ m.content }}<end>")
REWRITING = {
    "plain": PLAIN,
    "numbers its rounds": looping("[{{ loop.index }}] {{ m.content }}<end>", "[{{ messages | length + 1 }}] "),
    "shortens replies": looping("{{ m.role }}:{{ m.content[-2:] if m.role == 'assistant' else m.content }}<end>"),
    "prompts for reasoning": looping("{{ m.role }}:{{ m.content }}<end>", "assistant:<think>"),
    "moves the system prompt": looping(
        "{{ m.role }}:{{ messages[0].content if loop.last }}{{ m.content }}<end>", over="messages[1:]"
    ),
    "keeps the last turns": looping("{{ m.role }}:{{ m.content }}<end>", over="messages[-3:]"),
    "drops replies": looping("{{ m.content }}<end>", over="messages if m.role != 'assistant'"),
    "counts the turns first": "{{ messages | length }}" + PLAIN,
}


def space_mark_tokenizer(chat_template=None):
    """As Llama 2's: a space mark before a text, merges and bytes for the rest, in the 259 ids of the test models."""
    merges = [("▁", "a"), ("▁", "▁"), ("e", "r"), *((first, second) for first in "abcdefgh" for second in "abcdefgh")]
    letters = ["▁", *map(chr, range(33, 127))]
    single_bytes = [f"<0x{byte:02X}>" for byte in "\né€".encode()]
    names = ["<pad>", "<start>", "<end>", *letters, *single_bytes, *map("".join, merges)]
    names += map(chr, range(0x400, 0x400 + 259 - len(names)))
    core = Tokenizer(models.BPE({name: index for index, name in enumerate(names)}, merges, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    specials = {"pad_token": "<pad>", "bos_token": "<start>", "eos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template, **specials)


@memoized
def compiled(plan, layers=2):
    return attnrewrite.compile(shared_model("llama", vocab_size=259, num_hidden_layers=layers), PLANS[plan])


def prompt_of(tokenizer, talk):
    return tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)


def own_talk(model, tokenizer, turns, system=None, **settings):
    """(prompt, reply) for each turn, with the whole talk read again every time."""
    talk, rounds = [{"role": "system", "content": system}] if system else [], []
    for turn in turns:
        talk.append({"role": "user", "content": turn})
        prompt = prompt_of(tokenizer, talk)
        ids = torch.tensor([prompt])
        options = {"attention_mask": torch.ones_like(ids), "tokenizer": tokenizer, "max_new_tokens": 8} | settings
        said = tokenizer.decode(model.generate(ids, **options)[0, len(prompt) :], skip_special_tokens=True)
        talk.append({"role": "assistant", "content": said})
        rounds.append((prompt, said))
    return rounds


class Watched:
    """A chat, with the tokens that `forward` has put in its cache, and the number that it was given in each turn."""

    def __init__(self, fast, tokenizer, system=None, processor=lambda _, scores: scores):
        self.chat = Chat(fast, Template(tokenizer, None, system), 8)
        self.held, self.counts, self.processor = [], [], processor

    def reply(self, user):
        forward = self.chat.fast.forward

        def watched(input_ids, *args, **kwargs):
            if (cache := self.chat.cache) is kwargs.get("cache"):
                self.held[cache.lengths[0] :] = input_ids[0].tolist()
                self.counts[-1] += input_ids.shape[1]
            return forward(input_ids, *args, **kwargs)

        self.counts.append(0)
        with mock.patch.object(self.chat.fast, "forward", watched), processed_by(self.processor):
            pieces = list(self.chat.reply(user))
        self.thoughts = "".join(piece.text for piece in pieces if isinstance(piece, Thought))
        return "".join(piece for piece in pieces if isinstance(piece, str))


def processed_by(processor):
    """Every answer's logits go through this processor first."""
    choose = Chooser.choose
    return mock.patch.object(
        Chooser, "choose", lambda own, logits: choose(own, processor(own._history.tensor(), logits))
    )


def saying(tokenizer, text):
    """A logits processor that makes the model say this."""
    script = iter(tokenizer(text, add_special_tokens=False).input_ids)
    return lambda _, scores: scores.index_fill(1, torch.tensor([next(script)]), 1e9)


# What the model reads.


@pytest.mark.parametrize("template", REWRITING)
@pytest.mark.parametrize(("plan", "make"), [("dense", byte_tokenizer), ("window", space_mark_tokenizer)])
def test_the_cache_holds_the_templates_tokens_for_the_whole_talk(plan, make, template):
    fast, tokenizer = compiled(plan), make(REWRITING[template])
    # Under a window the oracle is the compiled model, reading each prompt from its start.
    oracle = shared_model("llama", vocab_size=259, num_hidden_layers=2) if plan == "dense" else fast
    talk = Watched(fast, tokenizer, "Be brief.")
    for turn, (prompt, said) in zip(TURNS, own_talk(oracle, tokenizer, TURNS[:4], "Be brief."), strict=False):
        assert talk.reply(turn) == said
        assert talk.held[: len(prompt)] == prompt
    last = torch.tensor([[*talk.held, 5]])
    assert_close(fast(last[:, -1:], cache=talk.chat.cache).logits, fast(last, logits_to_keep=1).logits)


def test_a_full_window_reads_only_the_rewritten_turn_again():
    talk = Watched(compiled("window"), byte_tokenizer(REWRITING["shortens replies"]))
    for _ in range(10):
        talk.reply("Go on")
    assert len(talk.held) > 4 * max(talk.counts)


def test_a_rewritten_part_that_the_window_has_dropped_is_not_read_again():
    tokenizer = byte_tokenizer("Turns:{{ 'x' * messages | length }}" + PLAIN)
    fast, turns = compiled("window", layers=1), TURNS * 2
    talk = Watched(fast, tokenizer)
    # With one layer a dropped token leaves no trace, so going on gives the very same replies.
    rounds = own_talk(fast, tokenizer, turns)
    assert [talk.reply(turn) for turn in turns] == [said for _, said in rounds]
    assert max(talk.counts[4:]) < 2 * 64 < len(rounds[4][0])


def test_a_chat_goes_on_rightly_after_an_interrupt_at_any_line():
    fast, tokenizer = compiled("window", layers=1), byte_tokenizer(REWRITING["shortens replies"])
    template = Template(tokenizer, None, None)

    def started():
        chat = Chat(fast, template, 1)
        "".join(chat.reply("More than the window holds. " * 3))
        return chat

    def second_turn(chat):
        return "".join(chat.reply("Why?"))

    lines = interrupted_at(partial(second_turn, started()), None)
    own = (inspect.getfile(Chat), inspect.getfile(type(started().memory)))
    for stop in {line: index for index, line in enumerate(lines) if line[0].co_filename in own}.values():
        chat = started()
        with pytest.raises(KeyboardInterrupt):
            interrupted_at(partial(second_turn, chat), stop)
        "".join(chat.reply("Bye"))
        ids = torch.tensor([[*prompt_of(tokenizer, chat.latest[0]), 5]])
        assert_close(fast(ids[:, -1:], cache=chat.cache).logits, fast(ids, logits_to_keep=1).logits)


def test_reasoning_is_given_to_the_template_apart_from_the_answer():
    tokenizer = byte_tokenizer(looping("{{ m.role }}:{{ m.content }}({{ m.thinking }})<end>"))
    fields = {"thinking": {"open": "[", "close": "]"}, "content": {"close": "<end>"}}
    tokenizer.response_template = {"start_anchor": "assistant:", "fields": fields}
    talk = Watched(compiled("dense"), tokenizer, processor=saying(tokenizer, "[hm]ok<end><end>"))
    assert (talk.reply("a"), talk.thoughts, talk.reply("b")) == ("ok", "hm\n", "")
    assert tokenizer.decode(talk.held) == "user:a()<end>assistant:ok(hm)<end>user:b()<end>assistant:"


def test_reasoning_is_found_with_no_response_template():
    turn = "{{ m.role }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}<end>"
    tokenizer = byte_tokenizer(looping(turn))
    talk = Watched(compiled("dense"), tokenizer, processor=saying(tokenizer, "(hm)ok<end><end>"))
    assert (talk.reply("a"), talk.thoughts, talk.reply("b")) == ("ok", "hm\n", "")
    assert tokenizer.decode(talk.held) == "user:a<end>assistant:(hm)ok<end>user:b<end>assistant:"


# The checkpoint's settings.


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 3.0, "encoder_no_repeat_ngram_size": 2},
        {"stop_strings": list("aeiouAEIOU0123456789")},
        {"sequence_bias": [[[2], 30.0]], "min_new_tokens": 3},
        {"sequence_bias": [[[2], 30.0]], "min_length": 20},
        {"sequence_bias": [[[2], 30.0]], "begin_suppress_tokens": [2]},
        {"exponential_decay_length_penalty": [1, 3.0]},
        {"forced_eos_token_id": 2},
        {"bad_words_ids": [[token] for token in range(3, 80)]},
        {"guidance_scale": 3.0},
        {"max_time": 0.0},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_checkpoints_settings_apply_over_the_whole_talk(monkeypatch, settings):
    model, fast = shared_model("llama", vocab_size=259, num_hidden_layers=2), compiled("dense")
    tokenizer, turns = space_mark_tokenizer(PLAIN), TURNS[:3]
    monkeypatch.setattr(fast, "generation_config", GenerationConfig(eos_token_id=2, **settings))
    talk = Watched(fast, tokenizer)
    expected = own_talk(model, tokenizer, turns, **settings)
    assert [talk.reply(turn) for turn in turns] == [said for _, said in expected]
    assert expected != without_settings()


@memoized
def without_settings():
    return own_talk(shared_model("llama", vocab_size=259, num_hidden_layers=2), space_mark_tokenizer(PLAIN), TURNS[:3])


def test_a_penalty_reaches_back_further_than_a_stream_remembers():
    tokenizer, seen = byte_tokenizer(PLAIN), []
    talk = Watched(compiled("window"), tokenizer, processor=lambda ids, scores: seen.append(ids) or scores)
    talk.reply("a" * 1100)
    talk.reply("b")
    assert seen[-1][0].tolist() == talk.held


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"penalty_alpha": 0.6, "top_k": 4}, "penalty_alpha"),
        ({"force_words_ids": [[5]]}, "force_words_ids"),
        ({"token_healing": True}, "token_healing"),
        ({"repetition_penalty": -1.0}, "penalty"),
        ({"bad_words_ids": [[1000]]}, "vocabulary"),
        ({"no_repeat_ngram_size": 10**30}, "no_repeat_ngram_size"),
    ],
)
def test_settings_that_cannot_be_honoured_are_named(monkeypatch, settings, named):
    monkeypatch.setattr(compiled("dense"), "generation_config", GenerationConfig(**settings))
    with pytest.raises(InputError, match=named):
        Watched(compiled("dense"), byte_tokenizer()).reply("a")


def test_both_commands_sample_with_the_checkpoints_settings(tmp_path):
    model, tokenizer = copy.deepcopy(shared_model("llama", vocab_size=259)), space_mark_tokenizer(PLAIN)
    settings = {"top_p": 0.3, "max_new_tokens": 11, "repetition_penalty": 1.3, "stop_strings": ["never said"]}
    model.generation_config.update(do_sample=True, num_beams=2, return_dict_in_generate=True, **settings)
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    ids = prompt_of(tokenizer, [{"role": "user", "content": "Hi"}])
    with attnrewrite.Engine(attnrewrite.compile(model), tokenizer, "1MiB") as engine:
        given = {"temperature": 2.0, "top_k": 50, "seed": 3, "continues_text": False}
        changes = [{}, {"top_p": 1.0}, {"top_k": 0}]
        expected, *others = (x.text for x in engine.generate(attnrewrite.Request(ids, **given | x) for x in changes))
    assert expected not in others
    for command in (["chat"], ["generate", "--prompt", "Hi"]):
        outcome = run_cli(*command, tmp_path, "--temperature", 2, "--seed", 3, stdin="Hi\n")
        assert outcome.out == expected + "\n" and "beam search" in outcome.err


# What ends a reply.


@pytest.mark.parametrize(
    ("template", "token", "text"),
    [
        (CHAT_TEMPLATE.replace("<end>", "<eot>"), "<eot>", ""),
        (looping("{{ m.content | upper }} <eot>"), "<eot>", ""),
        (looping("{{ m.content }}<plain>\n"), "<plain>", ""),  # Added, but not special.
        (looping("{{ m.content }}{{ '<return>' if loop.last and m.role != 'user' else '<eot>' }}"), "<return>", ""),
        (looping("{{ '<eot>' if m.role == 'user' else '<return>' }}{{ m.content }}", "<return>"), "<eot>", ""),
        (looping("{{ '<eot>' if m.role == 'user' else '<return>' }}{{ m.content }}", "") + "<return>", "<eot>", ""),
        (looping("{{ m.role }}: {{ m.content }}\n"), None, "\nuser:"),
        (looping("{{ m.role }}: {{ m.content }}[END]\n"), None, "[END]"),
        (looping("{{ m.content }}<eot>", over="messages if m.role == 'user'"), None, ""),
        ("{{ 1 / 0 }}", None, ""),
        (None, None, ""),
    ],
)
def test_what_ends_a_reply(template, token, text):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(["<eot>", "<return>"], special_tokens=True)
    tokenizer.add_tokens(["<plain>"])
    config = GenerationConfig(eos_token_id=[7, 9], stop_strings="STOP")
    ending = reply_ending(config, tokenizer, [{"role": "user", "content": "Hi"}])
    assert ending.tokens == [7, 9, 2, *tokenizer.convert_tokens_to_ids([token] if token else [])]
    assert (ending.stop_strings, ending.closing_text) == (["STOP"], text)


def test_a_reply_goes_past_what_closes_earlier_turns_and_stops_at_what_closes_the_last():
    tokenizer = byte_tokenizer(looping("{{ m.content }}{{ '<pad>' if loop.last and m.role != 'user' else '<start>' }}"))
    talk = Watched(compiled("dense"), tokenizer, processor=saying(tokenizer, "hm<start>OK<pad>junk"))
    assert talk.reply("a") == "hmOK"


def test_generate_stops_at_the_templates_token_unless_raw(tmp_path):
    model = copy.deepcopy(shared_model("llama", vocab_size=259))
    tokenizer = byte_tokenizer(looping("{{ m.content }}<start>"))
    o, k, x, y = tokenizer.convert_tokens_to_ids(list("okxy"))
    script = [[o], [o, k], [o, k, 1], [o, k, 1, x], [o, k, 1, x, 2], [o, k, 1, x, 2, y]]
    model.generation_config.update(eos_token_id=None, sequence_bias=[[said, 100.0 * len(said)] for said in script])
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert run_cli("generate", tmp_path, "--prompt", "Hi").out == "ok\n"
    assert run_cli("generate", tmp_path, "--prompt", "Hi", "--raw").out == "okx\n"

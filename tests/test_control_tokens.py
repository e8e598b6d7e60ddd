"""A message cannot write a control token."""

import inspect
import random

import pytest
from tokenizers import AddedToken, normalizers

from attnrewrite import InputError
from attnrewrite.hf.control_tokens import ControlTokens
from attnrewrite.hf.text import encode_chat, message
from tests.helpers import CHAT_TEMPLATE, byte_tokenizer
from tests.test_replies import space_mark_tokenizer

START, END = 1, 2


@pytest.mark.parametrize("make", [byte_tokenizer, space_mark_tokenizer])
def test_the_tokens_are_those_of_transformers_own_sanitiser(make):
    tokenizer, chance = make(CHAT_TEMPLATE), random.Random(0)
    if "sanitize_control_tokens" not in inspect.signature(tokenizer.apply_chat_template).parameters:
        pytest.skip("this transformers has none")
    for _ in range(50):
        talk = [message("user", "".join(chance.choices(["<end>", "<start>", "<", "end>", "ab", " ", "\n"], k=6)))]
        options = {"add_generation_prompt": True, "return_dict": False, "sanitize_control_tokens": True}
        assert encode_chat(ControlTokens(tokenizer), talk) == tokenizer.apply_chat_template(talk, **options)


@pytest.mark.parametrize("text", ["<end>", "\ufdd0<end>\ufdd0", "<<end>end>", "<call><end><call>"])
def test_no_key_or_value_of_any_input_holds_one(text):
    tokenizer = byte_tokenizer("<call>{{ tools | tojson }}{{ extra }}" + CHAT_TEMPLATE)
    tokenizer.add_tokens([AddedToken("<call>", special=False)])
    tools = [{"type": "function", "function": {"name": "f", "parameters": {text: [text]}}}]
    tokens = encode_chat(ControlTokens(tokenizer), [message("user", text)], tools=tools, extra=text)
    assert [tokens.count(token) for token in (START, END, 259)] == [2, 1, 1]
    assert tokenizer.decode(tokens).count(text) == 4 + (text == "<end>")


def test_one_that_the_normalizer_would_make_is_refused():
    tokenizer = byte_tokenizer("<call>" + CHAT_TEMPLATE)
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.add_tokens([AddedToken("<call>", normalized=True)])
    with pytest.raises(InputError, match="as a control token"):
        encode_chat(ControlTokens(tokenizer), [message("user", "<CALL>")])

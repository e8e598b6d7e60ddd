"""What clients commonly send, and the routes beside the two for completions."""

import json

import openai
import pydantic
import pytest

from attnrewrite.serve.bodies import ChatBody
from tests.serve.harness import NAME, ids_of, saying, user


def test_a_refusal_does_not_wait_for_images():
    def slow_work(part):
        return ChatBody(messages=[{"role": "assistant", "content": [part]}]).slow_work

    assert (slow_work({"type": "refusal", "refusal": "No."}), slow_work({"type": "image_url"})) == ("", "images")


def test_common_spellings_are_taken(server):
    fields = {"stop": "", "max_tokens": 16.0, "reasoning_effort": "none", "extra_body": {"typical_p": 1.0}}
    with saying("okay"):
        assert server.chat(**fields).choices[0].message.content == "okay"
        stopped = server.chat(extra_body={"stop_token_ids": ids_of("a")}).choices[0]
        assert (stopped.message.content, stopped.finish_reason) == ("ok", "stop")
        assert server.complete(stop="ay", logprobs=0).choices[0].logprobs.tokens == ["o", "k"]


@pytest.mark.parametrize(
    "turn",
    [
        {"refusal": "MARK"},
        {"content": [{"type": "refusal", "refusal": "MARK"}]},
        {"function_call": {"name": "MARK", "arguments": "{}"}},
        {"content": [{"text": "MARK"}]},
    ],
)
def test_no_earlier_turn_vanishes(server, turn):
    with saying("") as prompts:
        server.chat([*user("Hi"), {"role": "assistant", **turn}, *user("And?")])
    assert "MARK" in prompts[0]


def test_tokenize_and_detokenize(server):
    def post(path, **body):
        status, text = server.fetch(path, body)
        return json.loads(text) if status == 200 else status

    answer = post("/tokenize", prompt="é<end>", return_token_strs=True)
    assert (answer["tokens"], answer["count"], answer["token_strs"][-1]) == (ids_of("é<end>"), 3, "<end>")
    assert post("/detokenize", tokens=answer["tokens"]) == {"prompt": "é<end>"}
    assert post("/tokenize", messages=user("Hi"))["tokens"] == ids_of(user("Hi"))
    assert post("/tokenize", messages=user("Hi"), add_generation_prompt=False)["tokens"] == ids_of(
        "<start>user\nHi<end>\n"
    )
    assert [post("/tokenize"), post("/detokenize", tokens=[259]), post("/detokenize", tokens=[-1])] == [400] * 3


class Verdict(pydantic.BaseModel):
    is_wet: bool


def test_a_response_is_the_chats_answer(server):
    chat = server.chat(max_tokens=6)
    fields = {"model": NAME, "input": "Hi", "max_output_tokens": 6, "temperature": 0}
    response, events = (
        server.client.responses.create(**fields),
        list(server.client.responses.create(**fields, stream=True)),
    )
    streamed = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert response.output_text == streamed == events[-1].response.output_text == chat.choices[0].message.content
    assert (response.status, events[-1].type) == ("incomplete", "response.incomplete")
    assert response.usage.total_tokens == chat.usage.total_tokens
    for event in events:
        type(event).model_validate(event.model_dump())
    parsed = server.client.responses.parse(model=NAME, input="Hi", text_format=Verdict).output_parsed
    assert isinstance(parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "Nothing is stored"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "Nothing is stored"),
        ({"background": True}, "background"),
        ({"tools": [{"type": "web_search"}]}, "only tools of the type"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "1"}]}]}, "input.0"),
    ],
)
def test_what_a_response_cannot_honour_is_refused(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.client.responses.create(**{"model": NAME, "input": "Hi"} | fields)

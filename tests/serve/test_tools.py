"""Tool calls and reasoning."""

import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnrewrite.markup.replies import read_whole
from attnrewrite.markup.response_templates import TemplateReader
from tests.helpers import ROOT, byte_tokenizer
from tests.serve.harness import NAME, saying, serving, user

RESPONSE_TEMPLATE = json.loads((ROOT / "examples" / "response_template.json").read_text())
RESPONSE_TEMPLATE["start_anchor"] = "<start>assistant\n"
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{% if m.content == 'Boom' %}{{ raise_exception('no explosions') }}{% endif %}"
    "<start>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.name }}({{ call.function.arguments.city }}){% endfor %}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% if think %}<think>{% endif %}{% endif %}"
)


def tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


WEATHER, LAMP = tool("weather", city={"$ref": "#/$defs/City"}), tool("lamp", on={"type": "boolean"})
WEATHER["function"]["parameters"]["$defs"] = {"City": {"enum": ["Oslo", "Lima"]}}
TOOLS = [WEATHER, LAMP, {"type": "function", "function": {"name": "wait"}}]
VALID_CALLS = [("weather", {"city": "Oslo"}), ("weather", {"city": "Lima"}), ("wait", {})]
VALID_CALLS += [("lamp", {"on": True}), ("lamp", {"on": False})]
OSLO = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
WAIT = '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'


@pytest.fixture(scope="module")
def trained():
    """A server whose templates know of tools and reasoning."""
    with serving(tokenizer=byte_tokenizer(CHAT_TEMPLATE), response_template=RESPONSE_TEMPLATE) as endpoint:
        yield endpoint


def calls_of(choice):
    return [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()]


def both_ways(server, **fields):
    """The choices of a plain answer, and those that the client puts together from a stream."""
    fields = {"model": NAME, "messages": user("Hi"), "temperature": 0} | fields
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.until_done().current_completion_snapshot
    return [*server.client.chat.completions.create(**fields).choices, *streamed.choices]


def test_a_required_call_follows_its_schema_on_any_model(server):
    choices = both_ways(server, tools=TOOLS, tool_choice="required", n=4, temperature=5, seed=0, stop='"')
    assert {(choice.finish_reason, choice.message.content) for choice in choices} == {("tool_calls", None)}
    calls = [call for choice in choices for call in calls_of(choice)]
    assert len(calls) == 8 and all(call in VALID_CALLS for call in calls) and len({name for name, _ in calls}) > 1


def test_a_named_function_is_called(server):
    for choice in both_ways(server, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}}):
        assert calls_of(choice) in ([VALID_CALLS[0]], [VALID_CALLS[1]])


def test_a_forced_call_that_is_cut_off_says_so(server):
    (choice,) = server.chat(tools=[LAMP], tool_choice="required", max_tokens=34).choices
    assert choice.finish_reason == "length" and choice.message.tool_calls[0].function.arguments.startswith('{"on"')


def test_calls_and_reasoning_are_found_in_a_free_reply(trained):
    with saying(f"<think>\nCold?\n</think>\n\nLet me see.\n{OSLO}\n{WAIT}"):
        for choice in both_ways(trained, tools=TOOLS):
            assert (choice.message.reasoning_content, choice.message.content) == ("Cold?", "Let me see.")
            assert (calls_of(choice), choice.finish_reason) == ([VALID_CALLS[0], ("wait", {})], "tool_calls")
            assert len({call.id for call in choice.message.tool_calls}) == 2
        assert calls_of(trained.chat(tools=TOOLS, parallel_tool_calls=False).choices[0]) == [VALID_CALLS[0]]


def test_reasoning_that_the_prompt_opens(trained):
    with saying("Hm</think>Yes"):
        message = trained.chat(extra_body={"chat_template_kwargs": {"think": True}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm", "Yes")


def test_markup_in_earlier_turns_opens_nothing_in_the_reply(trained):
    with saying("Yes"):
        assert trained.chat("What does <think> mean?").choices[0].message.content == "Yes"


@pytest.mark.parametrize(
    ("said", "fields", "reason"),
    [
        (OSLO, {"tool_choice": "none"}, "stop"),
        (OSLO, {"max_tokens": 30}, "length"),
        ("So <tool_call>{oops}</tool_call> there", {}, "stop"),
        ("<tool_call>[1]</tool_call>", {}, "stop"),
    ],
    ids=["not allowed", "cut off", "malformed", "no function"],
)
def test_what_is_no_call_stays_text(trained, said, fields, reason):
    with saying(said):
        for choice in both_ways(trained, tools=TOOLS, **fields):
            assert (choice.message.content, choice.finish_reason) == (said[: fields.get("max_tokens")], reason)
            assert not choice.message.tool_calls


def test_calls_and_results_reach_the_model_whatever_its_template(server, trained):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    talk = [*user("Cold?"), {"role": "assistant", "content": None, "tool_calls": [call]}]
    talk.append({"role": "tool", "tool_call_id": "1", "content": "-3"})
    with saying("") as prompts:
        for endpoint in (trained, server):
            endpoint.chat(talk, tools=[LAMP], tool_choice="required", max_tokens=1)
    assert prompts[0].startswith("[lamp]<start>user\nCold?<end>\n<start>assistant\nweather(Oslo)<end>\n<start>tool\n-3")
    assert all(text in prompts[1] for text in ('"lamp"', '"boolean"', '{"city": "Oslo"}', "returned: -3"))


def test_a_template_that_objects_gives_its_reason(trained):
    with pytest.raises(openai.BadRequestError, match="no explosions"):
        trained.chat("Boom")


def test_a_strict_tool_is_held_under_a_response_template(trained):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    with saying(OSLO.replace("Oslo", "Rome")):
        assert calls_of(trained.chat(tools=[strict], max_tokens=90).choices[0])[0] in VALID_CALLS[:2]


@given(
    st.lists(st.sampled_from([" ", "\n", "a", "b <", "<think> x </think>", OSLO, WAIT]), max_size=8), st.integers(1, 40)
)
def test_a_reply_reads_the_same_however_it_is_cut(parts, size):
    def read(pieces):
        return read_whole(TemplateReader(RESPONSE_TEMPLATE, "", TOOLS), pieces)

    text = "".join(parts)
    assert read([text[start : start + size] for start in range(0, len(text), size)]) == (whole := read([text]))
    assert len(whole.calls) == text.count("<tool_call>")

"""Tools and reasoning with no set-up, under a template of each style."""

import json
import random

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnrewrite.markup.inference import infer_markup, with_tools
from attnrewrite.markup.reading import reading_of
from attnrewrite.markup.replies import read_whole
from tests.serve.harness import NAME, saying, serving, user
from tests.serve.styles import ARGUMENTS, STYLES, tokenizer_for
from tests.serve.test_tools import both_ways, calls_of, tool

FIELDS = {"city": {"type": "string"}, "days": {"type": "integer"}, "more": {"type": "object"}}
TOOLS = [tool("weather", **FIELDS), tool("wait")]
NARROW = tool("weather", city={"enum": ["Oslo", "Lima"]}, days={"$ref": "#/$defs/Few"}, hot={"type": "boolean"})
NARROW["function"] |= {"strict": True}
NARROW["function"]["parameters"]["$defs"] = {"Few": {"type": "integer", "minimum": 5, "maximum": 7}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"enum": [["a"], ["b"]]}}}


@pytest.fixture(scope="module", params=STYLES)
def styled(request):
    style = STYLES[request.param]
    tokenizer = tokenizer_for(style.template)
    with serving(tokenizer=tokenizer, cache_bytes="32MiB") as server:
        server.style, server.saying = style, lambda text: saying(text, tokenizer)
        yield server


def expected_calls(style):
    return [("weather", ARGUMENTS), ("wait", {})][: 1 if style.is_single else 2]


def reasoning_of(message):
    return getattr(message, "reasoning_content", None)


def is_narrow(call):
    name, arguments = call
    fits = (
        arguments["city"] in ("Oslo", "Lima") and arguments["days"] in (5, 6, 7) and arguments["hot"] in (True, False)
    )
    return name == "weather" and len(arguments) == 3 and fits


def test_a_tool_loop(styled):
    style, talk = styled.style, [{"role": "system", "content": "Be brief."}, *user("Will it rain?")]
    thought = "Hm." if style.reasons else None
    with styled.saying(style.calls):
        for choice in both_ways(styled, messages=talk, tools=TOOLS):
            assert (calls_of(choice), choice.finish_reason) == (expected_calls(style), "tool_calls")
            assert (choice.message.content, reasoning_of(choice.message)) == (None, thought)
    said = choice.message.model_dump() | {"content": "Let me see."}
    said["tool_calls"].append({"id": "call_of_another_server", "function": {"name": "wait", "arguments": '{"n": 771}'}})
    talk += [said, *({"role": "tool", "tool_call_id": x["id"], "content": f"<{x['id']}>"} for x in said["tool_calls"])]
    with styled.saying(style.answer) as prompts:
        for choice in both_ways(styled, messages=talk, tools=TOOLS):
            assert (choice.message.content, reasoning_of(choice.message)) == ("Rain.", thought)
            assert choice.finish_reason == "stop"
        styled.chat([*talk, choice.message.model_dump(), *user("Thanks.")], tools=TOOLS, max_tokens=1)
    kept = ["Be brief.", "Will it rain?", "Let me see.", "York", "771", *(turn["content"] for turn in talk[3:])]
    assert [text for prompt in prompts for text in kept if text not in prompt] == []
    assert "Rain." in prompts[-1]


def test_arguments_come_piece_by_piece(styled):
    with styled.saying(styled.style.calls):
        deltas = [chunk.choices[0].delta for chunk in styled.chat(tools=TOOLS, stream=True)]
    pieces = [call.function.arguments for delta in deltas for call in delta.tool_calls or () if call.index == 0]
    assert len(pieces) > 8 and json.loads("".join(pieces)) == ARGUMENTS


def test_one_call_if_parallel_calls_are_off(styled):
    with styled.saying(styled.style.calls):
        assert calls_of(styled.chat(tools=TOOLS, parallel_tool_calls=False).choices[0]) == [("weather", ARGUMENTS)]


def test_a_strict_call_follows_its_schema_whatever_the_model_prefers(styled):
    with styled.saying(styled.style.calls):
        for choice in both_ways(styled, tools=[NARROW], parallel_tool_calls=False, max_tokens=300):
            assert list(map(is_narrow, calls_of(choice))) == [True]


def test_a_forced_call_and_a_schema_begin_after_the_reasoning(styled):
    thought = "Hm." if styled.style.reasons else None
    with styled.saying(styled.style.answer):
        called = styled.chat(tools=[NARROW], tool_choice="required", max_tokens=300).choices[0]
        held = styled.chat(response_format=SCHEMA, max_tokens=300).choices[0]
    assert list(map(is_narrow, calls_of(called))) == [True] and called.message.content is None
    assert json.loads(held.message.content) in (["a"], ["b"])
    assert reasoning_of(called.message) == reasoning_of(held.message) == thought


def test_a_forced_call_may_hold_any_text(styled):
    """The model writes just what its template would."""
    tokenizer, arguments = styled.engine.vocabulary.reader, {"city": "a <b> c", "days": 3}
    calls, tools = styled.engine.markup.calls, [tool("weather", city=FIELDS["city"], days=FIELDS["days"])]
    text = f"{calls.middle}{json.dumps(arguments)}"
    if tags := calls.parameters:
        text = f"{tags.first}city{tags.to_string}a <b> c{tags.quote}{tags.between}days{tags.to_value}3{tags.end}"
    text = f"{calls.opening}weather{text}{calls.closing}".replace("\0", "abc").replace("\1", "0")
    prompt = tokenizer.apply_chat_template(user("Hi"), add_generation_prompt=True, tokenize=False)
    with styled.saying("</think>" * prompt.rstrip().endswith("<think>") + text):
        choice = styled.chat(tools=tools, tool_choice="required", max_tokens=300).choices[0]
    assert (calls_of(choice), choice.finish_reason) == ([("weather", arguments)], "tool_calls")


def test_stop_strings_and_log_probabilities_are_for_the_content(styled):
    with styled.saying(styled.style.answer):
        choice = styled.chat(stop=["m.", "n."], logprobs=True).choices[0]
    assert choice.message.content == "".join(entry.token for entry in choice.logprobs.content) == "Rai"
    with styled.saying(styled.style.calls):
        assert calls_of(styled.chat(tools=TOOLS, stop="York").choices[0]) == expected_calls(styled.style)


def test_a_call_that_is_cut_off_is_content(styled):
    text = styled.style.calls[: styled.style.calls.index("York")]
    with styled.saying(text):
        choice = styled.chat(tools=TOOLS).choices[0]
    assert not choice.message.tool_calls and "weather" in choice.message.content and choice.finish_reason == "stop"


def test_the_same_loop_through_responses(styled):
    style, tools = styled.style, [{"type": "function", **own["function"]} for own in TOOLS]
    fields = {"model": NAME, "instructions": "Be brief.", "tools": tools, "temperature": 0}
    with styled.saying(style.calls), styled.client.responses.stream(input="Rain?", **fields) as stream:
        numbers = [event.sequence_number for event in stream]
        streamed, plain = stream.get_final_response(), styled.client.responses.create(input="Rain?", **fields)
    assert numbers == list(range(len(numbers)))
    for response in (streamed, plain):
        calls = response.output[style.reasons :]
        assert [(call.name, json.loads(call.arguments)) for call in calls] == expected_calls(style)
        assert not style.reasons or response.output[0].content[0].text == "Hm."
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Wet."} for call in calls]
    with styled.saying(style.answer) as prompts:
        answer = styled.client.responses.create(input=[*user("Rain?"), *plain.output, *results], **fields)
    assert (answer.output_text, answer.status) == ("Rain.", "completed")
    assert prompts[0].count("Wet.") == len(calls) and "York" in prompts[0] and "Be brief." in prompts[0]
    openai.types.responses.Response.model_validate(answer.model_dump())


@pytest.mark.parametrize("name", STYLES)
def test_any_text_reads_the_same_however_it_is_cut(name):
    style = STYLES[name]
    markup = with_tools(infer_markup(tokenizer := tokenizer_for(style.template)), tokenizer)
    reading = reading_of(markup, "", {own["function"]["name"]: own["function"]["parameters"] for own in TOOLS})

    @given(st.integers(0, 2**32))
    def check(seed):
        chance, text = random.Random(seed), ""
        for source in chance.choices([style.calls, style.answer, " \n", "a <"], k=3):
            start, stop = (chance.choice([end, chance.randint(0, len(source))]) for end in (0, len(source)))
            text += source[start:stop]
        assert read_whole(reading.reader(), text) == read_whole(reading.reader(), [text])

    check()


def test_allowed_tools_and_a_schema_beside_tools():
    style = STYLES["JSON in tags"]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    call = '<call>{"name": "wait", "arguments": {}}</call>'
    with serving(tokenizer=(tokenizer := tokenizer_for(style.template))) as server:
        with saying(call.replace("wait", "weather"), tokenizer):
            assert calls_of(server.chat(tools=TOOLS, tool_choice=allowed).choices[0]) == [("wait", {})]
        with saying(f"{call} {call}", tokenizer):
            forced = server.chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=True).choices[0]
            assert calls_of(forced) == calls_of(server.chat(tools=TOOLS, response_format=SCHEMA).choices[0])
            assert calls_of(forced) == [("wait", {})] * 2
        with saying('["b"]', tokenizer):
            assert server.chat(tools=TOOLS, response_format=SCHEMA).choices[0].message.content == '["b"]'


def test_no_effort_closes_reasoning_that_the_template_opens():
    tokenizer = tokenizer_for(STYLES["parameters in tags"].template)
    with serving(tokenizer=tokenizer) as server, saying("Yes", tokenizer) as prompts:
        assert server.chat(reasoning_effort="none").choices[0].message.content == "Yes"
    assert prompts[0].endswith("<think></think>")

"""Chat templates in the styles that published models use, each with what its model would say."""

import re
from typing import NamedTuple

from tokenizers import AddedToken

from tests.helpers import byte_tokenizer

ARGUMENTS = {"city": 'New "York"\n', "days": 3, "more": {"a": [1.5, "x", True]}}
MORE = '{"a": [1.5, "x", true]}'
JSON = '{"city": "New \\"York\\"\\n", "days": 3, "more": ' + MORE + "}"


class Style(NamedTuple):
    template: str
    calls: str
    """Reasons "Hm.", if it reasons, and calls `weather` with ARGUMENTS. Unless `is_single`, it then calls `wait`."""
    answer: str = "Rain."
    reasons: bool = False
    is_single: bool = False


def tokenizer_for(template, marks=r"<\|[^<>]*\|>|\[/?[A-Z_]{3,}\]"):
    tokenizer = byte_tokenizer(template)
    tokenizer.add_tokens(
        [AddedToken(x, special=True, normalized=False) for x in sorted(set(re.findall(marks, template)))]
    )
    if "</think>" in template:
        tokenizer.add_tokens([AddedToken(x, normalized=False) for x in ("<think>", "</think>")])
    return tokenizer


def _template(calls, before="", prompt="", tools="{{ tools | tojson if tools }}", text="{{ m.content }}", check=""):
    return (
        tools + "{% for m in messages %}" + check + "<start>{{ m.role }}:{% if m.role == 'assistant' %}" + before
        + "{% if m.tool_calls %}" + calls + "{% else %}" + text + "{% endif %}{% else %}{{ m.content }}{% endif %}<end>"
        + "{% endfor %}{% if add_generation_prompt %}<start>assistant:" + prompt + "{% endif %}"
    )  # fmt: skip


def _each(call, between=""):
    separator = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + call + separator + "{% endfor %}"


_THINKS = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
_LITERAL = (
    "{% macro show(x) %}{% if x is string %}<|q|>{{ x }}<|q|>{% elif x is mapping %}{{ '{' }}"
    "{% for k, v in x.items() %}{{ k }}:{{ show(v) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% else %}{{ x | tojson }}{% endif %}{% endmacro %}"
)

STYLES = {
    "JSON in tags": Style(
        _template("{{ m.content }}" + _each("<call>{{ f | tojson }}</call>", " "), _THINKS),
        '<think>\nHm.\n</think>\n\n<call>\n{"name": "weather", "arguments": ' + JSON + "}\n</call>"
        '<call>{"name":"wait","arguments":{}}</call>',
        "<think>Hm.</think> Rain.",
        reasons=True,
    ),
    "a list with short ids": Style(
        _template(
            "[CALLS][" + _each("{{ dict(f, id=c.id) | tojson }}", ", ") + "]",
            check="{{ raise_exception('nine') if m.role == 'tool' and m.tool_call_id | length != 9 }}",
        ),
        '[CALLS][{"name": "weather", "arguments": ' + JSON + ', "id": "abcdefghi"}, {"name": "wait", "arguments": {}}]',
    ),
    "bare JSON, one at a time": Style(
        _template('{"name": "{{ m.tool_calls[0].function.name }}", "parameters": '
                  "{{ m.tool_calls[0].function.arguments | tojson }}}"),
        '{"type": "function", "name": "weather", "parameters": ' + JSON + "}",
        is_single=True,
    ),
    "the name as a key": Style(
        _template("<|tools|>[" + _each('{"{{ f.name }}": {{ f.arguments | tojson }}}', ", ") + "]<|done|>"),
        '<|tools|>[{"weather": ' + JSON + '}, {"wait": {}}]<|done|>',
    ),
    "numbered, with arguments as text": Style(
        _template(_each("<|call|>{{ f.name }}:{{ loop.index0 }}<|with|>{{ '' + f.arguments }}<|over|>"), tools=""),
        f"<|call|>weather:7<|with|>{JSON}<|over|><|call|>wait:8<|with|>{{}}<|over|>",
    ),
    "parameters in tags": Style(
        _template(
            _each(
                "<f={{ f.name }}>{{ '\\n' }}{% for k, v in f.arguments.items() %}<p={{ k }}>{{ '\\n' }}"
                "{{ v | tojson if v is mapping else v }}{{ '\\n' }}</p>{{ '\\n' }}{% endfor %}</f>"
            ),
            "<think>{{ m.reasoning_content }}</think>",
            "<think>",
        ),
        f'Hm.</think><f=weather>\n<p=city>\nNew "York"\n\n</p>\n<p=days>\n3\n</p>\n<p=more>\n{MORE}\n</p>\n</f>'
        "<f=wait>\n</f>",
        "Hm.</think>Rain.",
        reasons=True,
    ),
    "literals with a token for a quote": Style(
        _LITERAL + _template(_each("<|call|>{{ f.name }}{{ show(f.arguments) }}<|over|>")),
        '<|call|>weather{city:<|q|>New "York"\n<|q|>,days:3,more:{a:[1.5,<|q|>x<|q|>,true]}}<|over|>'
        "<|call|>wait{}<|over|>",
    ),
    "as in Python": Style(
        _template(
            "<|calls|>["
            + _each("{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}={{ v | tojson }}"
                    "{{ ', ' if not loop.last }}{% endfor %})", ", ")
            + "]"
        ),
        "<|calls|>[weather(city='New \"York\"\\n', days=3, more={'a': [1.5, 'x', True]}), wait()]",
    ),
    "channels": Style(
        _template(
            "{% set f = m.tool_calls[0].function %} to={{ f.name }}<|in|>tools<|says|>{{ f.arguments | tojson }}",
            "{% if m.thinking %}<|in|>mind<|says|>{{ m.thinking }}<|next|>{% endif %}",
            text="<|in|>final<|says|>{{ m.content }}",
        ),
        "<|in|>mind<|says|>Hm.<|next|><|in|>tools to=weather json<|says|>" + JSON,
        "<|in|>mind<|says|>Hm.<|next|><|in|>final<|says|>Rain.",
        reasons=True,
        is_single=True,
    ),
    "no tools and no system role": Style(
        _template("", tools="", check="{{ raise_exception('roles') if m.role not in ('user', 'assistant') }}"),
        '{"name": "weather", "arguments": ' + JSON + '}\n{"name": "wait", "arguments": {}}',
    ),
}  # fmt: skip

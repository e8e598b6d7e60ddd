"""`attnrewrite generate --prompts`."""

import json
from unittest import mock

import pytest

from attnrewrite import Error
from attnrewrite.cli.source import Source
from attnrewrite.engine.answering import Answering
from attnrewrite.engine.batcher import Batcher
from tests.helpers import run_cli

GOOD = '{"prompt": "Hi"}'


@pytest.fixture(scope="module")
def fast(model_folder):
    return Source(str(model_folder)).compile()


@pytest.fixture
def generate(model_folder, fast, tmp_path, monkeypatch):
    monkeypatch.setattr(Source, "compile", mock.Mock(return_value=fast))

    def run(lines, *flags, encoding="utf-8"):
        (path := tmp_path / "prompts.jsonl").write_text("\r\n".join(lines), encoding=encoding)
        return run_cli(
            "generate", model_folder, "--prompts", path, "--max-new-tokens", 8, "--cache-bytes", "128KiB", *flags
        )

    return run


def records(outcome):
    return [json.loads(line) for line in outcome.out.splitlines()]


@pytest.mark.parametrize(("flags", "encoding"), [([], "utf-8-sig"), (["--raw"], "utf-16")])
def test_each_answer_is_that_of_its_prompt_alone(generate, model_folder, flags, encoding):
    texts = ["Hi", "[red]a\u2028é" * 9, "Why?"]
    first, second, third = (json.dumps({"prompt": text, "id": text[0]}, ensure_ascii=False) for text in texts)
    outcome = generate([first, "", " ", second, third], *flags, encoding=encoding)
    expected = [
        run_cli("generate", model_folder, "--prompt", text, "--max-new-tokens", 8, *flags).out for text in texts
    ]
    assert [record["text"] + "\n" for record in records(outcome)] == expected
    assert [(each["version"], each["line"], each["id"]) for each in records(outcome)] == [
        (1, 1, "H"),
        (1, 4, "["),
        (1, 5, "W"),
    ]
    assert outcome.code == 0 and "3/3" in outcome.err


def test_messages_go_through_the_template(generate):
    talk = [{"role": "system", "content": "No"}, {"role": "user", "content": "Hi"}]
    prompt, turn, both = records(generate([GOOD, *(json.dumps({"messages": each}) for each in (talk[1:], talk))]))
    assert turn == prompt | {"line": 2} and both["prompt_tokens"] == turn["prompt_tokens"] + len("<system\nNo>\n")


def test_a_seed_repeats_the_file_and_not_its_lines(generate):
    first, again = (records(generate([GOOD] * 2, "--temperature", 2, "--seed", 2**63 - 1)) for _ in range(2))
    assert first == again and first[0]["text"] != first[1]["text"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "Hi"', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('"Hi"', "JSON object"),
        ("{}", 'either "prompt" or "messages"'),
        ('{"prompt": "a", "prompt": "b"}', "twice"),
        ('{"prompt": "Hi", "max_tokens": 3}', "'max_tokens' is not known"),
        ('{"prompt": " "}', "not empty"),
        ('{"prompt": 5}', "must be a string"),
        ('{"prompt": "\\ud800"}', "not valid UTF-8"),
        ('{"prompt": "Hi", "id": NaN}', '"id" must be'),
        ('{"messages": []}', "must be a list"),
        ('{"messages": ["Hi"]}', "messages.0: it must be an object"),
        ('{"messages": [{"role": "user"}]}', "messages.0: a user message needs"),
    ],
    ids=lambda text: text[:30],
)
def test_a_malformed_line_is_named_before_the_model_loads(generate, line, cause):
    outcome = generate([GOOD, "", line])
    assert outcome.code == 2 and "prompts.jsonl, line 3" in outcome.err and cause in outcome.err
    assert not Source.compile.called


def test_an_overlong_line_is_named_before_the_first_step(generate):
    with mock.patch.object(Batcher, "step") as step:
        outcome = generate([GOOD, json.dumps({"prompt": "a" * 250})], "--raw")
    assert "line 2: the prompt has 250 tokens, and --max-new-tokens is 8" in outcome.err
    assert outcome.code == 2 and not outcome.out and not step.called


def test_a_line_that_fails_on_the_way_stops_no_other(generate, monkeypatch):
    advance = Answering.advance

    def failing(self, first, logits):
        if len(self.job.tokens) == 20:
            raise Error("bad luck")
        return advance(self, first, logits)

    monkeypatch.setattr(Answering, "advance", failing)
    outcome = generate([json.dumps({"prompt": "a" * 20}), GOOD], "--raw")
    failed, other = records(outcome)
    assert failed == {"version": 1, "line": 1, "error": "bad luck"} and other["text"]
    assert outcome.code == 2 and "1 of 2 prompts failed" in outcome.err


def test_what_cannot_apply_is_refused_by_name(generate, model_folder):
    outcomes = {
        "holds no prompts": generate(["", " "]),
        "--raw turns off": generate(['{"messages": [{"role": "user", "content": "Hi"}]}'], "--raw"),
        "or else --prompts": generate([GOOD], "--prompt", "Hi"),
        "--top-p applies to sampling": generate([GOOD], "--top-p", 0.5),
        "--cache-bytes is 'much'": run_cli("generate", model_folder, "--prompts", "any", "--cache-bytes", "much"),
        "applies only to --prompts": run_cli("generate", model_folder, "--prompt", "Hi", "--cache-bytes", "1GiB"),
    }
    for cause, outcome in outcomes.items():
        assert outcome.code == 2 and cause in outcome.err
    assert not Source.compile.called

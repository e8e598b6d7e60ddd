"""Sample turns, whose every part can be found again in what a chat template makes of them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from attnrewrite.errors import InputError
from attnrewrite.hf.text import Message, message

QUESTION, ANSWER, THOUGHT, RESULT = "zqquestion", "zqanswer", "zqthought", "zqresult"
NAMES, IDS = ("zqnamea", "zqnameb"), ("zqid00001", "zqid00002")
KEYS, STRING, NUMBER = ("zqkeya", "zqkeyb"), "zqstring", 7130529


def tool(name: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind, "description": "A sample."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A sample.", "parameters": parameters}}


TOOLS = [tool(name, **dict.fromkeys(KEYS, "string")) for name in NAMES]


@dataclass(frozen=True)
class Samples:
    render: Callable[..., str]
    variables: dict[str, Any] = field(default_factory=dict)

    def after_question(self, *turns: Message, prompts: bool = False) -> str:
        """It is "" if the template does not take the turns."""
        try:
            text = self.render([message("user", QUESTION), *turns], TOOLS, goes_on=prompts, **self.variables)
        except InputError:
            return ""
        return text.partition(QUESTION)[2]

    def prompt(self) -> str:
        return self.after_question(prompts=True).rstrip()

    def answer(self) -> str:
        return self.after_question(message("assistant", ANSWER))


def calling(*arguments: Any, content: str | None = "", ids: tuple[str, ...] = IDS) -> Message:
    calls = [
        {"id": ids[index], "type": "function", "function": {"name": NAMES[index], "arguments": own}}
        for index, own in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def result(call_id: str = IDS[0]) -> Message:
    return {"role": "tool", "tool_call_id": call_id, "name": NAMES[0], "content": RESULT}

"""The bodies of requests. The engine checks the ranges of the settings that it takes."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from attnrewrite.limits import MOST_BIASES, MOST_CHOICES, MOST_LOGPROBS, MOST_SERVED_NEW_TOKENS, MOST_TOOLS
from attnrewrite.serve.refusals import Refusal

# Fields of OpenAI's API and of other servers that would change the answer, each with the value that changes nothing.
_NOT_HONOURED: dict[str, Any] = {
    **dict.fromkeys(("audio", "function_call", "web_search_options", "chat_template", "truncate_prompt_tokens")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs")),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "grammar", "allowed_token_ids", "prompt_logprobs")),
    **dict.fromkeys(("use_beam_search", "continue_final_message", "include_stop_str_in_output", "no_stop_trim"), False),
    **dict.fromkeys(("add_generation_prompt", "skip_special_tokens"), True),
    **{name: [] for name in ("functions", "stop_token_ids", "bad_words")},
    "suffix": "",
    "min_tokens": 0,
    "best_of": 1,
    "modalities": ["text"],
    "verbosity": "medium",
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _prompts(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


def _text(content: Any) -> Any:
    """Parts that are all text become one. The engine checks any others."""
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        return "\n".join(part["text"] for part in content)
    return content


def _arguments(value: Any) -> Any:
    """They travel as a string, and chat templates take a mapping."""
    return from_json(value or "{}", allow_inf_nan=False) if isinstance(value, str) else value


# Without this, a list of a million wrong items would get a million errors.
_FAIL_FAST = Field(fail_fast=True)
_Length = Annotated[int, Field(ge=0, le=MOST_SERVED_NEW_TOKENS)]
_Alternatives = Annotated[int, Field(ge=0, le=MOST_LOGPROBS)]


class _Object(BaseModel):
    """Unknown fields are ignored, since routers add some, and null stands for the default."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class Named(_Object):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class Function(Named):
    description: str = ""
    parameters: dict[str, Any] = Field(default={"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = Field(default=False, exclude=True)


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(_Object):
    function: Named


class Called(_Object):
    name: str
    arguments: Annotated[dict[str, Any], BeforeValidator(_arguments)] = {}


class ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | list[Any] | None, BeforeValidator(_text)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], _FAIL_FAST] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        if isinstance(self.content, list) and self.role != "user":
            raise ValueError(f'each part of a {self.role} message must be {{"type": "text", "text": ...}}')
        return self


class JsonSchema(_Object):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise Refusal('the type json_schema needs "json_schema": {"schema": ...} beside it', "response_format")
        return self.json_schema.definition


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(_Object):
    """What chat and text completions share."""

    not_honoured: ClassVar[dict[str, Any]]

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: _Length | None = None
    max_completion_tokens: _Length | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[Annotated[int, Field(strict=False)], float], Field(max_length=MOST_BIASES)] = {}
    seed: int | None = None
    stop: Annotated[list[str], _FAIL_FAST, BeforeValidator(_listed)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    cache_salt: str = ""

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            # Unlike Python's parser, this one refuses deep nesting and lone surrogates.
            given = from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(f"the body is not valid JSON: {error}") from None
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None
        for name, harmless in cls.not_honoured.items():
            if given.get(name) not in (None, harmless):
                raise Refusal(f"{name} is not supported here. Leave it out.", name)
        return body


class CompletionBody(Body):
    not_honoured = _NOT_HONOURED | {"tools": [], "add_special_tokens": True}

    prompt: Annotated[
        list[str | Annotated[list[int], _FAIL_FAST]],
        Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    echo: bool = False
    logprobs: _Alternatives | None = None


class ChatBody(Body):
    not_honoured = _NOT_HONOURED | {"echo": False}

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


def _refusal(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False, include_input=False)[0]
    # The place also names the member of a union that was tried, which means nothing to a client.
    place = ".".join(str(part) for part in first["loc"] if part != "str" and "[" not in str(part))[:200]
    return Refusal(f"{place or 'the body'}: {first['msg'].removeprefix('Value error, ')}", place or None)

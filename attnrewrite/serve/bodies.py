"""The bodies of requests. The engine checks the ranges of the settings that it takes."""

import codecs
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from attnrewrite.markup.messages import has_images
from attnrewrite.serve.refusals import Refusal
from attnrewrite.support.limits import (
    MOST_BIASES,
    MOST_CHOICES,
    MOST_LOGPROBS,
    MOST_MESSAGES,
    MOST_SERVED_NEW_TOKENS,
    MOST_STOPS,
    MOST_TOOLS,
)

# Fields of OpenAI's API and of other servers that would change the answer, each with the values that change nothing.
NOT_HONOURED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("audio", "function_call", "web_search_options", "moderation", "chat_template"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("json_schema", "regex", "ebnf", "grammar", "allowed_token_ids", "prompt_logprobs"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "max_new_tokens"), ()),
    "n_predict": (-1,),
    "top_n_sigma": (-1, 0),
    **dict.fromkeys(("use_beam_search", "continue_final_message", "include_stop_str_in_output"), (False,)),
    **dict.fromkeys(("no_stop_trim", "min_tokens", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), (0,)),
    **dict.fromkeys(("top_a", "mirostat", "mirostat_mode", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("dynatemp_range", "smoothing_factor", "epsilon_cutoff", "eta_cutoff"), (0,)),
    **dict.fromkeys(("typical_p", "typical", "tfs", "tfs_z", "repeat_penalty", "rep_pen", "length_penalty"), (1,)),
    **dict.fromkeys(("best_of", "num_beams", "guidance_scale", "add_generation_prompt", "skip_special_tokens"), (1,)),
    **dict.fromkeys(("functions", "bad_words", "logits_processors", "samplers", "stop_regex"), ([],)),
    "suffix": ("",),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _whole(value: Any) -> Any:
    """Some languages write 16 as 16.0."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**64 else value


def _prompts(value: Any) -> Any:
    is_one = isinstance(value, str) or (isinstance(value, list) and value and isinstance(value[0], int))
    return [value] if is_one else value


# Without this, a list of a million wrong items would get a million errors.
FAIL_FAST = Field(fail_fast=True)
Whole = Annotated[int, BeforeValidator(_whole)]
_Alternatives = Annotated[Whole, Field(ge=0, le=MOST_LOGPROBS)]


class Object(BaseModel):
    """Unknown fields are ignored, since routers add some, and null stands for the default."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("it must be a JSON object")
        return {name: value for name, value in given.items() if value is not None}


class NamedObject(Object):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


class Function(NamedObject):
    description: str = ""
    parameters: dict[str, Any] = Field(default={"type": "object", "properties": {}, "additionalProperties": False})
    strict: bool = Field(default=False, exclude=True)


class Tool(Object):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Object):
    function: NamedObject


class AllowedTools(Object):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[NamedTool], FAIL_FAST]


class ToolChoice(Object):
    """One of the two is given."""

    function: NamedObject | None = None
    allowed_tools: AllowedTools | None = None


def _tool_choice(value: Any) -> Any:
    if value in ("none", "auto", "required"):
        return value
    if not isinstance(value, dict) or (value.get("function") is None) == (value.get("allowed_tools") is None):
        raise ValueError('use "none", "auto", "required", {"function": {"name": ...}} or {"allowed_tools": ...}')
    return ToolChoice.model_validate(value)


class JsonSchema(Object):
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None

    def wanted_schema(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise Refusal('the type json_schema needs "json_schema": {"schema": ...} beside it', "response_format")
        return self.json_schema.definition


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Parsed(Object):
    """A whole body."""

    not_honoured: ClassVar[dict[str, tuple[Any, ...]]] = {}

    model: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            # Unlike Python's parser, this one refuses deep nesting and lone surrogates.
            given = from_json(raw.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(f"the body is not valid JSON: {error}") from None
        return cls.of(given)

    @classmethod
    def of(cls, given: Any) -> Self:
        try:
            body = cls.model_validate(given)
        except ValidationError as error:
            raise _refusal(error) from None
        for name, harmless in cls.not_honoured.items():
            if given.get(name) not in (None, *harmless):
                raise Refusal(f"{name} is not supported here. Leave it out.", name)
        return body

    @property
    def slow_work(self) -> str:
        """What it needs that takes long whatever the body's size, or ""."""
        return ""


class Body(Parsed):
    """What chat and text completions share."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[Whole, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Annotated[Whole, Field(ge=0, le=MOST_SERVED_NEW_TOKENS)] | None = None
    max_completion_tokens: Annotated[Whole, Field(ge=0)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Annotated[Whole, Field(ge=-1)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Annotated[dict[Annotated[int, Field(strict=False)], float], Field(max_length=MOST_BIASES)] = {}
    seed: Whole | None = None
    stop: Annotated[list[str], FAIL_FAST, BeforeValidator(_listed), AfterValidator(lambda x: [*filter(None, x)])] = []
    stop_token_ids: Annotated[list[Whole], Field(max_length=MOST_STOPS, fail_fast=True)] = []
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    cache_salt: str = ""

    @property
    def slow_work(self) -> str:
        return "" if self.response_format.type == "text" else "schema"


class CompletionBody(Body):
    not_honoured = NOT_HONOURED | {"tools": ([],), "add_special_tokens": (True,)}

    prompt: Annotated[
        list[str | Annotated[list[int], FAIL_FAST]],
        Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True),
        BeforeValidator(_prompts),
    ]
    echo: bool = False
    logprobs: _Alternatives | None = None


class ChatBody(Body):
    not_honoured = NOT_HONOURED | {"echo": (False,)}

    messages: list[Any]
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: Annotated[list[Tool], Field(max_length=MOST_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[Any, AfterValidator(_tool_choice)] = "auto"
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def slow_work(self) -> str:
        if has_images(self.messages[:MOST_MESSAGES]):
            return "images"
        is_held = self.tool_choice not in ("none", "auto") or any(tool.function.strict for tool in self.tools)
        return "schema" if is_held else super().slow_work


class TokenizeBody(ChatBody):
    not_honoured: ClassVar = {"chat_template": (), "continue_final_message": (False,)}

    prompt: str | None = None
    messages: list[Any] = []
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Parsed):
    tokens: Annotated[list[int], FAIL_FAST]


def _refusal(error: ValidationError) -> Refusal:
    first = error.errors(include_url=False, include_input=False)[0]
    # The place also names the member of a union that was tried, which means nothing to a client.
    place = ".".join(str(part) for part in first["loc"] if part != "str" and "[" not in str(part))[:200]
    return Refusal(f"{place or 'the body'}: {first['msg'].removeprefix('Value error, ')}", place or None)

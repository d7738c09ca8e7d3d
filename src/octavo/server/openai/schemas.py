"""The bodies of requests. Types are checked here, and values where the Python API checks them."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator
from pydantic_core import PydanticCustomError

from octavo.server.core import limits

_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Object(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    # Fields that ask for a missing feature, unless they have the value given here.
    MISSING: ClassVar[dict[str, Any]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > limits.FIELDS:  # each unknown one would get an error of its own
            raise PydanticCustomError("fields", f"it has more than {limits.FIELDS} fields")
        return {k: v for k, v in data.items() if v is not None and v != cls.MISSING.get(k)}


class StreamOptions(Object):
    MISSING = {"include_obfuscation": False}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Object):
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # a schema is always enforced


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Object):
    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None
    json_object: bool | None = None


class Function(Object):
    model_config = ConfigDict(extra="allow")

    name: str = Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(Object):
    model_config = ConfigDict(extra="allow")

    type: Literal["function"] = "function"
    function: Function


class Part(Object):
    """One that is not text is refused where the Python API refuses it."""

    model_config = ConfigDict(extra="allow")

    type: str = "text"
    text: str | None = None


class Message(Object):
    model_config = ConfigDict(extra="allow")  # templates read fields of their own

    role: str
    content: str | Annotated[list[Part | str], Field(fail_fast=True)] | None = None
    tool_calls: list[dict[str, Any]] | None = Field(None, fail_fast=True)


class Body(Object):
    model: str | None = None


class Sampling(Object):
    """The fields that `SamplingParams` takes as they are."""

    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=limits.STOPS)] | None = None
    stop_token_ids: _Ids | None = Field(None, max_length=limits.TOKEN_IDS)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    prompt_logprobs: int | None = None
    detokenize: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=limits.TOKEN_IDS)
    allowed_token_ids: _Ids | None = Field(None, max_length=limits.TOKEN_IDS)
    bad_words: list[_Stop] | None = Field(None, max_length=limits.BAD_WORDS)


class Generation(Body, Sampling):
    MISSING = {
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1,
        "spaces_between_special_tokens": True,
        "return_tokens_as_token_ids": False,
        "store": False,
        "suffix": "",
        "modalities": ["text"],
    }

    stream: bool = False
    stream_options: StreamOptions | None = None
    echo: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    priority: int = 0
    return_token_ids: bool = False
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)
    # Labels, which cannot change an answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: str | None = None


class CompletionBody(Generation):
    prompt: (
        str
        | _Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_Ids], Field(fail_fast=True)]
    )
    logprobs: int | None = None
    add_special_tokens: bool = True


class Conversation(Object):
    """What a chat template is given, besides the messages."""

    tools: list[Tool] | None = Field(None, max_length=limits.TOOLS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: _Effort | None = None


class ChatBody(Generation, Conversation):
    messages: list[Message] = Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False


class TokenizeBody(Body, Conversation):
    prompt: str | None = None
    messages: list[Message] | None = Field(
        None, min_length=1, max_length=limits.MESSAGES, fail_fast=True
    )
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: _Ids

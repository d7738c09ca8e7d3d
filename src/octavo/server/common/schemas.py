"""The fields that the dialects share, and the conversation that each is translated into.

Types are checked here, and values where the Python API checks them.
"""

import difflib
import functools
from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator
from pydantic_core import PydanticCustomError

from octavo.console import log
from octavo.server.core import limits
from octavo.spec.errors import RequestError, shown

Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=limits.STOP_LENGTH)]
Stops = Annotated[list[Stop], Field(max_length=limits.STOPS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r'^[^"\\\x00-\x1f]+$', max_length=256)]

_logged: set[str] = set()


class Object(BaseModel):
    """An unknown field is ignored, and logged once."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, json_schema_extra={"additionalProperties": True}
    )

    # Fields that ask for a missing feature, unless they have the value given here.
    MISSING: ClassVar[dict[str, Any]] = {}
    # Those that cannot change an answer.
    LABELS: ClassVar[Collection[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > limits.FIELDS:
            raise PydanticCustomError("fields", f"it has more than {limits.FIELDS} fields")
        given = {k: v for k, v in data.items() if v is not None and v != cls.MISSING.get(k)}
        if cls.model_config["extra"] == "forbid":
            for name in given.keys() - _known(cls):
                del given[name]
                if name not in cls.LABELS:
                    _log_once(name, cls)
        return given


class Open(Object):
    """A part of a conversation, to which clients add fields of their own."""

    model_config = ConfigDict(extra="allow")


@functools.cache
def _known(kind: type[Object]) -> frozenset[str]:
    names = (field.alias or name for name, field in kind.model_fields.items())
    return frozenset((*names, *kind.MISSING))


def _log_once(name: str, kind: type[Object]) -> None:
    if (quoted := shown(name[:80])) in _logged or len(_logged) >= limits.UNKNOWN_FIELDS:
        return
    _logged.add(quoted)
    nearest = difflib.get_close_matches(name[:80], _known(kind), n=1, cutoff=0.85)
    hint = f" Did you mean {nearest[0]}?" if nearest else ""
    log.warning("Ignoring the unknown field %s in requests.%s", quoted, hint)


def only(what: str, *types: str) -> BeforeValidator:
    """Refuses other types by name. The first is that of an object that names none."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if (kind := value.get("type") or types[0]) not in types:
            raise PydanticCustomError("unsupported", "{x}", {"x": f"the {what} {shown(kind)}"})
        return value | {"type": kind}

    return BeforeValidator(check)


class JsonSchema(Object):
    LABELS = ("name", "description", "strict")  # a schema is always enforced

    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Object):
    MISSING = {
        "disable_any_whitespace": False,
        "disable_additional_properties": False,
        "whitespace_pattern": None,
        "structural_tag": None,
    }

    json_schema: str | dict[str, Any] | None = Field(None, alias="json")
    regex: str | None = None
    choice: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None
    json_object: bool | None = None


class Function(Open):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None

    @property
    def is_strict(self) -> bool:
        return (self.model_extra or {}).get("strict") is True


class Tool(Open):
    type: Literal["function"] = "function"
    function: Function


class Part(Open):
    """One that is not text is refused where the Python API refuses it."""

    type: str = "text"
    text: str | None = None


class Message(Open):
    role: str
    content: str | Annotated[list[Part | str], Field(fail_fast=True)] | None = None
    tool_calls: list[dict[str, Any]] | None = Field(None, fail_fast=True)


class TextPart(Object):
    type: Literal["text"] = "text"
    text: str


class Prediction(Object):
    type: Literal["content"] = "content"
    content: str | Annotated[list[TextPart], Field(max_length=limits.MESSAGES, fail_fast=True)]

    @property
    def text(self) -> str:
        parts = self.content
        return parts if isinstance(parts, str) else "".join(part.text for part in parts)


Messages = Annotated[list[Message], Field(min_length=1, max_length=limits.MESSAGES, fail_fast=True)]


class Body(Object):
    model: str | None = None
    request_id: str | None = None

    def grammar_field(self) -> str | None:
        """The field from which a grammar may be compiled."""
        return None

    def own_names(self) -> dict[str, str | None]:
        """The field behind each parameter of the core that this body spells differently."""
        return {"structured_outputs": self.grammar_field()}


class Steering(Object):
    """The fields of `SamplingParams` that every dialect takes."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: Ids | None = Field(None, max_length=limits.TOKEN_IDS)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    logit_bias: dict[str, Any] | None = Field(None, max_length=limits.TOKEN_IDS)
    allowed_token_ids: Ids | None = Field(None, max_length=limits.TOKEN_IDS)
    bad_words: list[Stop] | None = Field(None, max_length=limits.BAD_WORDS)


class Sampling(Steering):
    """The fields that `SamplingParams` takes as they are."""

    n: int | None = None
    max_tokens: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool | None = None


class Common(Body, Steering):
    """What every route that generates takes."""

    MISSING = {
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "repetition_detection")),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar")),
        "chat_template": None,
        "watermarking": False,
    }
    LABELS: ClassVar[Collection[str]] = (
        *("user", "metadata", "safety_identifier", "service_tier", "session_id", "store"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_control", "verbosity"),
        *("vllm_xargs", "stream_interval", "media_io_kwargs", "mm_processor_kwargs"),
    )

    stream: bool = False
    structured_outputs: StructuredOutputs | None = None
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    def grammar_field(self) -> str | None:
        return "structured_outputs" if self.structured_outputs else None


class Generation(Common, Sampling):
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"
    add_special_tokens: bool = False
    logprob_token_ids: list[Annotated[StrictInt, Field(ge=0)]] | None = Field(
        None, max_length=limits.LOGPROB_TOKEN_IDS
    )

    def answer_schema(self) -> dict[str, Any] | None:
        if (form := self.response_format) is None or form.type == "text":
            return None
        if form.type == "json_object":
            return {"type": "object"}
        if form.json_schema is None:
            raise RequestError("response_format needs the field json_schema.", "response_format")
        return form.json_schema.json_schema

    def grammar_field(self) -> str | None:
        return super().grammar_field() or ("response_format" if self.response_format else None)


class Templated(Object):
    """What a chat template is given, besides the messages."""

    tools: list[Tool] | None = Field(None, max_length=limits.TOOLS)
    documents: list[dict[str, Any]] | None = Field(None, max_length=limits.MESSAGES, fail_fast=True)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None


class Dialogue(Common):
    """What every route that answers a conversation takes."""

    chat_template_kwargs: dict[str, Any] | None = None
    thinking_token_budget: StrictInt | None = Field(None, ge=-1)
    include_reasoning: bool = True

    def shared(self) -> dict[str, Any]:
        """These fields, to begin a `Conversation` with."""
        return {name: getattr(self, name) for name in Dialogue.model_fields}


class Conversation(Generation, Dialogue, Templated):
    """What the core answers. Messages and tools have the form that chat templates read."""

    messages: Messages
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool = True

    def grammar_field(self) -> str | None:
        forced = self.tool_choice not in (None, "none", "auto")
        strict = any(tool.function.is_strict for tool in self.tools or ())
        held = forced or (strict and self.tool_choice != "none" and not self.structured_outputs)
        return "tools" if held else super().grammar_field()

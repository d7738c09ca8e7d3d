"""A request's sampling parameters, checked on their own. The frontend checks them on a model."""

import copy
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Self

from octavo.spec.errors import RequestError, shown, suggest

MAX_CHOICES = 1024
_INT32 = 2**31 - 1


class RequestOutputKind(Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # all so far
    DELTA = 1  # what is new
    FINAL_ONLY = 2  # all, once


@dataclass
class StructuredOutputsParams:
    """The form that an answer must have. Give exactly one field."""

    json: str | dict[str, Any] | None = None  # a JSON schema
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # Lark or GBNF
    json_object: bool | None = None

    def __post_init__(self) -> None:
        name, fields = "structured_outputs", vars(self)
        given = [key for key, value in fields.items() if value not in (None, False)]
        if len(given) != 1:
            raise RequestError(f"{name} needs exactly one of {', '.join(fields)}.", name)
        kind, value = given[0], fields[given[0]]
        if kind == "choice":
            self.choice = value = [valid_text(name, each) for each in _items(name, value)]
        elif kind != "json_object" and not (kind == "json" and isinstance(value, dict)):
            valid_text(name, value)
        if value in ("", []):
            raise RequestError(f"{name} has an empty {kind}. Fill it or leave it out.", name)


@dataclass
class SamplingParams:
    """How to generate. The names, defaults and meanings are vLLM's."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = 16  # None for the rest of the context
    min_tokens: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    output_kind: RequestOutputKind = field(default=RequestOutputKind.CUMULATIVE, kw_only=True)
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        self.n = whole("n", self.n, 1, MAX_CHOICES)
        self.temperature = _real("temperature", self.temperature, 0, 1e6)
        self.top_p = _real("top_p", self.top_p, 0, 1, above=True)
        self.top_k = whole("top_k", self.top_k, -1, 2**63 - 1)
        self.min_p = _real("min_p", self.min_p, 0, 1)
        self.presence_penalty = _real("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = _real("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = _real("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        if self.seed is not None:
            self.seed = whole("seed", self.seed, -(2**63), 2**63 - 1)
        if self.max_tokens is not None:
            self.max_tokens = whole("max_tokens", self.max_tokens, 1, 2**63 - 1)
        self.min_tokens = whole("min_tokens", self.min_tokens, 0, self.max_tokens or _INT32)
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(self, name)) is not None:
                setattr(self, name, whole(name, 1 if count is True else count, -1, _INT32))
        self.stop = _strings("stop", self.stop)
        self.bad_words = _strings("bad_words", self.bad_words)
        self.stop_token_ids = token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                raise RequestError("allowed_token_ids is empty. Leave it out.", "allowed_token_ids")
        if self.logit_bias is not None:
            self.logit_bias = _biases(self.logit_bias)
        if not isinstance(kind := self.output_kind, RequestOutputKind):
            raise RequestError(
                f"output_kind must be a RequestOutputKind, not {shown(kind)}.", "output_kind"
            )
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True.", "stop")
        if self.structured_outputs is not None:
            self.structured_outputs = _structured(self.structured_outputs)

    def clone(self) -> Self:
        """A copy, checked again, since fields may have been assigned to."""
        twin = copy.copy(self)
        twin.__post_init__()
        return twin


def whole(name: str, value: Any, low: int, high: int) -> int:
    integral = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not integral or not low <= value <= high:
        raise RequestError(
            f"{name} must be a whole number from {low} to {high}, not {shown(value)}.", name
        )
    return int(value)


def token_ids(name: str, value: Any) -> list[int]:
    return [
        each if type(each) is int and 0 <= each <= _INT32 else whole(name, each, 0, _INT32)
        for each in _items(name, value)
    ]


def valid_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise RequestError(f"{name} must be text, not {shown(value)}.", name)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} has a lone surrogate at character {error.start}. Send valid Unicode.", name
        ) from None
    return value


def _real(name: str, value: Any, low: float, high: float, above: bool = False) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not real or not low <= value <= high or (above and value == low):
        span = f"above {low:g} and at most {high:g}" if above else f"from {low:g} to {high:g}"
        raise RequestError(f"{name} must be a number {span}, not {shown(value)}.", name)
    return float(value)


def _items(name: str, value: Any) -> Iterable[Any]:
    if value is None:
        return ()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise RequestError(f"{name} must be a list, not {shown(value)}.", name)
    return value


def _strings(name: str, value: Any) -> list[str]:
    items = [value] if isinstance(value, str) else _items(name, value)
    strings = [valid_text(name, each) for each in items]
    if "" in strings:
        raise RequestError(f"{name} holds an empty string. Remove it.", name)
    return strings


def _structured(value: Any) -> StructuredOutputsParams:
    """A checked copy. A mapping of the fields will do as well."""
    name, known = "structured_outputs", StructuredOutputsParams.__annotations__
    fields = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if not isinstance(fields, Mapping):
        raise RequestError(f"{name} must be a StructuredOutputsParams, not {shown(value)}.", name)
    for key in fields:
        if key not in known:
            raise RequestError(f"{name} cannot have {shown(key)}; {suggest(str(key), known)}", name)
    return StructuredOutputsParams(**fields)


def _biases(value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise RequestError("logit_bias must map token ids to numbers.", "logit_bias")
    biases = {}
    for token, bias in value.items():
        if isinstance(token, str) and token.isdecimal() and len(token) < 12:
            token = int(token)  # JSON's keys are text
        clamped = min(max(bias, -100), 100) if isinstance(bias, int | float) else bias
        biases[whole("logit_bias", token, 0, _INT32)] = _real("logit_bias", clamped, -100, 100)
    return biases

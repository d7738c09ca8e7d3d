"""The flags of `serve`, some of which `run-batch` takes too."""

import json
import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from octavo.frontend.formats import FORMATS, THOUGHTS
from octavo.server.core import limits
from octavo.spec.errors import OctavoError, shown
from octavo.spec.files import read_template
from octavo.spec.flags import Flags, flag
from octavo.spec.options import EngineOptions
from octavo.spec.values import boolean, choice, integer, json_object, text

E = TypeVar("E", bound=EngineOptions)

UPDATING = "VLLM_ALLOW_RUNTIME_LORA_UPDATING"

_CALLS, _THOUGHTS = ["auto", *sorted(FORMATS)], ["auto", *sorted(THOUGHTS)]


def _texts(value: Any) -> list[str]:
    """One word or several."""
    return [text(word) for word in (value if isinstance(value, list) and value else [value])]


def _keys(value: Any) -> list[str]:
    """A header cannot bear the spaces around a key, nor the line end of a file of secrets."""
    return [key.strip() for key in _texts(value)]


def _origins(value: Any) -> list[str]:
    words = [] if value == [] else _texts(value)
    if len(words) != 1 or not words[0].lstrip().startswith("["):
        return words
    try:
        return _origins(json.loads(words[0]))
    except ValueError:
        raise ValueError(f'must be a list like ["https://a.example"], not {shown(value)}') from None


def _modules(value: Any) -> list[dict[str, Any]]:
    """Each is name=path, or JSON with name, path and perhaps base_model_name."""
    modules = [_module(each) for each in (value if isinstance(value, list) else [value])]
    if len(modules) > limits.ADAPTERS:
        raise ValueError(f"has more than {limits.ADAPTERS} adapters. Name fewer.")
    names = Counter(each["name"] for each in modules)
    for name in (name for name, count in names.items() if count > 1):
        raise ValueError(f"has the name {shown(name)} twice. Give each adapter its own.")
    return modules


def _module(given: Any) -> dict[str, Any]:
    if isinstance(given, str) and not given.lstrip().startswith("{"):
        fields = dict(zip(("name", "path"), map(str.strip, given.split("=", 1)), strict=False))
    else:
        fields = {key: each for key, each in json_object(given).items() if each is not None}
    if not {"name", "path"} <= fields.keys() <= {"name", "path", "base_model_name"}:
        raise ValueError(
            'takes name=path, or JSON with "name", "path" and perhaps "base_model_name", '
            f"not {shown(given)}"
        )
    return {key: text(each) for key, each in fields.items()}


@dataclass(frozen=True)
class ServedEngineOptions(EngineOptions):
    disable_log_stats: bool = flag(False, boolean, "log no throughput under load")


@dataclass(frozen=True)
class ApiOptions(Flags):
    served_model_name: list[str] | None = flag(
        None, _texts, "names that requests may give as their model", many=True
    )
    lora_modules: list[dict[str, Any]] | None = flag(
        None, _modules, "adapters that requests may give as their model, as name=path", many=True
    )
    chat_template: str | None = flag(None, text, "a Jinja file, or the template itself")
    default_chat_template_kwargs: dict[str, Any] | None = flag(
        None, json_object, "JSON of template variables; a request's own win"
    )
    enable_auto_tool_choice: bool = flag(False, boolean, "let the model decide to call tools")
    tool_call_parser: str | None = flag(
        None, choice(_CALLS), f"how the model writes calls: {', '.join(_CALLS)}"
    )
    reasoning_parser: str | None = flag(
        None, choice(_THOUGHTS), f"splits thinking from the answer: {', '.join(_THOUGHTS)}"
    )
    enable_prompt_tokens_details: bool = flag(False, boolean, "report cached tokens in usage")
    chat_template_content_format: str = flag(
        "auto",
        choice(["auto", "string", "openai"]),
        "templates get content as a string, or as a list of parts (openai)",
    )
    exclude_tools_when_tool_choice_none: bool = flag(
        False, boolean, "show no tools to a model that may call none"
    )
    enable_force_include_usage: bool = flag(False, boolean, "end every stream with its usage")
    return_tokens_as_token_ids: bool = flag(False, boolean, "label logprobs as token_id:ID")
    enable_log_requests: bool = flag(False, boolean, "log each request's prompt")
    max_log_len: int = flag(1024, integer(0), "characters or ids of a prompt to log")
    response_store_seconds: int = flag(
        86_400, integer(0), "how long /v1/responses keeps an answer; 0 keeps none"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.enable_auto_tool_choice and not self.tool_call_parser:
            raise OctavoError(
                f"--enable-auto-tool-choice needs --tool-call-parser ({', '.join(_CALLS)})."
            )

    def with_room(self, options: E) -> E:
        """Unless told otherwise, the host keeps all the adapters that the server starts with."""
        if not self.lora_modules:
            return options
        if not options.enable_lora:
            raise OctavoError("--lora-modules needs --enable-lora. Add it.")
        wanted = max(len(self.lora_modules), options.max_loras)
        return replace(options, max_cpu_loras=options.max_cpu_loras or wanted)

    def read_template(self) -> str | None:
        return self.chat_template and read_template(self.chat_template)


@dataclass(frozen=True)
class HttpOptions(Flags):
    host: str = flag("127.0.0.1", text, "the address to listen on; 0.0.0.0 for every one")
    port: int = flag(8000, integer(0, 65535), "0 takes any that is free")
    uds: str | None = flag(None, text, "a Unix socket to listen on instead", guards=True)
    api_key: list[str] | None = flag(
        None,
        _keys,
        "keys of which a request must bear one (default: $VLLM_API_KEY)",
        many=True,
        guards=True,
    )
    allowed_origins: list[str] | None = flag(
        None,
        _origins,
        "web origins that may call the server (default: all)",
        many=True,
        guards=True,
    )
    ssl_keyfile: str | None = flag(None, text, "the private key, for HTTPS", guards=True)
    ssl_certfile: str | None = flag(None, text, "the certificate, for HTTPS", guards=True)
    root_path: str | None = flag(None, text, "the path under which a proxy offers the server")
    uvicorn_log_level: str = flag(
        "info",
        choice(["critical", "error", "warning", "info", "debug", "trace"]),
        "warning or above hides the line for each request",
    )
    disable_uvicorn_access_log: bool = flag(False, boolean, "log no line for each request")
    shutdown_timeout: int = flag(300, integer(0), "seconds that open requests get after SIGTERM")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(self.keys):
            raise OctavoError("VLLM_API_KEY is set, but empty. Give it a key, or unset it.")
        self.updates_adapters  # noqa: B018 (refuses a bad value before the model loads)

    @property
    def updates_adapters(self) -> bool:
        try:
            return boolean(os.environ.get(UPDATING) or False)
        except ValueError as error:
            raise OctavoError(f"{UPDATING} {error}") from None

    @property
    def keys(self) -> list[str]:
        inherited = os.environ.get("VLLM_API_KEY")
        return self.api_key or ([] if inherited is None else [inherited.strip()])

"""The bodies of completions, chats and the tokenizer's routes."""

from typing import Annotated

from pydantic import Field

from octavo.server.common.schemas import (
    Body,
    Conversation,
    Generation,
    Ids,
    Messages,
    Object,
    Templated,
)


class StreamOptions(Object):
    LABELS = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class ChoicesBody(Generation):
    MISSING = Generation.MISSING | {
        "best_of": 1,
        "use_beam_search": False,
        "length_penalty": 1,
        "spaces_between_special_tokens": True,
        "return_token_offsets": False,
        "return_prompt_text": False,
        "suffix": "",
        "modalities": ["text"],
        **dict.fromkeys(("prompt_embeds", "functions", "function_call", "web_search_options")),
    }

    stream_options: StreamOptions | None = None
    echo: bool = False
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(ChoicesBody):
    MISSING = ChoicesBody.MISSING | {"thinking_token_budget": -1}

    prompt: (
        str
        | Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Ids], Field(fail_fast=True)]
    )
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatBody(ChoicesBody, Conversation):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None

    def own_names(self) -> dict[str, str | None]:
        names = super().own_names() | {"prompt": "messages", "logprobs": "top_logprobs"}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names


class TokenizeBody(Body, Templated):
    MISSING = dict.fromkeys(["chat_template"])

    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: Ids

"""The forms of a prompt."""

from typing import NotRequired, TypedDict

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]
    prediction: NotRequired[str | list[int]]  # of the answer, to draft from


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only given back in the output
    cache_salt: NotRequired[str]
    prediction: NotRequired[str | list[int]]


PromptType = str | list[int] | TextPrompt | TokensPrompt

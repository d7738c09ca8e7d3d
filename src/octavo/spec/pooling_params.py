"""A pooling request's parameters, checked on their own. The frontend checks them on a model."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from octavo.spec.errors import RequestError, shown, suggest
from octavo.spec.pooling import CLASSIFY, EMBED, TOKEN_CLASSIFY, TOKEN_EMBED
from octavo.spec.sampling import whole

TASKS = (EMBED, CLASSIFY, TOKEN_EMBED, TOKEN_CLASSIFY)
_TOKENIZATION = ("truncate_prompt_tokens", "truncation_side", "add_special_tokens")


@dataclass(kw_only=True)
class PoolingParams:
    """How to pool. The names and meanings are vLLM's, and None is the model's own setting."""

    use_activation: bool | None = None  # normalizing, softmax or sigmoid
    dimensions: int | None = None
    task: str | None = None
    truncate_prompt_tokens: int | None = None  # -1 for the context's length
    truncation_side: str = "right"  # the side that is cut off
    add_special_tokens: bool = True
    normalize: bool | None = None  # the older name of `use_activation`

    def __post_init__(self) -> None:
        for name in ("use_activation", "normalize", "add_special_tokens"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise RequestError(f"{name} must be true or false, not {shown(value)}.", name)
        if self.dimensions is not None:
            self.dimensions = whole("dimensions", self.dimensions, 1, 2**31 - 1)
        if (keep := self.truncate_prompt_tokens) is not None:
            name = "truncate_prompt_tokens"
            self.truncate_prompt_tokens = whole(name, keep, -1, 2**63 - 1)
            if not keep:
                raise RequestError(f"{name} cannot be 0.", name)
        for name, words in (("task", (None, *TASKS)), ("truncation_side", ("left", "right"))):
            if (word := getattr(self, name)) not in words:
                hint = suggest(shown(word), filter(None, words))
                raise RequestError(f"{name} cannot be {shown(word)}; {hint}", name)

    def clone(self) -> Self:
        """A copy, checked again, since fields may have been assigned to."""
        twin = copy.copy(self)
        twin.__post_init__()
        return twin


def settled(params: Any, tokenization: Any = None, **changes: Any) -> PoolingParams:
    """A checked copy, under vLLM's `tokenization_kwargs` and the changes that are not None."""
    params = PoolingParams() if params is None else params
    if not isinstance(params, PoolingParams):
        raise RequestError(f"expected PoolingParams, not {shown(params)}.", "pooling_params")
    name = "tokenization_kwargs"
    if not isinstance(tokenization, Mapping | None):
        raise RequestError(f"{name} must be a dict, not {shown(tokenization)}.", name)
    given = dict(tokenization or {})
    length = given.pop("max_length", None)  # these two are Transformers' names
    if given.pop("truncation", length is not None):
        given.setdefault("truncate_prompt_tokens", -1 if length is None else length)
    for key in given.keys() - _TOKENIZATION:
        hint = suggest(str(key), _TOKENIZATION)
        raise RequestError(f"{name} cannot have {shown(key)}; {hint}", name)
    pairs = (*given.items(), *changes.items())
    return replace(params, **{key: value for key, value in pairs if value is not None})

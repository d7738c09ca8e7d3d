"""How a model's hidden states become an embedding, a class or a score."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from octavo.spec.graph import Graph

EMBED, TOKEN_EMBED = "embed", "token_embed"
CLASSIFY, TOKEN_CLASSIFY = "classify", "token_classify"


class PoolingType(Enum):
    CLS = "CLS"
    LAST = "LAST"
    MEAN = "MEAN"
    ALL = "ALL"  # a result for each token


class Verdict(NamedTuple):
    """The tokens whose logits a decoder classifies by."""

    tokens: tuple[int, ...]
    contrast: bool = False  # they are a no and a yes, and the one result is their difference


@dataclass(frozen=True)
class Pooler:
    """A back end gives the hidden states. The engine pools them, and runs the head."""

    type: PoolingType
    tasks: tuple[str, ...]  # that it serves: some of embed, classify, token_embed, token_classify
    width: int  # of a result
    head: Graph | None = field(default=None, repr=False)  # takes a pooled row
    labels: tuple[str, ...] = ()  # of a classifier
    use_activation: bool = True  # normalizing, softmax or sigmoid, unless a request says otherwise
    dimensions: int | None = None  # the same for cutting an embedding short
    separates: bool = False  # a pair goes in as two texts, with the tokenizer's separator
    lower_case: bool = False  # texts are lowered before they are tokenized
    prompt: str = ""  # goes before each text, or before the first of a pair
    templated: bool = False  # texts go through the chat template, and the prompt as `system`
    template_kwargs: dict[str, Any] = field(default_factory=dict, hash=False)
    sigmoid: bool = False  # of each class apart, in place of softmax
    verdict: Verdict | None = None  # then the head has only these rows of its matrix
    folders: tuple[str, ...] = ()  # with weights of the head, whose modules are named after them


class Pooling(NamedTuple):
    """What a request asks of a pooler, with the defaults filled in."""

    task: str
    use_activation: bool = True
    dimensions: int | None = None
    second: int | None = None  # the position from which tokens have type 1

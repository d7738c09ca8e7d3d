"""How a model's hidden states become an embedding, a class or a score."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from octavo.spec.graph import Graph


class PoolingType(Enum):
    CLS = "CLS"
    LAST = "LAST"
    MEAN = "MEAN"
    ALL = "ALL"  # a result for each token


@dataclass(frozen=True)
class Pooler:
    """A back end gives the hidden states. The engine pools them, and runs the head."""

    type: PoolingType
    tasks: tuple[str, ...]  # that it serves: some of embed, classify, token_embed, token_classify
    width: int  # of a result
    head: Graph | None = None  # takes a pooled row
    labels: tuple[str, ...] = ()  # of a classifier
    use_activation: bool = True  # normalizing, softmax or sigmoid, unless a request says otherwise
    dimensions: int | None = None  # the same for cutting an embedding short
    separates: bool = False  # a pair goes in as two texts, with the tokenizer's separator
    lower_case: bool = False  # texts are lowered before they are tokenized


class Pooling(NamedTuple):
    """What a request asks of a pooler, with the defaults filled in."""

    task: str
    use_activation: bool = True
    dimensions: int | None = None
    second: int | None = None  # the position from which tokens have type 1

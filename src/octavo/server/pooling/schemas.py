"""The bodies of the pooling routes."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from octavo.server.common.schemas import Body, Ids, Messages, Object, Templated

Texts = Annotated[list[str], Field(fail_fast=True)]

# Clients and releases of vLLM differ in what they call a pair's texts.
QUERIES, DOCUMENTS = ("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")


class PoolingBase(Body):
    MISSING: ClassVar[dict[str, Any]] = {"chat_template": None}
    LABELS: ClassVar[Collection[str]] = ("user", "mm_processor_kwargs", "media_io_kwargs")

    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] = "right"
    add_special_tokens: bool | None = None
    use_activation: bool | None = None
    normalize: bool | None = None
    priority: int = 0
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)


class ClassifyBody(PoolingBase, Templated):
    input: str | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)] | None = None
    messages: Messages | None = None
    add_generation_prompt: bool | None = False

    def own_names(self) -> dict[str, str | None]:
        return {"prompt": "messages" if self.messages else "input"}


class EmbeddingBody(ClassifyBody):
    MISSING = PoolingBase.MISSING | {"embed_dtype": "float32"}

    dimensions: int | None = None
    encoding_format: Literal["float", "base64"] = "float"
    endianness: Literal["native", "little", "big"] = "native"


class PoolingBody(EmbeddingBody):
    task: str | None = None


class PairsBody(PoolingBase):
    MISSING = PoolingBase.MISSING | {"max_tokens_per_doc": 0, "max_tokens_per_query": 0}

    instruction: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ScoreBody(PairsBody):
    queries: str | Texts | None = None
    text_1: str | Texts | None = None
    data_1: str | Texts | None = None
    documents: str | Texts | None = None
    items: str | Texts | None = None
    text_2: str | Texts | None = None
    data_2: str | Texts | None = None

    def given(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if getattr(self, name) is not None]

    def own_names(self) -> dict[str, str | None]:
        return dict.fromkeys(("prompt", "messages"), next(iter(self.given(DOCUMENTS)), None))


class Document(Object):
    text: str


class RerankBody(PairsBody):
    MISSING = PairsBody.MISSING | {"rank_fields": ["text"]}
    LABELS = (*PairsBody.LABELS, "return_documents")

    query: str
    documents: str | Annotated[list[str | Document], Field(fail_fast=True)]
    top_n: int = Field(0, ge=0)

    def own_names(self) -> dict[str, str | None]:
        return dict.fromkeys(("prompt", "messages"), "documents")

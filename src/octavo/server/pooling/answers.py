"""`/v1/embeddings`, `/pooling`, `/classify`, `/score` and `/rerank`"""

import base64
import time
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from octavo.frontend.detokenizer import TextRules
from octavo.frontend.pooling import Order, pair_up
from octavo.server.common import costs
from octavo.server.common.answer import Answer, Context, Json
from octavo.server.common.model import template_variables
from octavo.server.core import limits
from octavo.server.core.encoding import Later, floats
from octavo.server.core.job import Growth, PoolingJob
from octavo.server.pooling import schemas
from octavo.spec.errors import RequestError
from octavo.spec.pooling_params import PoolingParams
from octavo.spec.request import Request

_LIGHT_VALUES = 4096  # about a millisecond


class Pooled(Answer):
    ABILITY: ClassVar[str]
    PREFIX: ClassVar[str]

    job: PoolingJob

    def __init__(self, context: Context, body: schemas.PoolingBase) -> None:
        self._context, self._body = context, body
        self._pooling = context.model.frontend.pooling(self.ABILITY)
        self._name = context.model.name_for(body)
        self._values = 0  # in the results

    def whole(self, grown: list[Growth]) -> Json:
        tokens = self.job.prompt_tokens
        usage: Json = {"prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0}
        if self._context.model.options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self.job.cached}
        head = {"id": f"{self.PREFIX}-{self._context.trace.id}", "object": "list"}
        made = {"model": self._name, "created": int(time.time())}
        return {**head, **made, **self._results(), "usage": usage}

    def heavy(self, grown: list[Growth]) -> bool:
        return self._values + 64 * len(self.job.requests) > _LIGHT_VALUES

    @abstractmethod
    def _results(self) -> Json: ...

    def _order(self, framed: bool = True, **own: Any) -> Order:
        body = self._body
        framed = framed if body.add_special_tokens is None else body.add_special_tokens
        params = PoolingParams(
            use_activation=body.use_activation,
            normalize=body.normalize,
            truncate_prompt_tokens=body.truncate_prompt_tokens,
            truncation_side=body.truncation_side,
            add_special_tokens=framed,
            **own,
        )
        reserve = self._context.claim.reserver(costs.TOKENIZER)
        return Order(params, None, body.priority, body.cache_salt or "", reserve)

    def _accept(self, made: Iterable[Request], field: str) -> None:
        """Claims each request's memory as it is made, with that of its result."""
        claim, plan = self._context.claim, self._context.model.plan
        requests: list[Request] = []
        tokens = longest = largest = 0
        for request in made:
            requests.append(request)
            length, wanted = len(request.prompt), request.pooling
            values = (wanted and wanted.dimensions) or self._pooling.pooler.width
            values *= length if wanted and wanted.task.startswith("token_") else 1
            tokens, longest = tokens + length, max(longest, length)
            self._values, largest = self._values + values, max(largest, values)
            sizes = len(requests), (tokens, longest), (self._values, largest)
            claim.hold({field: costs.of_pooling(*sizes, plan)})
        self.job = PoolingJob(requests, TextRules(requests[0].params, None), claim)


class Inputs(Pooled):
    """It has a result for each text."""

    def _read(self, body: schemas.ClassifyBody, **own: Any) -> None:
        context, given = self._context, body.input
        if (given is None) == (body.messages is None):
            raise RequestError("give either input or messages.", "input")
        order = self._order(not body.messages, **own)
        if body.messages:
            given = context.model.render(body.messages, body, context.claim)
        if given == []:
            raise RequestError("input is empty. Give at least one text.", "input")
        several = isinstance(given, list) and not isinstance(given[0], int)
        prompts: Sequence[Any] = list(given or ()) if several else [given]
        _check_count(prompts, "input")
        for prompt in prompts:
            context.log_prompt(prompt)
        self._accept(self._pooling.requests(prompts, order), "input")


class Embeddings(Inputs):
    ABILITY, PREFIX = "embed", "embd"
    OBJECT = KEY = "embedding"

    def __init__(self, context: Context, body: schemas.EmbeddingBody) -> None:
        super().__init__(context, body)
        self._read(body, task=getattr(body, "task", "embed"), dimensions=body.dimensions)
        order = ">" if body.endianness == "big" else "<"
        self._binary = f"{order}f4" if body.encoding_format == "base64" else None

    def _results(self) -> Json:
        items = (
            {"index": index, "object": self.OBJECT, self.KEY: self._written(values)}
            for index, values in enumerate(self.job.pooled)
        )
        return {"data": Later(items)}

    def _written(self, values: Any) -> Any:
        if self._binary:
            return base64.b64encode(values.astype(self._binary).tobytes()).decode()
        return floats(values) if values.ndim == 1 else Later(map(floats, values))


class Raw(Embeddings):
    ABILITY, PREFIX = "encode", "pool"
    OBJECT, KEY = "pooling", "data"


class Classes(Inputs):
    ABILITY = PREFIX = "classify"

    def __init__(self, context: Context, body: schemas.ClassifyBody) -> None:
        super().__init__(context, body)
        self._read(body, task="classify")

    def _results(self) -> Json:
        return {"data": Later(self._items())}

    def _items(self) -> Iterator[Json]:
        labels = self._pooling.pooler.labels
        for index, probs in enumerate(self.job.pooled):
            label = labels[probs.argmax()] if labels else None
            yield {
                "index": index,
                "label": label,
                "probs": floats(probs),
                "num_classes": len(probs),
            }


class Pairs(Pooled):
    """It has a score for each pair of texts."""

    ABILITY = "score"

    def _read(
        self, body: schemas.PairsBody, queries: Any, documents: Any, names: tuple[str, str]
    ) -> None:
        context, pooling = self._context, self._pooling
        _check_count(documents, names[1])
        pairs = pair_up(queries, documents, names)
        if sum(len(query) + len(document) for query, document in pairs) > limits.PAIRED_TEXT:
            raise RequestError(
                f"the pairs have over {limits.PAIRED_TEXT} characters, with the query counted for "
                "each document. Shorten the query, or split the request.",
                names[0],
            )
        variables = template_variables(body.chat_template_kwargs)
        variables |= {"instruction": body.instruction} if body.instruction else {}
        render = pooling.score_template(
            variables,
            defaults=context.model.options.default_chat_template_kwargs,
            reserve=context.claim.reserver(costs.TEMPLATE),
        )
        for text in dict.fromkeys(text for pair in pairs for text in pair):
            context.log_prompt(text)
        self._scoring = scoring = pooling.scoring(pairs)
        order = self._order(task=pooling.score_task)
        self._accept(pooling.score_requests(scoring.inputs, order, render=render), names[1])


class Scores(Pairs):
    PREFIX = "score"

    def __init__(self, context: Context, body: schemas.ScoreBody) -> None:
        super().__init__(context, body)
        names = first, second = _one_of(body, schemas.QUERIES), _one_of(body, schemas.DOCUMENTS)
        self._read(body, getattr(body, first), getattr(body, second), names)

    def _results(self) -> Json:
        scores = enumerate(self._scoring.scores(self.job.pooled))
        return {"data": [{"index": at, "object": "score", "score": score} for at, score in scores]}


class Ranking(Pairs):
    PREFIX = "rerank"

    def __init__(self, context: Context, body: schemas.RerankBody) -> None:
        super().__init__(context, body)
        given = [body.documents] if isinstance(body.documents, str) else body.documents
        self._texts = [each if isinstance(each, str) else each.text for each in given]
        self._top = body.top_n or None
        context.claim.hold({costs.ANSWER: costs.of_echoes(self._texts)})
        self._read(body, body.query, self._texts, ("query", "documents"))

    def heavy(self, grown: list[Growth]) -> bool:
        return super().heavy(grown) or sum(map(len, self._texts)) > 16 * _LIGHT_VALUES

    def _results(self) -> Json:
        scores = self._scoring.scores(self.job.pooled)
        best = sorted(range(len(scores)), key=lambda at: -scores[at])[: self._top]
        results = (
            {"index": at, "document": {"text": self._texts[at]}, "relevance_score": scores[at]}
            for at in best
        )
        return {"results": Later(results)}


def _check_count(texts: Sequence[Any], field: str) -> None:
    if not isinstance(texts, str) and len(texts) > limits.CHOICES:
        raise RequestError(f"{field} has over {limits.CHOICES} texts. Split the request.", field)


def _one_of(body: schemas.ScoreBody, names: tuple[str, ...]) -> str:
    if len(given := body.given(names)) != 1:
        raise RequestError(f"give exactly one of {', '.join(names)}.", (given or names)[0])
    return given[0]

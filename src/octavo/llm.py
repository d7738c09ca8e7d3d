"""The Python API."""

import functools
import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from octavo.engine.arg_utils import EngineArgs
from octavo.engine.offline import OfflineEngine
from octavo.engine.offline_pooling import Pooled, pool_all
from octavo.frontend.pooling import Order, pair_up
from octavo.lora.request import LoRARequest
from octavo.spec import outputs
from octavo.spec.adapters import Adapter
from octavo.spec.errors import OctavoError, RequestError
from octavo.spec.files import read_template
from octavo.spec.options import EngineOptions
from octavo.spec.outputs import RequestOutput
from octavo.spec.pooling_params import PoolingParams, settled
from octavo.spec.sampling import SamplingParams

Prompt = str | list[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Pooling = PoolingParams | Sequence[PoolingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A model that is loaded and ready. The keyword arguments are the engine's flags."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **engine_flags: Any,
    ) -> None:
        options = EngineOptions.from_keywords({"model": model, **engine_flags})
        template = chat_template and read_template(str(chat_template))
        self._loaded: OfflineEngine | None = OfflineEngine(options)
        if template:
            self._loaded.frontend.use_template(template, "chat_template")
        self._loaded.start()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Completes the prompts, and returns their outputs in order.

        If any request is bad, this raises `OctavoError` and none is run.
        """
        return self._complete(_many(prompts), sampling_params, priority, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        tools: list[dict[str, Any]] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        lora_request: Loras = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several."""
        self._offline.frontend.check("generate")
        several = isinstance(messages, Sequence) and messages and isinstance(messages[0], list)
        prompts = [
            self._offline.frontend.input_processor.tokenizer("messages").render_chat(
                conversation,
                chat_template_kwargs,
                tools=tools,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
                continue_final_message=continue_final_message,
            )
            for conversation in (messages if several else [messages])
        ]
        return self._complete(prompts, sampling_params, None, lora_request, use_tqdm, True)

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: Pooling = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Pooled]:
        """A pooling model's results as arrays, in order. The default task is the model's own.

        If any prompt is bad, this raises `OctavoError` and gives no result.
        """
        make, many = self._offline.frontend.pooling("encode").requests, _many(prompts)
        if isinstance(prompts, list | tuple) and not prompts:
            return []
        changes = {"task": pooling_task, "truncate_prompt_tokens": truncate_prompt_tokens}
        orders = self._orders(len(many), pooling_params, lora_request, tokenization_kwargs, changes)
        return pool_all(self._offline, many, orders, make, use_tqdm)

    def embed(
        self, prompts: Prompt | Sequence[Prompt], pooling_params: Pooling = None, **settings: Any
    ) -> list[outputs.EmbeddingRequestOutput]:
        """An embedding of each prompt. It takes the settings of `encode`."""
        self._offline.frontend.check("embed")
        pooled = self.encode(prompts, pooling_params, pooling_task="embed", **settings)
        return _as_lists(pooled, outputs.EmbeddingRequestOutput, outputs.EmbeddingOutput)

    def classify(
        self, prompts: Prompt | Sequence[Prompt], pooling_params: Pooling = None, **settings: Any
    ) -> list[outputs.ClassificationRequestOutput]:
        """The probability of each class, for each prompt. It takes the settings of `encode`."""
        self._offline.frontend.check("classify")
        pooled = self.encode(prompts, pooling_params, pooling_task="classify", **settings)
        return _as_lists(pooled, outputs.ClassificationRequestOutput, outputs.ClassificationOutput)

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        *,
        pooling_params: Pooling = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
        lora_request: Loras = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[outputs.ScoringRequestOutput]:
        """How well each document of `data_2` fits the one query of `data_1`, or its own."""
        pooling = self._offline.frontend.pooling("score")
        pairs = pair_up(data_1, data_2, ("data_1", "data_2"))
        changes = {"task": pooling.score_task, "truncate_prompt_tokens": truncate_prompt_tokens}
        orders = self._orders(
            len(pairs), pooling_params, lora_request, tokenization_kwargs, changes
        )
        scoring = pooling.scoring(pairs, len(set(map(id, orders))) == 1)
        if scoring.places:  # an order for each text
            orders = [each for each in orders for _ in range(2)][: len(scoring.inputs)]
        render = pooling.score_template(chat_template_kwargs, chat_template=chat_template)
        make = functools.partial(pooling.score_requests, render=render)
        pooled = pool_all(self._offline, scoring.inputs, orders, make, use_tqdm)
        scores = scoring.scores([each.outputs.data for each in pooled])
        places: Any = scoring.places or [(at,) for at in range(len(pairs))]
        return [
            outputs.ScoringRequestOutput(
                "_".join(pooled[at].request_id for at in own),
                outputs.ScoringOutput(score),
                [token for at in own for token in pooled[at].prompt_token_ids],
                sum(pooled[at].num_cached_tokens for at in own),
            )
            for own, score in zip(places, scores, strict=True)
        ]

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, from Transformers."""
        return self._offline.frontend.input_processor.tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        """The parameters that apply when none are given."""
        return SamplingParams(**self._offline.frontend.defaults)

    def reset_prefix_cache(self) -> bool:
        """Forgets all cached prefixes."""
        with self._offline.exclusive():
            self._offline.engine.forget()
        return True

    def close(self) -> None:
        """Writes what `kv_cache_dir` is to have, frees the memory, and ends the ranks."""
        offline, self._loaded = self._loaded, None
        if offline:
            offline.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _offline(self) -> OfflineEngine:
        if self._loaded is None:
            raise OctavoError("this LLM is closed. Make a new one.")
        return self._loaded

    def _complete(
        self,
        prompts: list[Any],
        params: Any,
        priority: Any,
        loras: Loras,
        show: bool,
        templated: bool = False,
    ) -> list[RequestOutput]:
        offline, count = self._offline, len(prompts)
        params = self.get_default_sampling_params() if params is None else params
        requests = zip(
            prompts,
            _one_each("sampling_params", params, count),
            _one_each("priority", priority or 0, count),
            self._adapters(loras, count),
            strict=True,
        )
        processors = []
        for _, run in itertools.groupby(requests, key=lambda request: id(request[1])):
            own, (shared, *_), priorities, adapters = zip(*run, strict=True)
            asked = zip(own, priorities, adapters, strict=True)
            processors += offline.accept_all(asked, shared, templated)
        offline.complete(processors, show)
        return [processor.output for processor in processors]

    def _adapters(self, loras: Loras, count: int) -> list[Adapter | None]:
        """Each is read at most once, however few the engine keeps."""
        given, found = _one_each("lora_request", loras or None, count), dict[str, Adapter]()
        with self._offline.exclusive():  # reading takes locks that a fork would inherit
            for each in given:
                if each is not None and repr(each) not in found:
                    found[repr(each)] = self._offline.adapters.get(each, follow=True)
        return [None if each is None else found[repr(each)] for each in given]

    def _orders(
        self, count: int, params: Pooling, loras: Loras, tokenization: Any, changes: dict[str, Any]
    ) -> list[Order]:
        """Inputs with the same settings get the same object."""
        made: dict[tuple[int, int], Order] = {}
        orders, adapters = [], self._adapters(loras, count)
        for own, adapter in zip(_one_each("pooling_params", params, count), adapters, strict=True):
            if (key := (id(own), id(adapter))) not in made:
                made[key] = Order(settled(own, tokenization, **changes), adapter)
            orders.append(made[key])
        return orders


def _many(prompts: Any) -> list[Any]:
    single = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    many = [prompts] if single else list(prompts)
    return [many] if not many or isinstance(many[0], numbers.Integral) else many  # one prompt's ids


def _as_lists(pooled: list[Pooled], outer: Any, inner: Any) -> list[Any]:
    return [
        outer(p.request_id, inner(p.outputs.data.tolist()), p.prompt_token_ids, p.num_cached_tokens)
        for p in pooled
    ]


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} items for {count} prompts.", name)
    return value

"""The Python API."""

import itertools
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from octavo.engine.arg_utils import EngineArgs
from octavo.engine.offline import OfflineEngine, refuse_adapter
from octavo.spec.errors import OctavoError, RequestError
from octavo.spec.files import read_template
from octavo.spec.options import EngineOptions
from octavo.spec.outputs import RequestOutput
from octavo.spec.sampling import SamplingParams

Prompt = str | list[int] | Mapping[str, Any]
Messages = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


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
            self._loaded.frontend.input_processor.tokenizer("chat_template").use_template(template)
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
        lora_request: object = None,
    ) -> list[RequestOutput]:
        """Completes the prompts, and returns their outputs in order.

        If any request is bad, this raises `OctavoError` and none is run.
        """
        refuse_adapter(lora_request)
        single = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)
        many: list[Any] = [prompts] if single else list(prompts)
        if not many or isinstance(many[0], numbers.Integral):
            many = [many]  # the token ids of one prompt
        return self._complete(many, sampling_params, priority, use_tqdm)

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
        lora_request: object = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several."""
        refuse_adapter(lora_request)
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
        return self._complete(prompts, sampling_params, None, use_tqdm, templated=True)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, from Transformers."""
        return self._offline.frontend.input_processor.tokenizer("get_tokenizer").hf

    def get_default_sampling_params(self) -> SamplingParams:
        """The parameters that apply when none are given."""
        return SamplingParams(**self._offline.frontend.defaults)

    def reset_prefix_cache(self) -> bool:
        """Forgets all cached prefixes."""
        with self._offline.exclusive():
            self._offline.engine.scheduler.forget()
        return True

    def close(self) -> None:
        """Frees the weights, the cache and the threads, and ends the ranks."""
        offline, self._loaded = self._loaded, None
        if offline:
            offline.engine.close()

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
        self, prompts: list[Any], params: Any, priority: Any, show: bool, templated: bool = False
    ) -> list[RequestOutput]:
        offline, count = self._offline, len(prompts)
        params = self.get_default_sampling_params() if params is None else params
        requests = zip(
            prompts,
            _one_each("sampling_params", params, count),
            _one_each("priority", priority or 0, count),
            strict=True,
        )
        processors = []
        for _, run in itertools.groupby(requests, key=lambda request: id(request[1])):
            own, (shared, *_), priorities = zip(*run, strict=True)
            processors += offline.accept_all(zip(own, priorities, strict=True), shared, templated)
        offline.complete(processors, show)
        return [processor.output for processor in processors]


def _one_each(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise RequestError(f"{name} has {len(value)} items for {count} prompts.", name)
    return value

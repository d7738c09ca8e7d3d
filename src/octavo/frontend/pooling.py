"""Checks a pooling model's texts and parameters, and makes requests of them."""

import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from octavo.frontend.input_processor import InputProcessor, read_prompt
from octavo.frontend.template import ChatPrompt
from octavo.frontend.texts import Pair, Render, Texts, Tokens, kept
from octavo.frontend.windows import Reserve
from octavo.spec.adapters import Adapter
from octavo.spec.errors import RequestError
from octavo.spec.plan import Plan
from octavo.spec.pooling import Pooler, Pooling
from octavo.spec.pooling_params import PoolingParams
from octavo.spec.request import Request
from octavo.spec.sampling import SamplingParams, valid_text

_UNUSED = SamplingParams(max_tokens=1)
_PAIR = ("query", "document")  # their roles in a template


class Order(NamedTuple):
    """What some texts share. Their parameters have a task."""

    params: PoolingParams
    adapter: Adapter | None = None
    priority: int = 0
    cache_salt: str = ""
    reserve: Reserve | None = None


class Scoring(NamedTuple):
    """The inputs whose results give some pairs their scores."""

    inputs: Sequence[Any]  # the pairs, or their texts
    places: list[tuple[int, int]] | None  # of each pair's texts, if its score is their cosine

    def scores(self, pooled: Sequence[Any]) -> list[float]:
        if self.places is None:
            return [float(each[0]) for each in pooled]
        vectors = [each.astype(np.float64) for each in pooled]
        units = [each / max(np.sqrt((each * each).sum()), 1e-12) for each in vectors]
        return [float((units[a] * units[b]).sum()) for a, b in self.places]


class PoolingProcessor:
    def __init__(self, plan: Plan, pooler: Pooler, input_processor: InputProcessor) -> None:
        self.pooler = pooler
        self.has_template = False  # one was passed, so pairs go through it whatever it holds
        self._inputs, self._most = input_processor, plan.max_model_len

    @property
    def score_task(self) -> str | None:
        """A classifier of one label scores pairs, and an embedder their cosines."""
        if "classify" in self.pooler.tasks and self.pooler.width == 1:
            return "classify"
        return "embed" if "embed" in self.pooler.tasks else None

    def requests(
        self, prompts: Sequence[Any], order: Order, first: int | None = 0
    ) -> Iterator[Request]:
        """Takes what `InputProcessor.tokenize` does. Errors number them from `first`, if any."""
        make, params = self._maker(order, "text", first), order.params
        read = [(each, "") if type(each) is str else _read(each) for each in prompts]
        texts = [valid_text("prompt", each) for each, _ in read if isinstance(each, str)]
        tokenized = self._singles(texts, order)
        keep = kept(params, self._most) or self._most + 1
        for prompt, salt in read:
            if isinstance(prompt, str):
                tokens = next(tokenized)
            else:
                tokens = Tokens(
                    prompt[-keep:] if params.truncation_side == "left" else prompt[:keep]
                )
            yield make(tokens, salt)

    def scoring(self, pairs: list[Pair], alike: bool = True) -> Scoring:
        """If all pairs are `alike` in their settings, an embedder takes each text once."""
        if self.score_task == "classify":
            return Scoring(pairs, None)
        texts = [text for pair in pairs for text in pair]
        if not alike:
            return Scoring(texts, [(at, at + 1) for at in range(0, len(texts), 2)])
        place = {text: at for at, text in enumerate(dict.fromkeys(texts))}
        return Scoring(list(place), [(place[a], place[b]) for a, b in pairs])

    def score_requests(
        self, inputs: Sequence[Any], order: Order, first: int = 0, *, render: Render | None
    ) -> Iterator[Request]:
        """Takes the inputs of a `Scoring`."""
        if self.score_task != "classify":
            return self.requests(inputs, order, None)  # which are not in the caller's order
        make, texts = self._maker(order, "pair", first), self._texts(order)
        if render:
            tokenized = texts.templated(inputs, render)
        elif self.pooler.separates:
            queries = {a: self.pooler.prompt + a for a in {a for a, _ in inputs}}  # one copy each
            tokenized = texts.pairs([(queries[a], b) for a, b in inputs])
        else:
            tokenized = (next(self._singles([a + b], order)) for a, b in inputs)
        return (make(tokens, "") for tokens in tokenized)

    def score_template(
        self, variables: Mapping[str, Any] | None = None, **settings: Any
    ) -> Render | None:
        """A chat template that gets the roles query and document, if pairs go through one."""
        tokenizer = self._inputs.tokenizer("scoring")
        own = all(re.search(f"""['"]{role}['"]""", tokenizer.templates()) for role in _PAIR)
        passed = self.has_template or settings.get("chat_template")
        if self.score_task == "classify" and (own or passed or self.pooler.templated):
            return self._template(_PAIR, variables, **settings)
        if variables or settings.get("chat_template"):
            raise RequestError(
                "this model scores without a template, so it takes no instruction and no "
                "template's variables. Leave them out.",
                "instruction" if "instruction" in (variables or ()) else "chat_template_kwargs",
            )
        return None

    def _pooling(self, params: PoolingParams) -> Pooling:
        pooler, dimensions = self.pooler, params.dimensions
        if (task := params.task or pooler.tasks[0]) not in pooler.tasks:
            served = ", ".join(pooler.tasks)
            raise RequestError(f"this model has no task {task}. Choose from {served}.", "task")
        if not task.endswith("embed"):
            if dimensions:
                raise RequestError("only embeddings have dimensions. Leave it out.", "dimensions")
        elif (dimensions := dimensions or pooler.dimensions) and dimensions > pooler.width:
            raise RequestError(
                f"dimensions is {dimensions}, but this model's embeddings have {pooler.width}.",
                "dimensions",
            )
        given = (params.use_activation, params.normalize, pooler.use_activation)
        return Pooling(task, next(each for each in given if each is not None), dimensions)

    def _singles(self, texts: list[str], order: Order) -> Iterator[Tokens]:
        if not texts:
            return iter(())
        if isinstance(texts[0], ChatPrompt):  # a request's messages, which have had their template
            return self._texts(order).singles(texts)
        if self.pooler.templated:
            render = self._template(("user",), None, reserve=order.reserve)
            return self._texts(order).templated([(text,) for text in texts], render)
        prompt = self.pooler.prompt
        return self._texts(order).singles([prompt + text for text in texts] if prompt else texts)

    def _template(
        self, roles: tuple[str, ...], variables: Mapping[str, Any] | None, **settings: Any
    ) -> Render:
        tokenizer = self._inputs.tokenizer("a text")
        instruction = (variables or {}).get("instruction") or self.pooler.prompt
        settings["defaults"] = dict(self.pooler.template_kwargs) | (settings.get("defaults") or {})
        system = [{"role": "system", "content": instruction}] if instruction else []

        def render(*texts: str) -> ChatPrompt:
            messages = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=True)]
            return tokenizer.render_chat(system + messages, variables, **settings)

        return render

    def _texts(self, order: Order) -> Texts:
        return Texts(self._inputs.tokenizer("a text"), self._most, order.params, order.reserve)

    def _maker(
        self, order: Order, noun: str, first: int | None
    ) -> Callable[[Tokens, str], Request]:
        inputs, plain = self._inputs, self._pooling(order.params)
        priority, indices = inputs.priority(order.priority), itertools.count(first or 0)

        def make(tokens: Tokens, salt: str) -> Request:
            (ids, second), index = tokens, next(indices)
            if not 0 < len(ids) <= self._most:
                which = f"a {noun}" if first is None else f"the {noun} at index {index}"
                problem = (
                    f"has over {self._most} tokens. {inputs.limit}. Shorten it, or set "
                    "truncate_prompt_tokens to -1."
                    if ids
                    else "is empty. Send at least one token."
                )
                raise RequestError(f"{which} {problem}", "prompt")
            inputs.check_ids("prompt", ids)
            return Request(
                inputs.next_id(),
                array("i", ids),
                _UNUSED,
                max_tokens=1,
                seed=0,
                priority=priority,
                cache_salt=salt or order.cache_salt,
                adapter=order.adapter,
                pooling=plain._replace(second=second) if second else plain,
            )

        return make


def pair_up(queries: Any, documents: Any, names: tuple[str, str]) -> list[Pair]:
    """One query goes with every document, and several each with their own."""
    first, second = map(_several, names, (queries, documents))
    if len(first) not in (1, len(second)):
        raise RequestError(
            f"{names[0]} has {len(first)} texts, and {names[1]} has {len(second)}. Give one "
            "query, or one for each document.",
            names[0],
        )
    return list(zip(first * (len(second) // len(first)), second, strict=True))


def _several(name: str, given: Any) -> list[str]:
    single = isinstance(given, str | Mapping) or not isinstance(given, Iterable)
    items = [given] if single else list(given)
    if not items:
        raise RequestError(f"{name} is empty. Give at least one text.", name)
    plain = (each.get("prompt", each) if isinstance(each, Mapping) else each for each in items)
    return [valid_text(name, each) for each in plain]


def _read(prompt: Any) -> tuple[str | list[int], str]:
    """The text or the ids, and the salt."""
    text, tokens = read_prompt(prompt)
    salt = prompt.get("cache_salt") if isinstance(prompt, Mapping) else None
    return text if tokens is None else tokens, valid_text("cache_salt", salt or "")

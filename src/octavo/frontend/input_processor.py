"""Checks a prompt and its parameters against the model, so that the engine meets no bad request."""

import functools
import itertools
import random
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from octavo import grammars
from octavo.frontend.messages import text_alone
from octavo.frontend.tokenizer import Tokenizer
from octavo.frontend.windows import WIDEST, Reserve
from octavo.spec.errors import RequestError, shown
from octavo.spec.options import EngineOptions
from octavo.spec.plan import Plan
from octavo.spec.request import Grammar, Request, Thinking
from octavo.spec.sampling import SamplingParams, token_ids, valid_text, whole

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt", "prediction"}


def read_prompt(prompt: Any) -> tuple[Any, list[int] | None]:
    """Its text, and its ids if it came as such."""
    if isinstance(prompt, Mapping):
        if "multi_modal_data" in prompt:
            raise text_alone("multi_modal_data", "prompt")
        if unknown := set(prompt) - _PROMPT_KEYS:
            raise RequestError(f"a prompt cannot have {shown(unknown.pop())}.", "prompt")
        if "prompt_token_ids" in prompt:
            return prompt.get("prompt"), token_ids("prompt", prompt["prompt_token_ids"])
        prompt = prompt.get("prompt")
    if isinstance(prompt, list):
        return None, token_ids("prompt", prompt)
    return valid_text("prompt", prompt), None


class InputProcessor:
    def __init__(
        self, options: EngineOptions, plan: Plan, tokenizer: Tokenizer | None, eos: Iterable[int]
    ) -> None:
        self._plan = plan
        self._tokenizer = tokenizer
        self._vocab_size = plan.config.vocab_size
        self._max_logprobs = options.max_logprobs
        self._eos: frozenset[int] = frozenset()
        self.add_eos(eos)
        self._ids = itertools.count()
        self._seeds = random.Random(options.seed)

    def add_eos(self, tokens: Iterable[int | None]) -> None:
        """Makes end tokens of those that the model has. Call it before `vocabulary`."""
        self._eos |= {each for each in tokens if each is not None and 0 <= each < self._vocab_size}

    def tokenizer(self, param: str) -> Tokenizer:
        """The tokenizer, for a field that cannot do without it."""
        if self._tokenizer is None:
            raise RequestError(f"{param} needs a tokenizer. Drop --skip-tokenizer-init.", param)
        return self._tokenizer

    def vocabulary(self) -> grammars.Vocabulary:
        definition = self.tokenizer("structured_outputs").definition()
        return grammars.Vocabulary(definition, self._vocab_size, sorted(self._eos))

    @functools.cached_property
    def compiler(self) -> grammars.Compiler:
        return grammars.Compiler(self.vocabulary())

    def tokenize(
        self,
        prompt: Any,
        add_special_tokens: bool = True,
        keep: int | None = None,
        reserve: Reserve | None = None,
        side: str = "left",
    ) -> tuple[str | None, list[int]]:
        """Takes text, token ids, `{"prompt": …}` or `{"prompt_token_ids": …}`.

        With `keep`, a longer prompt is cut on that `side`, and then has no text.
        """
        if keep and isinstance(prompt, list):
            prompt = prompt[-keep:] if side == "left" else prompt[:keep]
        prompt, tokens = read_prompt(prompt)
        if tokens is not None:
            return prompt, tokens
        if not prompt:
            return "", []  # even if the tokenizer would add a start token
        tokenizer, most = self.tokenizer("a text prompt"), self._plan.max_model_len
        if keep and keep < most:  # to keep more cannot make a prompt fit
            kept, cut = tokenizer.encode_cut(prompt, keep, side, add_special_tokens, reserve)
            return None if cut else str(prompt), kept
        tokens = tokenizer.encode_within(prompt, most, add_special_tokens, reserve)
        if tokens is None:
            raise self._too_long(f"over {most}")
        return str(prompt), tokens

    def prediction(self, expected: Any, reserve: Reserve | None = None) -> Sequence[int]:
        """Takes text or token ids. It is only a hint, so what cannot be used of it is left out."""
        most = self._plan.max_model_len if self._plan.draft_tokens else 0
        if not isinstance(expected, str):
            self.check_ids("prediction", tokens := token_ids("prediction", expected))
            return array("i", tokens[:most])
        if not (valid_text("prediction", expected) and most and self._tokenizer):
            return ()
        tokens, _ = self._tokenizer.encode_cut(expected[:WIDEST], most, "right", False, reserve)
        return array("i", [token for token in tokens if token < self._vocab_size])

    def blank(
        self,
        params: SamplingParams,
        thinking: Thinking | None = None,
        reserve: Reserve | None = None,
    ) -> Request:
        """A request without a prompt. All that are made from it share its parts."""
        if not isinstance(params, SamplingParams):
            raise RequestError(f"expected SamplingParams, not {shown(params)}.", "sampling_params")
        params = params.clone()
        self._check_params(params)
        bad_words = self._spell(params.bad_words or [])
        self._check_bans(params, bad_words)
        grammar = None
        if params.structured_outputs:
            if thinking:  # the tokenizer may have tags that the model lacks
                self.check_ids("messages", (thinking.start or 0, *thinking.before, *thinking.after))
            source = grammars.source_of(params.structured_outputs)
            grammar = Grammar(source, self.compiler.compile(source, reserve), thinking)
        return Request("", (), params, 0, 0, self._eos, bad_words, grammar=grammar)

    def request(
        self, blank: Request, prompt: list[int], priority: int = 0, cache_salt: str = ""
    ) -> Request:
        self._check_prompt(prompt)
        priority = self.priority(priority)
        params, room = blank.params, self._plan.max_model_len - len(prompt)
        return replace(
            blank,
            id=self.next_id(),
            prompt=array("i", prompt),
            max_tokens=min(params.max_tokens or room, room),
            seed=self._seeds.getrandbits(63) if params.seed is None else params.seed,
            priority=priority,
            cache_salt=valid_text("cache_salt", cache_salt),
        )

    def next_id(self) -> str:
        return str(next(self._ids))

    def priority(self, given: Any) -> int:
        if (
            priority := whole("priority", given, -(2**63), 2**63 - 1)
        ) and not self._plan.by_priority:
            raise RequestError("priority needs --scheduling-policy priority.", "priority")
        return priority

    @property
    def limit(self) -> str:
        """Clients such as LiteLLM know the error of a long prompt by these words."""
        plan = self._plan
        limit = f"This model's maximum context length is {plan.max_model_len} tokens"
        if not plan.config.encoder and plan.max_model_len == plan.cache_tokens:
            limit += ", the capacity of the KV cache"
        return limit

    def _check_prompt(self, prompt: list[int]) -> None:
        if not prompt:
            raise RequestError("the prompt is empty. Send at least one token.", "prompt")
        if len(prompt) >= self._plan.max_model_len:
            raise self._too_long(str(len(prompt)))
        self.check_ids("prompt", prompt)

    def _too_long(self, count: str) -> RequestError:
        return RequestError(
            f"the prompt has {count} tokens. {self.limit}, and the answer needs at least one. "
            "Shorten the prompt.",
            "prompt",
        )

    def _check_params(self, params: SamplingParams) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self.check_ids(name, getattr(params, name) or ())
        for name in ("logprobs", "prompt_logprobs"):
            count = getattr(params, name) or 0
            if 0 <= self._max_logprobs < (self._vocab_size if count == -1 else count):
                raise RequestError(
                    f"{name} is {count}, but --max-logprobs allows {self._max_logprobs}.", name
                )
        if params.stop:
            self.tokenizer("stop")

    def _check_bans(self, params: SamplingParams, bad_words: tuple[list[int], ...]) -> None:
        banned = {word[0] for word in bad_words if len(word) == 1}
        if params.min_tokens:
            banned.update(params.stop_token_ids or (), () if params.ignore_eos else self._eos)
        if banned.issuperset(params.allowed_token_ids or range(self._vocab_size)):
            raise RequestError(
                "no token is left to choose: bad_words or min_tokens bans every allowed one.",
                "allowed_token_ids" if params.allowed_token_ids else "min_tokens",
            )

    def check_ids(self, name: str, tokens: Iterable[int]) -> None:
        if (highest := max(tokens, default=0)) >= self._vocab_size:
            raise RequestError(
                f"{name} holds the token id {highest}, but the model's ids end at "
                f"{self._vocab_size - 1}.",
                name,
            )

    def _spell(self, words: list[str]) -> tuple[list[int], ...]:
        """Each word's tokens, at the start of a text and after a space."""
        spellings = [
            self.tokenizer("bad_words").encode(space + word.lstrip(), add_special_tokens=False)
            for word in words
            for space in ("", " ")
        ]
        return tuple(tokens for tokens in spellings if tokens and max(tokens) < self._vocab_size)

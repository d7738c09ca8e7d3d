"""What the engine is asked and what it answers, in tokens. Text stays outside it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from octavo.spec.adapters import Adapter
from octavo.spec.batch import SamplerOutput
from octavo.spec.pooling import Pooling
from octavo.spec.sampling import SamplingParams
from octavo.spec.scores import Scores


class Thinking(NamedTuple):
    """The tokens between which a model may think freely, before a grammar takes hold."""

    start: int | None  # may come first; with None, the model thinks in any case
    ends: tuple[tuple[int, ...], ...]  # any of these runs of tokens
    before: tuple[int, ...] = ()  # forced before the thought
    after: tuple[int, ...] = ()  # and between its end and the grammar


class ThinkingBudget(NamedTuple):
    """How a thought is ended that has run for too many tokens."""

    tokens: int
    opening: tuple[int, ...]  # with which the model begins a thought; none if the prompt has
    ends: tuple[tuple[int, ...], ...]  # any of these runs of tokens
    closing: tuple[int, ...]  # forced


class Grammar(NamedTuple):
    source: str
    compiled: Any  # a `grammars.Compiled`, which cannot leave its process
    thinking: Thinking | None = None


@dataclass(frozen=True)
class Request:
    """A request that has been checked against the plan: the engine can always finish it."""

    id: str
    prompt: Sequence[int]
    params: SamplingParams
    max_tokens: int  # within the context
    seed: int
    eos: frozenset[int] = frozenset()
    bad_words: tuple[list[int], ...] = ()
    priority: int = 0
    cache_salt: str = ""
    grammar: Grammar | None = None
    thinking_budget: ThinkingBudget | None = None
    logprob_token_ids: frozenset[int] = frozenset()  # reported in place of the likeliest tokens
    adapter: Adapter | None = None
    prediction: Sequence[int] = ()  # what the client expects of the answer, to draft from
    pooling: Pooling | None = None  # then `params` are the defaults, and `max_tokens` is 1

    @property
    def namespace(self) -> str:
        """Only requests within one profit from each other's prefixes and answers."""
        return f"{self.adapter.digest.hex() if self.adapter else ''}salt {self.cache_salt}"


class Event(NamedTuple):
    """One more token of one choice, which a step may give several of. Or a pooled result."""

    request_id: str
    choice: int
    sampled: SamplerOutput
    finish_reason: str | None = None  # stop, length, or error, which comes with no token
    stop_token: int | None = None  # which of `stop_token_ids` ended the choice
    cached_tokens: int = 0
    prompt_scores: Scores | None = None  # with choice 0's first token
    not_finite: bool = False  # the error came from the logits, not from what the request bans
    problem: str | None = None  # or from a limit that its grammar has met
    pooled: Any = None  # a NumPy array of float32. It comes with the reason stop, and no token.
    restored_tokens: int = 0  # of the cached ones, those that came from the tiers

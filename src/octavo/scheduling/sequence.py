"""One choice of a request, as the scheduler sees it."""

import hashlib
import itertools
from collections import deque
from functools import cached_property

from octavo.kv_cache.block_pool import hash_block
from octavo.kv_cache.manager import Tables
from octavo.spec.request import Request
from octavo.spec.scores import Scores

_IDS = itertools.count(1)


class Prompt:
    """What the choices of a request share."""

    def __init__(self, request: Request, namespace: str | None) -> None:
        self.request = request
        # Sequences share blocks within a namespace. With none, blocks are not even hashed.
        self.shares = namespace is not None
        # The namespace's, and then those of the prompt's full blocks.
        self.block_hashes = [hashlib.sha256((namespace or "").encode()).digest()]


class Sequence:
    def __init__(
        self, prompt: Prompt, choice: int, priority: int, arrival: int, group: deque["Sequence"]
    ) -> None:
        self.request = request = prompt.request
        self.id = next(_IDS)  # never used again, even by another scheduler
        self.choice = choice
        self.group = group  # what one client asked for at once, from the first that is unfinished
        self.rank = (priority, True)  # and whether it follows another of its group
        self.arrival = arrival
        self.block_tables: Tables = []  # for each cache group; none while it waits
        self.branch_points: tuple[int, ...] = ()  # entries where later prompts may differ
        self.num_computed_tokens = 0  # in the cache, or on their way in a submitted step
        self.num_pending_tokens = 0  # that submitted steps will add, or whose masks are awaited
        self.draft: list[int] = []  # guesses, which the step with its last token checks
        self.runs_ahead = False  # whether a step may take its token from the step before
        self.logits_index = 0  # of its latest logits request, within that step
        self.cached_tokens: int | None = None  # the prefix hit when it first ran
        self.near_tokens: int | None = None  # its hit before the tiers restored more
        self.restored_tokens = 0  # of `cached_tokens`, those from the tiers
        self.finished = False
        # Scores of the prompt from its second token on, and how many have been scheduled.
        wanted = choice == 0 and request.params.prompt_logprobs is not None
        self.prompt_scores = Scores() if wanted else None
        self.scored = 0
        self.hit_limit = len(request.prompt) + request.max_tokens  # a pooler needs the rows after
        self.shares = prompt.shares
        self._prompt_hashes = prompt.block_hashes
        self._own_hashes: list[bytes] = []

    def __lt__(self, other: "Sequence") -> bool:
        """The lower runs first and is preempted last."""
        return (self.rank, self.arrival) < (other.rank, other.arrival)

    @cached_property
    def tokens(self) -> list[int]:
        """Copied late, because most of a large request's choices only wait."""
        return list(self.request.prompt)

    @property
    def leads(self) -> bool:
        return not self.rank[1]

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def scoring(self) -> bool:
        return self.prompt_scores is not None and self.scored < len(self.request.prompt) - 1

    @property
    def skippable(self) -> int:
        """How many tokens a prefix hit may cover: those whose logits nobody waits for."""
        return self.scored if self.scoring else min(len(self.tokens) - 1, self.hit_limit)

    def forget(self) -> None:
        """Frees what has grown. A finished sequence stays in its group while its leader runs."""
        self.tokens, self._own_hashes = [], []

    def block_hash(self, index: int, block_size: int) -> bytes:
        shared, own = self._prompt_hashes, self._own_hashes
        in_prompt = len(self.request.prompt) // block_size
        while (known := len(shared) - 1 + len(own)) <= index:
            tokens = self.tokens[known * block_size : (known + 1) * block_size]
            (shared if known < in_prompt else own).append(hash_block((own or shared)[-1], tokens))
        return shared[index + 1] if index < in_prompt else own[index - in_prompt]

"""One choice of a request, as the scheduler sees it."""

import hashlib

from octavo.scheduling.pool import chain
from octavo.spec.batch import Picked
from octavo.spec.request import Request


class Sequence:
    def __init__(
        self, request: Request, choice: int, order: tuple[int, int], namespace: str | None
    ) -> None:
        self.request = request
        self.choice = choice
        self.order = order  # lower runs first and is preempted last
        self.tokens = list(request.prompt)
        self.blocks: list[int] = []
        self.computed = 0  # tokens that are in the cache, or on their way in a submitted step
        self.drawing = 0  # tokens that submitted steps will add
        self.runs_ahead = False  # whether a step may take its token from the step before
        self.pick = 0  # where the last of its draws is among the picks of its step
        self.cached_tokens: int | None = None  # the prefix hit when it first ran
        self.finished = False
        # Scores of the prompt from its second token on, and how many have been scheduled.
        self.prompt_scores: list[Picked] = []
        self.scored = 0
        self.scores_prompt = choice == 0 and request.params.prompt_logprobs is not None
        # Sequences share blocks within a namespace. With none, blocks are not even hashed.
        self.shares = namespace is not None
        self._names = [hashlib.sha256((namespace or "").encode()).digest()]

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def skippable(self) -> int:
        """How many tokens a prefix hit may cover: those whose logits nobody waits for."""
        if self.scores_prompt and self.scored < len(self.request.prompt) - 1:
            return self.scored
        return len(self.tokens) - 1

    def block_name(self, index: int, block_size: int) -> bytes:
        while len(self._names) <= index + 1:
            start = (len(self._names) - 1) * block_size
            self._names.append(chain(self._names[-1], self.tokens[start : start + block_size]))
        return self._names[index + 1]

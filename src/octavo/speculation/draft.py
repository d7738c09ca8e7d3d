"""A sequence's guesses for one step, and how likely each kind of guess has been to be right."""

from collections.abc import Callable, Container, Hashable, Iterable
from typing import NamedTuple, Protocol

from octavo.scheduling.sequence import Sequence
from octavo.spec.batch import SamplingMetadata

_TRUST = 4  # a prior counts as so many tries


class Guess(NamedTuple):
    token: int
    kind: Hashable  # guesses of a kind are about equally sure
    prior: float  # its chance, until that of its kind is known
    family: Hashable = None  # a wider kind that it counts for too


class Odds:
    """A sequence's start from those of all sequences. Old tries fade."""

    def __init__(self, common: "Odds | None" = None) -> None:
        self._common = common
        self._kept = 0.95 if common else 0.995
        self._counts: dict[Hashable, tuple[float, float]] = {}  # right, and tried

    def chance(self, kind: Hashable, prior: float) -> float:
        right, tried = self._counts.get(kind, (0.0, 0.0))
        if self._common:
            prior = self._common.chance(kind, prior)
        return (right + _TRUST * prior) / (tried + _TRUST)

    def record(self, kind: Hashable, right: bool) -> None:
        before, tried = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = self._kept * before + right, self._kept * tried + 1
        if self._common:
            self._common.record(kind, right)


class Draft:
    """Takes guesses while the chance that all are right is above `floor`, the price of a row."""

    def __init__(
        self,
        sequence: Sequence,
        odds: Odds,
        floor: float,
        limit: int,
        ends: Container[int],
        metadata: Callable[[Sequence, int, list[int]], SamplingMetadata],
    ) -> None:
        """No guess is one of `ends`. `metadata` tells how a position is drawn, after a draft."""
        self.sequence, self.odds, self.floor = sequence, odds, floor
        self.position = len(sequence.tokens)
        self._limit, self._ends, self._metadata = limit, ends, metadata
        self.clear()

    @property
    def open(self) -> bool:
        return len(self.guesses) == len(self.tokens) < self._limit

    def clear(self) -> None:
        self.tokens: list[int] = []
        self.guesses: list[Guess] = []  # with any that was turned down, which still teaches
        self.chance = 1.0

    def add(self, guess: Guess) -> bool:
        """Whether it was taken. The draft must be open."""
        self.guesses.append(guess)
        chance = self.chance * self.odds.chance(guess.kind, guess.prior)
        if taken := chance > self.floor and guess.token not in self._ends:
            self.tokens.append(guess.token)
            self.chance = chance
        return taken

    def extend(self, guesses: Iterable[Guess]) -> None:
        for guess in guesses:
            if not (self.open and self.add(guess)):
                break

    def metadata(self) -> SamplingMetadata:
        """For the next guess, with the random number that the target will draw with."""
        return self._metadata(self.sequence, self.position + len(self.tokens), self.tokens)

    def learn(self) -> None:
        """Once the sequence has gone on."""
        for guess, token in zip(self.guesses, self.sequence.tokens[self.position :], strict=False):
            self.odds.record(guess.kind, guess.token == token)
            if guess.family:
                self.odds.record(guess.family, guess.token == token)
            if guess.token != token:
                break


class Drafter(Protocol):
    def propose(self, drafts: list[Draft]) -> None:
        """Adds guesses to drafts, or replaces those that it can do better than."""

    def finish(self, sequence: Sequence) -> None: ...

    def forget(self) -> None:
        """Drops what it has kept of finished sequences."""

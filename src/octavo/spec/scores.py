"""The logprobs of a run of tokens."""

from array import array
from collections.abc import Iterator

from octavo.spec.batch import NO_TOKEN, SamplerOutput

SCORE_BYTES = 14  # of one logprob here, with the arrays' slack


class Scores:
    """Holds `SamplerOutput` in a thirtieth of the memory that dictionaries of `Logprob` take."""

    __slots__ = ("_counts", "_ranks", "_top_logprobs", "_top_tokens", "logprobs", "tokens")

    def __init__(self) -> None:
        self.tokens, self._ranks, self._counts, self._top_tokens = (array("i") for _ in range(4))
        self.logprobs, self._top_logprobs = array("d"), array("d")

    def __iter__(self) -> Iterator[SamplerOutput]:
        top = zip(self._top_tokens, self._top_logprobs, strict=True)
        for *own, count in zip(self.tokens, self.logprobs, self._ranks, self._counts, strict=True):
            yield SamplerOutput._make([*own, [next(top) for _ in range(count)]])

    @property
    def failed(self) -> bool:
        """Whether the logits of any position were not finite."""
        return NO_TOKEN in self.tokens

    def append(self, sampled: SamplerOutput) -> None:
        self.tokens.append(sampled.token)
        self.logprobs.append(sampled.logprob)
        self._ranks.append(sampled.rank)
        self._counts.append(len(sampled.top))
        self._top_tokens.extend([token for token, _ in sampled.top])
        self._top_logprobs.extend([logprob for _, logprob in sampled.top])


def ranked(sampled: SamplerOutput) -> dict[int, tuple[float, int]]:
    """The logprob and the rank of the actual token, and then of the likeliest."""
    if sampled.token == NO_TOKEN:
        return {}
    top = {token: (logprob, rank) for rank, (token, logprob) in enumerate(sampled.top, 1)}
    return {sampled.token: (sampled.logprob, sampled.rank)} | top

"""Guesses that a sequence goes on as some text did after the same last tokens.

Tokens are kept as the characters of strings. Python searches those so fast that an index would cost
more to build than it saves.
"""

import sys
from collections import deque
from collections.abc import Iterable, Iterator

from octavo.scheduling.sequence import Sequence
from octavo.spec.speculation import LONGEST_MATCH, Speculation
from octavo.speculation.draft import Draft, Guess

REMEMBERED_TOKENS = 2**17  # of earlier answers, in all
_LEAD = 4  # tokens of its prompt that go before an answer, so that its start can be found
_END = chr(sys.maxunicode)  # of a text; no vocabulary is so large


class Lookup:
    """Searches the request's prediction, the sequence itself and, for `suffix`, earlier answers."""

    def __init__(self, settings: Speculation) -> None:
        self._shortest = settings.prompt_lookup_min
        self._longest = min(settings.prompt_lookup_max, LONGEST_MATCH)
        self._most = settings.suffix_decoding_max_cached_requests * (settings.method == "suffix")
        self._texts: dict[Sequence, tuple[str, str]] = {}  # its own, and its prediction
        self.forget()

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            sequence = draft.sequence
            own, predicted = self._texts.get(sequence) or ("", _predicted(sequence))
            self._texts[sequence] = own + _text(sequence.tokens[len(own) :]), predicted
            draft.extend(self.guesses(sequence, ()))

    def guesses(self, sequence: Sequence, after: Iterable[int]) -> Iterator[Guess]:
        """What follows its tokens, as `propose` last saw them, and these. For any thread."""
        own, predicted = self._texts.get(sequence, ("", ""))
        own += _text(after)
        texts = predicted, own, self._answers.get(sequence.request.namespace, "")
        best, length = None, self._shortest - 1
        for source, text in enumerate(texts):
            end = len(text)
            # The latest of the longest matches, with a token after it.
            while length < min(self._longest, len(own)):
                if (start := text.rfind(own[-length - 1 :], 0, end - 1)) < 0:
                    break
                at, length = start + length + 1, length + 1
                while length < min(self._longest, at, len(own)):
                    if text[at - length - 1] != own[-length - 1]:
                        break
                    length += 1
                best, end = (source, text, at), at
        if best:
            source, text, at = best
            while at < len(text) and text[at] != _END:
                yield Guess(ord(text[at]), (source, _coarse(length)), length / (length + 4))
                at, length = at + 1, min(length + 1, LONGEST_MATCH)

    def finish(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)
        if not (self._most and sequence.block_tables and sequence.generated > _LEAD):
            return
        start = max(len(sequence.request.prompt) - _LEAD, len(sequence.tokens) - REMEMBERED_TOKENS)
        answer = _text(sequence.tokens[max(start, 0) : -1]) + _END
        name = sequence.request.namespace
        self._answers[name] = self._answers.get(name, "") + answer
        self._order.append((name, len(answer)))
        self._held += len(answer) + len(name)
        while self._held > REMEMBERED_TOKENS or len(self._order) > self._most:
            name, size = self._order.popleft()
            self._held -= size + len(name)
            if rest := self._answers.pop(name)[size:]:
                self._answers[name] = rest

    def forget(self) -> None:
        self._answers: dict[str, str] = {}  # by namespace, the oldest first
        self._order: deque[tuple[str, int]] = deque()  # the namespace and length of each
        self._held = 0


def _predicted(sequence: Sequence) -> str:
    request = sequence.request
    return _text([*request.prompt[-_LEAD:], *request.prediction]) if request.prediction else ""


def _text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def _coarse(length: int) -> int:
    return min(length, 1 + length.bit_length())

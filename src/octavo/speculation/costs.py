"""Learns from the steps so far what a draft's row costs, and so which guesses are worth one."""

from collections import defaultdict
from dataclasses import dataclass

from octavo.spec.plan import Plan

# Until steps have been timed: so many rows take as long again as reading the weights. So many
# sequences are a load under which nothing is drafted.
_FREE_ROWS, _FREE_ROWS_OF_A_CPU = 128, 16
_TRUST = 8  # in that, as a sum of squared rows
_LEAST = 2 / 3  # of that price: the clock cannot tell cheap rows from free ones
_KEPT = 0.99  # of the evidence, from step to step, so that what once did not pay is tried again
_SMOOTHING = 0.1
_NOISE = 0.1  # of a step's time


@dataclass
class _Size:
    """What is known of steps with about so many sequences."""

    seconds: float = 0.0  # without drafts
    speedup: float = 1.0
    # Of the changes in rows and in time from one step to the next, which no slow drift affects.
    squares: float = 0.0
    products: float = 0.0


class Costs:
    """In tokens that the engine could have made in the same time."""

    def __init__(self, plan: Plan) -> None:
        self.load = _FREE_ROWS_OF_A_CPU if plan.device.is_host else _FREE_ROWS
        self._sizes: defaultdict[int, _Size] = defaultdict(_Size)
        self._last = 0, 0, 0.0

    def of_row(self, sequences: int) -> float:
        return self._slope(sequences) * sequences * self._size(sequences).speedup

    def of_second(self, sequences: int) -> float:
        size = self._size(sequences)
        return sequences * size.speedup / size.seconds if size.seconds else 0.0

    def learn(self, sequences: int, rows: int, tokens: int, seconds: float, spent: float) -> None:
        """From a step without prompts, for whose drafts some more seconds were `spent`."""
        size, (before, last_rows, last_seconds) = self._size(sequences), self._last
        self._last = sequences, rows, seconds
        size.squares *= _KEPT
        size.products *= _KEPT
        if before == sequences and size.seconds:
            more, longer = rows - last_rows, (seconds - last_seconds) / size.seconds
            expected = more * self._slope(sequences)
            bound = _NOISE + abs(expected)  # beyond it, something else has held a step up
            size.squares += more * more
            size.products += more * min(max(longer, expected - bound), expected + bound)
        work = 1 + self._slope(sequences) * (rows - sequences)
        plain = min(seconds / work, 2 * size.seconds or seconds)
        size.seconds += (plain - size.seconds) * (_SMOOTHING if size.seconds else 1)
        speedup = tokens / sequences / (work + spent / size.seconds)
        size.speedup += (max(speedup, 1.0) - size.speedup) * _SMOOTHING

    def _slope(self, sequences: int) -> float:
        """What a row adds to a step, as a share of it."""
        size, prior = self._size(sequences), 1 / (sequences + self.load)
        slope = (size.products + _TRUST * prior) / (size.squares + _TRUST)
        return min(max(slope, prior * _LEAST), 1 / sequences)

    def _size(self, sequences: int) -> _Size:
        return self._sizes[sequences.bit_length()]
